"""The one loop: a source's windows are submitted, and come back to the writers in order."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from fairseq import utils

from fairseq_plugin.engine.memory import is_out_of_memory
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.journal import Counts, Journal, Window
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.progress import Progress
from fairseq_plugin.pipeline.sharding import Ranks
from fairseq_plugin.pipeline.sources import Source
from fairseq_plugin.pipeline.writers import Writer

logger = logging.getLogger(__name__)

Rendered = TypeVar("Rendered")

ALONE = Ranks()
# Samples take memory, so only this many wait. That is enough to keep the engine's slots full.
SAMPLES_AHEAD = 16


def run(
    source: Source,
    writers: Sequence[Writer],
    ranks: Ranks = ALONE,
    journal: Journal | None = None,
    progress: Progress | None = None,
    seed: int | None = None,
) -> Counts:
    """Decode and write the whole source, and return its totals. Only the first rank writes."""
    totals, shown = Counts(), progress or Progress()

    def write(window: Window) -> None:
        shown.begin()
        with shown.paused():
            for writer in writers:
                writer.write(window.parts.get(writer.name, []))
        totals.add(window.counts)
        source.log_progress(totals)

    def render(answer: Answer) -> list[Any]:
        if answer.has_failed:
            logger.warning("%s: %s, so it is left empty", answer.item.name, answer.item.error)
        return [writer.render(answer) for writer in writers]

    for window in journal.windows() if journal else ():
        write(window)
    windows = _after(source.windows(ranks.size), ranks.from_first(totals.sentences))
    shown.start(totals.sentences)
    flow = Flow(source, render, seed, lambda count: shown.advance(count * ranks.size))
    flow.counts.seconds = source.inference.building_seconds
    for share in flow.decode(map(ranks.share, windows)):
        if gathered := ranks.gather(share):
            window = _joined(gathered, writers, ranks)
            if journal:
                journal.append(window)
            write(window)
    return totals


class Flow(Generic[Rendered]):
    """One caller's windows on their way through the generator.

    With a `seed`, a generator that draws from torch is seeded for each submission, so that a
    resumed run draws what an unbroken one would.
    """

    def __init__(
        self,
        source: Source,
        render: Callable[[Answer], Rendered],
        seed: int | None = None,
        advance: Callable[[int], None] = lambda count: None,
    ):
        self.source, self.render, self.seed, self.advance = source, render, seed, advance
        self.windows_ahead = source.windows_ahead
        self.counts = Counts()  # of the oldest window that is not finished
        self._pending: deque[Submission[Item] | list[Item]] = deque()  # a window after its own
        self._rendered: dict[Item, Rendered] = {}
        self._windows = self._samples = 0  # among the pending
        self._last_end = 0.0

    def decode(
        self, windows: Iterable[list[Item]]
    ) -> Generator[tuple[Counts, list[Rendered]], None, None]:
        """Yield each window's counts and its rendered answers. Closing this stops the work."""
        failure, submitted = None, self._submit_all(windows)
        try:
            while True:
                try:
                    self._pending.append(next(submitted))
                except StopIteration:
                    break
                except Exception as error:  # It waits until the windows before it are finished.
                    failure = error
                    break
                while self._pending and self._must_finish_first():
                    yield from self._finish_first()
            while self._pending:
                yield from self._finish_first()
        finally:
            for each in self._pending:
                if isinstance(each, Submission):
                    each.cancel()
        if failure is not None:
            raise failure

    def _submit_all(self, windows: Iterable[list[Item]]) -> Iterator[Submission[Item] | list[Item]]:
        inference = self.source.inference
        for window in windows:
            for submission in self.source.submissions(window):
                if self.seed is not None and inference.draws_from_torch:
                    utils.set_torch_seed(hash((self.seed, submission.requests[0].number)))
                submission.caller = self
                self.source.submit(submission)
                self._samples += submission.sample is not None
                yield submission
            self._windows += 1
            yield window

    def _must_finish_first(self) -> bool:
        first = self._pending[0]
        if isinstance(first, list) or first.done() or self.source.inference.draws_from_torch:
            return True
        return self._windows > self.windows_ahead or self._samples > SAMPLES_AHEAD

    def _finish_first(self) -> Iterator[tuple[Counts, list[Rendered]]]:
        first, rendered = self._pending[0], self._rendered
        if isinstance(first, Submission):
            requests, seconds = wait_for(first, self.source), self._seconds_of(first)
            self.counts.seconds += seconds
            for request in requests:
                request.seconds = seconds / len(requests)
            self._answer(self.source.finished(requests))
            self._samples -= first.sample is not None
            self._pending.popleft()
            return
        if items := [item for item in first if item not in rendered]:
            self._answer(items)
        self._windows -= 1
        self._pending.popleft()
        counts, self.counts = self.counts, Counts()
        yield counts, list(map(rendered.pop, first))

    def _seconds_of(self, submission: Submission[Item]) -> float:
        """Return the time for which it was at work, less what an earlier one has counted."""
        start = max(submission.started, self._last_end)
        self._last_end = max(submission.ended, start)
        return self._last_end - start

    def _answer(self, items: Sequence[Item]) -> None:
        counts = self.counts
        for item in items:
            self._rendered[item] = self.render(answer := self.source.answer(item))
            counts.failed += answer.has_failed
            if item.hypotheses:
                counts.decoded += 1
                counts.audio_seconds += item.audio_seconds
                counts.tokens += len(item.hypotheses[0].tokens)
                counts.cut += item.hypotheses[0].is_cut
            item.hypotheses, item.inputs = (), None  # The window holds the item for longer.
        counts.sentences += len(items)
        self.advance(len(items))


def wait_for(submission: Submission[Item], source: Source) -> Sequence[Item]:
    """Return its items with their hypotheses, or raise an error that names the one at fault."""
    try:
        return submission.wait()
    except (RuntimeError, MemoryError, UsageError) as error:
        if submission.culprit and is_out_of_memory(error):
            cause = "out of memory, even in a batch of its own"
            raise UsageError(f"{submission.culprit.name}: {cause}") from error
        source.find_fault(submission.requests)
        raise


def summarise(totals: Counts, unit: str) -> None:
    """Say how many outputs were cut, and end in an error if any item failed."""
    if totals.cut:
        logger.warning(f"{totals.cut:,} of {totals.sentences:,} {unit} met the length limit")
    if totals.failed:
        raise UsageError(f"{totals.failed:,} of {totals.sentences:,} {unit} failed: see the log")


def _joined(
    gathered: list[tuple[Counts, list[Any]]], writers: Sequence[Writer], ranks: Ranks
) -> Window:
    counts = Counts()
    for share, _ in gathered:
        counts.add(share)
    counts.seconds = max(share.seconds for share, _ in gathered)  # the ranks work side by side
    rows = ranks.joined([rows for _, rows in gathered])
    parts = {
        writer.name: [row[index] for row in rows if row[index] is not None]
        for index, writer in enumerate(writers)
    }
    return Window(counts, parts)


def _after(windows: Iterator[list[Item]], saved: int) -> Iterator[list[Item]]:
    """Pass over the items that an earlier run saved. Its windows may have had another size."""
    for window in windows:
        if saved < len(window):
            yield window[saved:]
        saved = max(0, saved - len(window))
    if saved:
        raise UsageError("cannot resume: the saved windows do not match the input")
