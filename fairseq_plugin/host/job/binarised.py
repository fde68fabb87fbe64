"""A subset of a task's own data: in fairseq's order, or in windows of the file's order."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from fairseq.data import RoundRobinZipDatasets, data_utils
from torch.utils.data import DataLoader

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.host import subsets
from fairseq_plugin.host.job.batches import Batch, Feed, Row, Share, labelled
from fairseq_plugin.host.job.reading import Line, windows_of, with_references
from fairseq_plugin.host.text import Text
from fairseq_plugin.host.translator import Translator


class SortedSubset(Feed):
    """fairseq's own batches, so that its lines come in its order."""

    is_ordered = False

    def __init__(self, translator: Translator, share: Share):
        cfg = translator.cfg
        self.name = cfg.dataset.gen_subset
        self.dataset, self.samples = subsets.subset_batches(cfg, translator, share.of, share.first)

    def windows(self, text: Text) -> Iterator[Iterable[Batch]]:
        for sample in self.samples:
            if "net_input" in sample:
                yield [_batch(sample, self.dataset, text)]

    def log(self, statistics: dict[str, int]) -> None:
        self.samples.log(statistics)


class OrderedSubset(Feed):
    def __init__(self, translator: Translator, share: Share):
        cfg, positions = translator.cfg, translator.max_positions
        self.name, self.share, self.options = cfg.dataset.gen_subset, share, translator.options
        dataset = subsets.load_subset(cfg, translator)
        if isinstance(dataset, RoundRobinZipDatasets) and dataset.eval_key:  # which renumbers
            dataset, positions = dataset.datasets[dataset.eval_key], positions[dataset.eval_key]
        self.dataset, self.size = dataset, len(dataset)
        self.limits, self.workers = subsets.batch_limits(cfg), subsets.workers(cfg, dataset)
        dataset.set_epoch(1)
        with data_utils.numpy_seed(cfg.common.seed):
            order = dataset.ordered_indices()
        skips = cfg.dataset.skip_invalid_size_inputs_valid_test
        order = translator.task.filter_indices_by_size(order, dataset, positions, skips)
        self.places = np.full(len(dataset), -1)  # by length; -1 is too long
        self.places[order] = np.arange(len(order))
        if self.options.reference_file and not is_stream(self.options.reference_file):
            sum(1 for _ in self._lines())

    def windows(self, text: Text) -> Iterator[Iterable[Batch]]:
        for window in windows_of(self._lines(), self.options.window_lines, self.share):
            yield self._batches({number - 1: reference for number, _, reference in window}, text)

    def _lines(self) -> Iterator[Line]:
        lines = zip(range(1, len(self.dataset) + 1), itertools.repeat("a sentence"))
        return with_references(lines, self.options.reference_file, self.name)

    def _batches(self, references: dict[int, str | None], text: Text) -> Iterator[Batch]:
        numbers = np.fromiter(references, np.int64)
        numbers = numbers[np.argsort(self.places[numbers])]
        fits = self.places[numbers] >= 0
        groups = [[number] for number in numbers[~fits].tolist()]
        if fits.any():
            groups += [each.tolist() for each in self._group(numbers[fits])][::-1]
        if getattr(self.dataset, "supports_prefetch", False):
            self.dataset.prefetch(numbers)
        how: Any = {"collate_fn": self.dataset.collater, "num_workers": self.workers}
        samples = DataLoader(self.dataset, batch_sampler=groups, **how)
        for group, sample in zip(groups, samples, strict=True):
            if sorted(sample["id"].tolist()) != sorted(group):
                raise UsageError("this task's data renumbers its sentences, so they have no order")
            batch = _batch(sample, self.dataset, text)
            for row in batch.rows:
                if (reference := references[row.number]) is not None:
                    row.reference, row.reference_tokens = text.reference(reference), None
            if self.places[group[0]] < 0:
                batch.rows[0].error = "it is too long for the model"
                batch = Batch(batch.rows, None)
            yield batch

    def _group(self, numbers: np.ndarray) -> list[np.ndarray]:
        sizes = np.fromiter(map(self.dataset.num_tokens, numbers), np.int64)
        return subsets.group_by_size(numbers, sizes, self.limits)


def _batch(sample: dict[str, Any], dataset: Any, text: Text) -> Batch:
    sources, known = sample["net_input"].get("src_tokens"), text.source_dictionary
    has_tokens = sources is not None and not sources.is_floating_point()
    if has_tokens and known and sources.max() >= len(known):
        raise UsageError("the data was binarised with a larger dictionary than the one beside it")
    rows = [Row(number, f"sentence {number}", {}) for number in sample["id"].tolist()]
    has_words = text.replacements is not None
    if has_words:
        for row in rows:
            row.words = _original_text(dataset, "src", row.number)
    if sample.get("target") is not None:
        for row, padded in zip(rows, sample["target"].tolist(), strict=True):
            row.reference_tokens = [token for token in padded if token != text.pad]
            row.reference = text.decode(
                _original_text(dataset, "tgt", row.number)
                if has_words
                else text.target(row.reference_tokens, escape_unk=True)
            )
    return labelled(rows, sample)


def _original_text(dataset: Any, side: str, number: int) -> str:
    lines: Any = getattr(dataset, side, None)
    while not hasattr(lines, "get_original_text"):
        # Tasks wrap the lines to truncate them, or to add a token.
        if (lines := getattr(lines, "dataset", None)) is None:
            raise UsageError("--replace-unk: this task's data does not keep its original text")
    return lines.get_original_text(number)
