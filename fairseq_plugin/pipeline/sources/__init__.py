"""Sources: where items come from, and how they become samples."""

from collections.abc import Iterable, Iterator
from typing import Any

from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats.journal import Counts
from fairseq_plugin.formats.shards import Layout, Shard
from fairseq_plugin.hooks.decoder import Decoder
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline import batching
from fairseq_plugin.pipeline.detokenizer import Detokenizer
from fairseq_plugin.pipeline.items import Batch, Item
from fairseq_plugin.pipeline.log import log_speed
from fairseq_plugin.pipeline.metrics import Metrics
from fairseq_plugin.text.subwords import Subwords


class Source:
    """Yields items in windows. A window is batched, written and saved as a whole.

    A subclass has `windows`, `prepare` and `collate`. One that fairseq-generate can choose is
    built from `(cfg, shard)`, and loads the models itself.
    """

    name = ""
    unit = "lines"
    size: int | None = None  # of the whole input; a pipe's is known once it has been read
    layout: Layout = "strided"
    is_ordered = True  # whether its windows follow the input's order
    may_block = False  # whether reading ahead could wait on someone who waits for an answer
    keeps_going = False  # whether a bad item gets an error record, instead of ending the run

    def __init__(self, decoder: Decoder, subwords: Subwords, shard: Shard):
        self.decoder, self.shard = decoder, shard
        self.loaded, self.options = decoder.loaded, decoder.options
        self.detokenizer = Detokenizer(decoder, subwords)
        self.limits = batching.Limits.of(self.loaded.cfg.dataset)

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        """Yield the shard's items, enough for `ranks` at a time, with no work done on them yet."""
        raise NotImplementedError

    def prepare(self, item: Item) -> None:
        """Read or encode the item, and set its `inputs` and `size`. A bad one is a `UsageError`."""

    def collate(self, items: list[Item]) -> Batch:
        raise NotImplementedError

    def batches(self, window: list[Item]) -> Iterator[Batch]:
        ready, unanswered, keep_busy = list[Item](), list[Item](), self.decoder.keep_busy
        for item in window:
            keep_busy()
            try:
                if item.error is None:
                    self.prepare(item)
            except UsageError as error:
                self._reject(item, error)
            (ready if item.inputs is not None and item.error is None else unanswered).append(item)
        yield Batch(unanswered, None)
        yield from self.collate_all(ready)

    def collate_all(self, items: list[Item]) -> Iterator[Batch]:
        for batch in batching.batches(items, self.limits):
            yield from self._collate_sound(batch)

    def find_fault(self, batch: Batch) -> None:
        """After decoding has failed, raise an error that names the item at fault, if one is."""

    # The rest serves fairseq-generate alone.

    @staticmethod
    def complete_flags(cfg: Any) -> None:
        """Fill in the flags whose default depends on the source, before the writers are chosen."""

    @staticmethod
    def check_flags(cfg: Any, options: GenerationOptions) -> None:
        """Refuse flags that do not suit this source, before any model is loaded."""

    def files(self) -> Iterable[str]:
        """Name the files that it reads and no flag names, so that no output replaces one."""
        return ()

    def settings(self) -> dict[str, Any]:
        """Describe those files, for `--resume`, `merge` and other ranks to compare."""
        return {}

    def build_metrics(self) -> Metrics:
        return Metrics(self.loaded.cfg, self.options, self.detokenizer)

    def log_progress(self, totals: Counts) -> None:
        """Note that a window has been written."""

    def log_speed(self, totals: Counts) -> None:
        log_speed(totals.sentences, totals.tokens, totals.seconds)

    def score_line(self, totals: Counts, scored: int, summary: str) -> str:
        beam = 1 if self.options.generator == "greedy" else self.options.beam
        return f"Generate {self.name} with beam={beam}: {summary}"

    def _collate_sound(self, items: list[Item]) -> list[Batch]:
        """Collate them together or, if that fails, one by one, to find the item at fault."""
        try:
            return [self.collate(items)]
        except (UsageError, RuntimeError) as error:
            if len(items) > 1:
                return [batch for item in items for batch in self._collate_sound([item])]
            self._reject(items[0], error)
            return [Batch(items, None)]

    def _reject(self, item: Item, error: Exception) -> None:
        if not (self.keeps_going and isinstance(error, UsageError)):
            raise error
        item.error = str(error).removeprefix(f"{item.name}: ")


def subwords_of(loaded: LoadedModels) -> Subwords:
    with as_usage_error("cannot set up the text processing"):
        return Subwords.of(loaded.cfg, loaded.task)


def fused_decoder(loaded: LoadedModels, subwords: Subwords) -> Decoder:
    """Build fairseq-generate's decoder, which passes the language model on to the task."""
    fusion = {"lm_model": loaded.lm, "lm_weight": loaded.options.lm_weight}
    return Decoder(loaded, loaded.cfg.generation, subwords, extra_gen_cls_kwargs=fusion)
