"""Sources: where items come from, and how they become what the models take."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.journal import Counts
from fairseq_plugin.formats.shards import Layout, Shard
from fairseq_plugin.loading.stored_task import NEEDS_LANGUAGES
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline import batching
from fairseq_plugin.pipeline.detokenizer import Answer, Detokenizer
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.log import log_speed

WHOLE_INPUT = Shard()


class Source:
    """Yields items in windows. A window is sorted, written and saved as a whole.

    A subclass has `windows`, `prepare` and `collate`.
    """

    name = ""
    unit = "lines"
    size: int | None = None  # of the whole input; a pipe's is known once it has been read
    reference_count = 0  # for each item, from files
    layout: Layout = "strided"
    is_ordered = True  # whether its windows follow the input's order
    # This many windows are decoded while the next is read. With a pipe, that may never come.
    windows_ahead = 1
    keeps_going = False  # whether a bad item gets an error record, instead of ending the run
    reads_languages = False  # whether its items can name their own

    def __init__(self, inference: Inference, shard: Shard = WHOLE_INPUT):
        if inference.loaded.open_languages and not self.reads_languages:
            raise UsageError(NEEDS_LANGUAGES)
        self.inference, self.shard = inference, shard
        self.loaded, self.options = inference.loaded, inference.options
        self.detokenizer = Detokenizer(inference)
        self.limits = inference.limits
        self.size_multiple = batching.size_multiple(self.loaded.cfg.dataset)

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        """Yield the shard's items, enough for `ranks` at a time, with no work done on them yet."""
        raise NotImplementedError

    def prepare(self, item: Item) -> None:
        """Read or encode the item, and set its `inputs` and `size`. A bad one is a `UsageError`."""

    def collate(self, items: list[Item]) -> Submission[Item]:
        raise NotImplementedError

    def submissions(self, window: list[Item]) -> Iterator[Submission[Item]]:
        """Prepare a window, and yield its items that are to be decoded, in groups of like size."""
        for item in window:
            try:
                if item.error is None:
                    self.prepare(item)
            except UsageError as error:
                self.reject(item, error)
        return self.collate_all(self.requests_of(window))

    def requests_of(self, items: Sequence[Item]) -> list[Item]:
        """Return what has to be decoded for these prepared items."""
        return [item for item in items if item.inputs is not None and item.error is None]

    def submit(self, submission: Submission[Item]) -> None:
        self.inference.submit(submission)

    def finished(self, requests: Sequence[Item]) -> Sequence[Item]:
        """Return the items that can be answered, now that these requests are decoded."""
        return requests

    def answer(self, item: Item) -> Answer:
        return Answer(item, self.detokenizer)

    def collate_all(self, items: list[Item]) -> Iterator[Submission[Item]]:
        groups = batching.batches(items, self.limits, self.size_multiple) if items[1:] else [items]
        for group in filter(None, groups):
            yield from self._collate_valid(group)

    def reject(self, item: Item, error: Exception) -> None:
        """Give a bad item its error, or end the run."""
        if not (self.keeps_going and isinstance(error, UsageError)):
            raise error
        item.error = str(error).removeprefix(f"{item.name}: ")

    def find_fault(self, items: Sequence[Item]) -> None:
        """After decoding has failed, raise an error that names the item at fault, if one is."""

    # The rest serves fairseq-generate alone.

    @staticmethod
    def complete_flags(cfg: Any) -> None:
        """Fill in the flags whose default depends on the source, before the writers are chosen."""

    @staticmethod
    def check_flags(cfg: Any, options: GenerationOptions) -> None:
        """Refuse flags and files that do not suit this source, before any model is loaded."""

    def files(self) -> Iterable[str]:
        """Name the files that it reads and no flag names, so that no output replaces one."""
        return ()

    def settings(self) -> dict[str, Any]:
        """Describe those files, for `--resume`, `merge` and other ranks to compare."""
        return {}

    def log_progress(self, totals: Counts) -> None:
        """Note that a window has been written."""

    def log_speed(self, totals: Counts) -> None:
        log_speed(totals.sentences, totals.tokens, totals.seconds)

    def score_line(self, totals: Counts, scored: int, summary: str) -> str:
        beam = 1 if self.options.generator == "greedy" else self.options.beam
        return f"Generate {self.name} with beam={beam}: {summary}"

    def _collate_valid(self, items: list[Item]) -> list[Submission[Item]]:
        """Collate them together or, if that fails, one by one, to find the item at fault."""
        try:
            return [self.collate(items)]
        except (UsageError, RuntimeError) as error:
            if len(items) > 1:
                return [each for item in items for each in self._collate_valid([item])]
            self.reject(items[0], error)
            return []
