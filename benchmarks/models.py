"""The models to measure, and the files derived from them, which are cached under build/."""

import hashlib
import json
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import BUILD
from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError, Command, run, script
from benchmarks.sample import Sample, write_samples

DEFAULT_SHARED = Path("../shared")


def shared_file(shared: Path, name: str) -> Path:
    if not (shared / name).exists():
        raise BenchmarkError(
            f"{shared / name} is missing. The reference corpus and models are not part of the "
            "repository: name their folder with --shared. (benchmarks.run can measure a model "
            "of your own instead, with --data and --path.)"
        )
    return shared / name


def model_of_shape(shared: Path, shape: str, stored_in_fp16: bool = False) -> tuple[Path, Path]:
    """The data folder and checkpoint of the small trained model, grown to `shape`."""
    data, small = shared_file(shared, "multi30k/bin"), shared_file(shared, "models/prenorm.pt")
    if shape == "small":
        return data, small
    tool = shared_file(shared, "tools/widen.py")

    def widen(out: Path) -> None:
        # The tool copies the data with its permissions and then writes to the copy.
        writable = out.with_name("data")
        writable.mkdir()
        for file in data.iterdir():
            shutil.copyfile(file, writable / file.name)
        run(
            [
                sys.executable,
                tool,
                small,
                writable,
                out,
                "--shape",
                shape,
                *["--fp16"] * stored_in_fp16,
            ]
        )
        call_in_child(_make_layers_distinct, out / "model.pt")

    folder = cached(shape + "-fp16" * stored_in_fp16, [tool, small, *sorted(data.iterdir())], widen)
    return folder, folder / "model.pt"


def sample_of(data: Path, subset: str, sentences: int, batch_size: int) -> Sample:
    def write(out: Path) -> None:
        [sample] = call_in_child(write_samples, data, subset, {batch_size: sentences}, out)
        (out / "sample.json").write_text(
            json.dumps(asdict(sample) | {"folder": sample.folder.name})
        )

    inputs = sorted([*data.glob(f"{subset}.*"), *data.glob("dict.*.txt")])
    folder = cached("sample", inputs, write, f"{subset} {sentences} {batch_size}")
    fields = json.loads((folder / "sample.json").read_text())
    return Sample(**fields | {"folder": folder / fields["folder"]})


def convert_for_ctranslate2(checkpoint: Path, data: Path, sample: Sample, precision: str) -> Path:
    def convert(out: Path) -> None:
        command: Command = [script("ct2-fairseq-converter"), "--quantization", precision]
        command += ["--model_path", checkpoint, "--data_dir", data, "--output_dir", out]
        command += ["--source_lang", sample.source_language]
        command += ["--target_lang", sample.target_language]
        run(command)

    inputs = [checkpoint, script("ct2-fairseq-converter"), *sorted(data.glob("dict.*.txt"))]
    return cached(f"ctranslate2-{precision}", inputs, convert)


def _make_layers_distinct(checkpoint: Path) -> None:
    """Nudge one weight of each tensor, by as many of its smallest steps as its layer's number.

    The added layers are copies of the first. CTranslate2 stores equal tensors once, which would
    save it memory and cache misses that it has to spend on a real model.
    """
    import torch

    state = torch.load(checkpoint, map_location="cpu", weights_only=False)  # written just now
    for name, tensor in state["model"].items():
        if layer := re.search(r"\.layers\.(\d+)\.", name):
            bits = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int32)
            bits[(0,) * tensor.dim()] += int(layer[1])
    torch.save(state, checkpoint)


def cached(name: str, inputs: list[Path], make: Callable[[Path], None], settings: str = "") -> Path:
    """The folder that `make` writes, made again when an input or the settings change."""
    stamps = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in inputs]
    digest = hashlib.sha256(f"{stamps}{settings}".encode()).hexdigest()
    folder = BUILD / "models" / f"{name}-{digest[:8]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Moved in whole, so that an interrupted run leaves nothing that looks finished.
        with TemporaryDirectory(dir=folder.parent) as scratch:
            make(Path(scratch) / "out")
            (Path(scratch) / "out").rename(folder)
    return folder
