"""The models to measure: our own, the user's, and their conversions for CTranslate2."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.command import BenchmarkError, Skipped, Word, run, script
from benchmarks.inputs import toys
from benchmarks.inputs.cache import cached
from benchmarks.inputs.sample import languages_of
from benchmarks.inputs.shapes import SHAPES, grown


class Model(NamedTuple):
    data: Path
    checkpoints: list[Path]
    description: str


def own_model(name: str) -> Model:
    """Return a model of the toy languages, or an ensemble such as `transformer:lstm`.

    A name is one of `SHAPES` or of `toys.RECIPES`, and `transformer` has the small shape.
    """
    checkpoints, descriptions, data = [], [], toys.corpus() / "bin"
    for member in name.split(":"):
        if shape := SHAPES.get("small" if member == "transformer" else member):
            folder, checkpoint = grown(toys.trained("transformer"), data, shape)
            descriptions.append(f"a toy transformer, grown to {shape}")
        else:
            folder, checkpoint = grown(toys.trained(member), data, SHAPES["small"].words)
            descriptions.append(f"a toy {member}")
        checkpoints.append(checkpoint)
    return Model(folder, checkpoints, f"{' with '.join(descriptions)}, on made-up languages")


def users_model(data: Path, path: str, shape: str | None) -> Model:
    checkpoints = [Path(each) for each in path.split(":")]
    if missing := [each for each in (data, *checkpoints) if not each.exists()]:
        raise BenchmarkError(f"{missing[0]} does not exist")
    if shape is None:
        return Model(data, checkpoints, f"{path}, on {data}")
    folders, members = zip(*(grown(each, data, SHAPES[shape]) for each in checkpoints), strict=True)
    return Model(folders[0], list(members), f"{path}, grown to {SHAPES[shape]}, on {data}")


def untrained(data: Path, flags: str) -> Path:
    """Return a checkpoint with random weights, for a job whose cost does not depend on them."""
    once = "--train-subset test --valid-subset test --disable-validation --max-update 1"
    once += " --batch-size 1 --cpu"
    once += " --optimizer sgd --lr 1e-9 --no-epoch-checkpoints --no-save-optimizer-state"
    once += " --required-batch-size-multiple 1 --distributed-world-size 1 --num-workers 0"
    command: list[Word] = [script("fairseq-train"), data, *f"{once} {flags}".split(), "--save-dir"]
    folder = cached("untrained", data.glob("dict*.txt"), lambda out: run([*command, out]), flags)
    return folder / "checkpoint_last.pt"


def for_ctranslate2(checkpoint: Path, sample: Path, precision: str) -> Path:
    converter = script("ct2-fairseq-converter")
    if not converter.exists():
        raise Skipped("it is not installed")
    source, target = languages_of(sample)
    command: list[Word] = [converter, "--model_path", checkpoint, "--data_dir", sample, "--force"]
    command += ["--source_lang", source, "--target_lang", target, "--quantization", precision]
    try:
        return cached(
            f"ctranslate2-{precision}",
            [checkpoint, converter],
            lambda out: run([*command, "--output_dir", out]),
        )
    except BenchmarkError as error:
        raise Skipped(f"it cannot convert this model: {error}") from error
