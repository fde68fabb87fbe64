"""An evenly spread sample of a binarised subset, written as a data folder of its own."""

import shutil
from pathlib import Path

from benchmarks.command import BenchmarkError, call_in_child
from benchmarks.inputs.cache import cached


def sample_of(data: Path, subset: str, sentences: int) -> Path:
    """Return a folder whose `test` is the sample, with its words in source.txt and target.txt."""
    inputs = sorted([*data.glob(f"{subset}.*"), *data.glob("dict.*.txt")])
    how = data, subset, sentences
    return cached("sample", inputs, lambda out: call_in_child(_write, *how, out), how[1:])


def languages_of(sample: Path) -> list[str]:
    return (sample / "languages").read_text().split()


def lines_of(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").removesuffix("\n").split("\n")


def write_lines(path: Path, lines: list[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def spread(lengths: list[int], count: int) -> list[int]:
    """Return the middle sentence of each of `count` equal bands of length, in their own order."""
    count = min(count, len(lengths))
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    return sorted(by_length[(2 * band + 1) * len(lengths) // (2 * count)] for band in range(count))


def _write(data: Path, subset: str, sentences: int, out: Path) -> None:
    from fairseq.data.indexed_dataset import make_builder
    from fairseq.tasks.translation import TranslationConfig, TranslationTask

    # The last two default to interpolations, which only resolve inside a whole config.
    config = TranslationConfig(data=str(data), dataset_impl=None, required_seq_len_multiple=1)
    try:
        task = TranslationTask.setup_task(config)
        task.load_dataset(subset)
    except Exception as error:  # fairseq raises a bare Exception for a folder with no pair in it
        raise BenchmarkError(f"cannot read the subset {subset} of {data}: {error}") from error
    dataset, source, target = task.dataset(subset), task.cfg.source_lang, task.cfg.target_lang
    chosen = spread(dataset.src_sizes.tolist(), sentences)
    (out / "languages").write_text(f"{source} {target}")
    for name, language, side, dictionary in [
        ("source", source, dataset.src, task.src_dict),
        ("target", target, dataset.tgt, task.tgt_dict),
    ]:
        shutil.copyfile(data / f"dict.{language}.txt", out / f"dict.{language}.txt")
        if side is not None:
            # fairseq shuffles sentences of equal length in any split but `test`.
            prefix = out / f"test.{source}-{target}.{language}"
            builder = make_builder(f"{prefix}.bin", impl="mmap")
            for index in chosen:
                builder.add_item(side[index])
            builder.finalize(f"{prefix}.idx")
            write_lines(out / f"{name}.txt", [dictionary.string(side[index]) for index in chosen])
