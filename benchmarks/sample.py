"""An evenly spread sample of a binarised subset, written as a data folder of its own."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.command import BenchmarkError, Command

SPLIT = "test"  # fairseq shuffles sentences of equal length in any other split


@dataclass(frozen=True)
class Sample:
    folder: Path
    source_language: str
    target_language: str
    sentences: int
    batch_size: int

    @property
    def batches_file(self) -> Path:
        """fairseq's batches as words, for a decoder that cannot read the binarised split."""
        return self.folder / "batches.json"

    @property
    def fairseq_flags(self) -> Command:
        return [
            *(self.folder, "--gen-subset", SPLIT),
            *("--source-lang", self.source_language, "--target-lang", self.target_language),
            *("--batch-size", self.batch_size, "--required-batch-size-multiple", 1),
        ]


def spread(lengths: list[int], count: int) -> list[int]:
    """The middle sentence of each of `count` equal bands of length, in the corpus's order."""
    count = min(count, len(lengths))
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    return sorted(by_length[(2 * band + 1) * len(lengths) // (2 * count)] for band in range(count))


def write_samples(data: Path, subset: str, counts: dict[int, int], root: Path) -> list[Sample]:
    """One sample for each batch size in `counts`. This imports torch: call it in a child."""
    logging.disable(logging.INFO)
    try:
        task = _load(data, subset)
    except Exception as error:  # fairseq raises a bare Exception for a folder with no pair in it
        raise BenchmarkError(f"cannot read the subset {subset} of {data}: {error}") from error
    dataset = task.dataset(subset)
    samples = []
    for batch_size, count in counts.items():
        chosen = spread(dataset.src_sizes.tolist(), count)
        folder = root / f"batch-{batch_size}"
        sample = Sample(folder, task.cfg.source_lang, task.cfg.target_lang, len(chosen), batch_size)
        _write_split(sample, data, dataset, chosen)
        _write_batches(sample)
        samples.append(sample)
    return samples


def _load(data: Path, subset: str) -> Any:
    from fairseq.tasks.translation import TranslationConfig, TranslationTask

    # The last two default to interpolations, which only resolve inside a whole config.
    config = TranslationConfig(data=str(data), dataset_impl=None, required_seq_len_multiple=1)
    task = TranslationTask.setup_task(config)
    task.load_dataset(subset)
    return task


def _write_split(sample: Sample, data: Path, dataset: Any, chosen: list[int]) -> None:
    from fairseq.data.indexed_dataset import make_builder

    shutil.rmtree(sample.folder, ignore_errors=True)
    sample.folder.mkdir(parents=True)
    pair = f"{sample.source_language}-{sample.target_language}"
    for language, side in [
        (sample.source_language, dataset.src),
        (sample.target_language, dataset.tgt),
    ]:
        shutil.copyfile(data / f"dict.{language}.txt", sample.folder / f"dict.{language}.txt")
        if side is None:
            continue
        prefix = sample.folder / f"{SPLIT}.{pair}.{language}"
        builder = make_builder(f"{prefix}.bin", impl="mmap")
        for index in chosen:
            builder.add_item(side[index])
        builder.finalize(f"{prefix}.idx")


def _write_batches(sample: Sample) -> None:
    task = _load(sample.folder, SPLIT)
    dataset = task.dataset(SPLIT)

    def sentence(index: int) -> dict[str, Any]:
        item = dataset[index]
        entry = {"id": index, "source": task.src_dict.string(item["source"]).split()}
        entry["length"] = len(item["source"])
        if item["target"] is not None:
            entry["reference"] = task.tgt_dict.string(item["target"], escape_unk=True)
        return entry

    iterator = task.get_batch_iterator(dataset, max_sentences=sample.batch_size)
    batches = [[sentence(int(index)) for index in batch] for batch in iterator.frozen_batches]
    sample.batches_file.write_text(json.dumps(batches), encoding="utf-8")
