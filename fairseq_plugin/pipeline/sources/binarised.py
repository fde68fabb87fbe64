"""A subset of a task's own data: in fairseq's batches, or in windows of the file's order."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset, RoundRobinZipDatasets, data_utils
from fairseq.logging import progress_bar
from torch.utils.data import DataLoader

from fairseq_plugin.engine import samples
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats.journal import Counts
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.pipeline import batching
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sharding import share_of, windows_of
from fairseq_plugin.pipeline.sources import Source
from fairseq_plugin.pipeline.sources.references import Line, References, as_scored


class Subset(Source):
    @staticmethod
    def check_flags(cfg: Any, options: GenerationOptions) -> None:
        if options.replace_unk is not None and cfg.dataset.dataset_impl != "raw":
            raise UsageError(
                "--replace-unk needs the source's words: pass --input-file, or --dataset-impl raw"
            )
        if flags := options.unused(Where.SUBSET):
            warn(f"{', '.join(flags)}: no effect {Where.SUBSET.words}")

    def __init__(self, inference: Inference, shard: Shard):
        super().__init__(inference, shard)
        loaded, cfg = self.loaded, self.loaded.cfg
        self.name, self.references = cfg.dataset.gen_subset, References(self.options)
        self.reference_count = len(self.references)
        with as_usage_error(f"cannot read the subset {self.name}"):
            loaded.task.load_dataset(self.name, task_cfg=loaded.saved_cfg.task)
            self.dataset = loaded.task.dataset(self.name)
            self.arrange(cfg)

    def arrange(self, cfg: Any) -> None:
        """Put the dataset in order, and refuse a sentence that is too long."""
        raise NotImplementedError

    def _workers(self) -> int:
        workers = self.loaded.cfg.dataset.num_workers
        # Text takes no time to batch, and after a fork each page that decoding writes is copied.
        return 0 if workers == 1 and type(self.dataset) is LanguagePairDataset else workers

    def _submission(self, items: list[Item], sample: dict[str, Any]) -> Submission[Item]:
        """Give the items the tokens, the text and the references that the sample holds."""
        detokenizer, options = self.detokenizer, self.options
        if "src_tokens" in sample["net_input"]:
            self._read_sources(items, sample)
        if options.constraints and sample.get("constraints") is None:
            raise UsageError(
                "--constraints reads phrases from fairseq-interactive's input, or --input-file"
            )
        if (targets := sample.get("target")) is not None:
            for item, padded in zip(items, targets.tolist(), strict=True):
                item.prefix = tuple(padded[: options.prefix_size])
                if not item.references:
                    item.reference_tokens = [token for token in padded if token != detokenizer.pad]
                    item.references = [detokenizer.decode(self._reference(item))]
        elif options.prefix_size:
            raise UsageError(
                "--prefix-size takes its tokens from the references, and there are none"
            )
        return Submission(items, sample)

    def _read_sources(self, items: list[Item], sample: dict[str, Any]) -> None:
        tokens, known = samples.host_tokens(sample["net_input"]), self.detokenizer.source_dictionary
        if tokens is None:
            return
        if known and tokens.max() >= len(known):
            raise UsageError(
                "the data was binarised with a larger dictionary than the one beside it"
            )
        for item, source in zip(items, tokens.tolist(), strict=True):
            item.source = source
            if self.detokenizer.replacements is not None:
                item.text = _original_text(self.dataset, "src", item.number)

    def _reference(self, item: Item) -> str:
        if self.detokenizer.replacements is not None:
            return _original_text(self.dataset, "tgt", item.number)
        return self.detokenizer.target(item.reference_tokens or [], escape_unk=True)


class SortedSubset(Subset):
    """A subset in fairseq's own batches, one to a window, so that lines come in stock's order."""

    is_ordered = False
    windows_ahead = 16  # as many as the samples that may wait

    def arrange(self, cfg: Any) -> None:
        batch_size = self.limits.sentences
        if cfg.dataset.num_shards > 1:  # shards take whole batches, so there must be enough of them
            batch_size = min(
                batch_size or len(self.dataset), -(-len(self.dataset) // self.shard.of)
            )
        epochs = self.loaded.task.get_batch_iterator(
            dataset=self.dataset,
            max_tokens=self.limits.tokens,
            max_sentences=batch_size,
            max_positions=self.loaded.max_positions,
            ignore_invalid_inputs=cfg.dataset.skip_invalid_size_inputs_valid_test,
            required_batch_size_multiple=self.size_multiple,
            seed=cfg.common.seed,
            num_shards=self.shard.of,
            shard_id=self.shard.number,
            num_workers=self._workers(),
            data_buffer_size=cfg.dataset.data_buffer_size,
        )
        self.samples = progress_bar.progress_bar(
            epochs.next_epoch_itr(shuffle=False),
            log_format=cfg.common.log_format,
            log_interval=cfg.common.log_interval,
            default_log_format="simple" if cfg.common.no_progress_bar else "tqdm",
        )

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        for sample in self.samples:
            if "net_input" in sample:
                numbers = sample["id"].tolist()
                yield [Item(n, f"sentence {n}", {}, inputs=sample) for n in numbers]

    def submissions(self, window: list[Item]) -> Iterator[Submission[Item]]:
        yield self._submission(window, window[0].inputs)

    def log_progress(self, totals: Counts) -> None:
        self.samples.log({"wps": round(totals.tokens / totals.seconds) if totals.seconds else 0})


class OrderedSubset(Subset):
    def arrange(self, cfg: Any) -> None:
        dataset, positions = self.dataset, self.loaded.max_positions
        if isinstance(dataset, RoundRobinZipDatasets) and dataset.eval_key:  # which renumbers
            dataset, positions = dataset.datasets[dataset.eval_key], positions[dataset.eval_key]
        self.dataset, self.size = dataset, len(dataset)
        self.windows_ahead = 0 if self.references.has_streams else 1
        dataset.set_epoch(1)
        with data_utils.numpy_seed(cfg.common.seed):
            order = dataset.ordered_indices()
        skips = cfg.dataset.skip_invalid_size_inputs_valid_test
        order = self.loaded.task.filter_indices_by_size(order, dataset, positions, skips)
        self.places = np.full(len(dataset), -1)  # by length; -1 is too long
        self.places[order] = np.arange(len(order))
        if self.references and not self.references.has_streams:
            sum(1 for _ in self._lines())  # a missing reference is an error before any decoding

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        items = (
            Item(number - 1, f"sentence {number - 1}", {}, references=references)
            for number, _, references in share_of(self._lines(), self.shard)
        )
        return windows_of(items, self.options.window_lines * ranks)

    def prepare(self, item: Item) -> None:
        item.inputs, item.size = item.number, self.dataset.num_tokens(item.number)
        item.references = as_scored(item.references, self.detokenizer.subwords)
        if self.places[item.number] < 0:
            item.group = item.number  # it is collated alone, and only for its reference

    def collate_all(self, items: list[Item]) -> Iterator[Submission[Item]]:
        how: Any = self.limits, self.size_multiple, lambda item: self.places[item.number]
        groups = list(batching.batches(items, *how))
        if getattr(self.dataset, "supports_prefetch", False):
            self.dataset.prefetch([item.number for item in items])
        numbers = [[item.number for item in group] for group in groups]
        how = {"collate_fn": self.dataset.collater, "num_workers": self._workers()}
        loader = DataLoader(self.dataset, batch_sampler=numbers, **how)
        for group, sample in zip(groups, loader, strict=True):
            by_number, rows = {item.number: item for item in group}, sample["id"].tolist()
            if sorted(rows) != sorted(by_number):
                raise UsageError("this task's data renumbers its sentences, so they have no order")
            submission = self._submission([by_number[number] for number in rows], sample)
            if self.places[rows[0]] < 0:
                group[0].error, group[0].is_skipped = "it is too long for the model", True
            else:
                yield submission

    def _lines(self) -> Iterator[Line]:
        lines = zip(range(1, len(self.dataset) + 1), itertools.repeat("a sentence"))
        return self.references.beside(lines, self.name)


def _original_text(dataset: Any, side: str, number: int) -> str:
    lines: Any = getattr(dataset, side, None)
    while not hasattr(lines, "get_original_text"):
        # Tasks wrap the lines to truncate them, or to add a token.
        if (lines := getattr(lines, "dataset", None)) is None:
            raise UsageError("--replace-unk: this task's data does not keep its original text")
    return lines.get_original_text(number)
