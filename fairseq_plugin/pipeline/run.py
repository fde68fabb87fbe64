"""The one loop: a source's windows go through the decoder, and come back to the writers."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fairseq import utils

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.journal import Counts, Journal, Window
from fairseq_plugin.hooks.decoder import Call, Decoder
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Batch, Item
from fairseq_plugin.pipeline.progress import Progress
from fairseq_plugin.pipeline.sharding import Ranks
from fairseq_plugin.pipeline.sources import Source
from fairseq_plugin.pipeline.writers import Writer

logger = logging.getLogger(__name__)

ALONE = Ranks()


def run(
    source: Source,
    decoder: Decoder,
    writers: Sequence[Writer],
    ranks: Ranks = ALONE,
    journal: Journal | None = None,
    progress: Progress | None = None,
    seed: int | None = None,
) -> Counts:
    """Decode and write the whole source, and return its totals. Only the first rank writes.

    With a `seed`, a decoder that draws from torch is seeded for each batch, so that a resumed run
    draws what an unbroken one would.
    """
    totals, progress = Counts(), progress or Progress()

    def write(window: Window) -> None:
        progress.begin()
        with progress.paused():
            for writer in writers:
                writer.write(window.parts.get(writer.name, []))
        totals.add(window.counts)
        source.log_progress(totals)

    for window in journal.windows() if journal else ():
        write(window)
    windows = _after(source.windows(ranks.size), ranks.from_first(totals.sentences))
    progress.start(totals.sentences)
    shares, seconds = map(ranks.share, windows), 0.0
    # The decoder reads ahead, to keep its batches full. A pipe's next window may never come.
    for stream in ([share] for share in shares) if source.may_block else [shares]:
        counts, rendered = Counts(), {}
        for tag, answers in _answers(source, decoder, stream, seed):
            if isinstance(tag, Batch):
                for answer in answers:
                    decoder.keep_busy()
                    rendered[answer.item] = [writer.render(answer) for writer in writers]
                    _count(answer, counts)
                progress.advance(len(tag.items) * ranks.size)
                continue
            counts.seconds, seconds = decoder.seconds - seconds, decoder.seconds
            if gathered := ranks.gather((counts, [rendered[item] for item in tag])):
                window = _joined(gathered, writers, ranks)
                if journal:
                    journal.append(window)
                write(window)
            counts, rendered = Counts(), {}
    return totals


def refuse_failures(totals: Counts, unit: str) -> None:
    """End a run in which some items were bad, once everything else has been written."""
    if totals.failed:
        raise UsageError(f"{totals.failed:,} of {totals.sentences:,} {unit} failed: see the log")


def _answers(
    source: Source, decoder: Decoder, windows: Iterable[list[Item]], seed: int | None
) -> Iterator[tuple[Batch | list[Item], Iterable[Answer]]]:
    """Yield each batch with its answers, and each window after its last batch."""
    pending: deque[Batch] = deque()
    errors: list[Exception] = []

    def calls() -> Iterator[Call]:
        try:
            for window in windows:
                for batch in source.batches(window):
                    if batch.sample and seed is not None and decoder.draws_from_torch:
                        utils.set_torch_seed(hash((seed, batch.items[0].number)))
                    pending.append(batch)
                    yield Call(batch, batch.sample, batch.prefix)
                yield Call(window, None)
        except Exception as error:  # it waits until the windows before it have been written
            errors.append(error)

    seconds = decoder.seconds
    try:
        for tag, results in decoder.decode(calls()):
            if isinstance(tag, Batch):
                share = (decoder.seconds - seconds) / max(1, len(tag.items))
                seconds = decoder.seconds
                yield pending.popleft(), _batch_answers(source, tag, results, share)
            else:
                yield tag, ()
    except (RuntimeError, UsageError):
        for batch in filter(lambda batch: batch.sample, pending):
            source.find_fault(batch)
        raise
    if errors:
        raise errors[0]


def _batch_answers(source: Source, batch: Batch, results: Any, seconds: float) -> Iterator[Answer]:
    detokenizer = source.detokenizer
    if batch.sample is None:
        return (Answer(item, [], None, detokenizer) for item in batch.items)
    tokens = batch.sample["net_input"].get("src_tokens")
    has_tokens = tokens is not None and not tokens.is_floating_point()
    rows = tokens.numpy() if has_tokens else [None] * len(batch.items)
    return (
        Answer(item, hypotheses, row, detokenizer, seconds)
        for item, hypotheses, row in zip(batch.items, results, rows, strict=True)
    )


def _count(answer: Answer, counts: Counts) -> None:
    item = answer.item
    counts.sentences += 1
    if answer.hypotheses:
        counts.decoded += 1
        counts.audio_seconds += item.audio_seconds
        if (tokens := answer.hypotheses[0].get("tokens")) is not None:
            counts.tokens += tokens.shape[0]
    elif item.error and not item.is_skipped:
        counts.failed += 1
        logger.warning("%s: %s, so it is left empty", item.name, item.error)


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
