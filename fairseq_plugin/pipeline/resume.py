"""The files beside an output: the journal that a run continues from, and a shard's label."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import journal, shards
from fairseq_plugin.formats.atomic import making_folder, writing
from fairseq_plugin.formats.settings import Settings
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.pipeline.writers import Writer
from fairseq_plugin.pipeline.writers.text import draft_path


class Work(NamedTuple):
    """What a run is about to do, to compare with what a journal holds."""

    output: str
    settings: Settings
    items: int | None  # of this shard, if they can be counted beforehand
    pipe: str | None  # a flag that names a pipe, whose content cannot be compared
    resumes: bool  # whether `--resume` was given


def journal_path(output: str) -> Path:
    return Path(os.path.realpath(output) + journal.SUFFIX)


def check_side_files(output: str, shard: shards.Shard) -> None:
    """Refuse to replace someone's own file that has the name of one of ours."""
    path, partial = journal_path(output), str(draft_path(output))
    with writing(output):
        foreign = [] if journal.is_journal(path) else [str(path), partial]
    if shard.of > 1 and not shards.has_label(output):
        foreign.append(output + shards.SUFFIX)
    for name in filter(os.path.lexists, foreign):
        raise UsageError(
            f"writing {output} would overwrite {name}, which is not from an earlier run: "
            "move it, or choose another name"
        )
    if os.path.exists(output) and shards.has_label(output):
        held = shards.read_label(output).shard
        if held.of == shard.of and held != shard:
            raise UsageError(f"{output} holds shard {held.number}: give each its own file")


@contextlib.contextmanager
def open_journal(work: Work) -> Iterator[tuple[journal.Journal, bool]]:
    """Give the output's journal, and whether the output is finished and must be left as it is.

    Without `--resume`, the journal is deleted when the job has ended.
    """
    path, draft = journal_path(work.output), draft_path(work.output)
    with making_folder(path.parent):
        with writing(work.output):
            saved = journal.Journal(path)
        is_spent = False
        try:
            yield saved, _take_up(saved, work)
            if work.resumes:  # or a job that is queued again would decode it all again
                saved.end()
            is_spent = not work.resumes
        finally:
            saved.close()
            if is_spent or not (path.exists() and path.stat().st_size):
                draft.unlink(missing_ok=True)
                path.unlink(missing_ok=True)


def _take_up(saved: journal.Journal, work: Work) -> bool:
    """Go on from the journal, start it again or refuse. Return whether the output is finished."""
    if not saved.has_work() or (saved.has_ended() and not work.resumes):
        saved.start(work.settings)
        return False
    draft = draft_path(work.output)
    try:
        version, settings = saved.job()
        changed = work.settings.differences(settings)
        has_ended = saved.has_ended()
        if version < 3 and os.path.exists(work.output) and not draft.exists():
            # These versions did not record their end, and only their files show it.
            items = sum(window.counts.sentences for window in saved.windows())
            has_ended |= bool(changed) or items == work.items
        if has_ended and not work.resumes:
            saved.start(work.settings)
            return False
        if changed:
            raise UsageError(f"these have changed: {changed}")
        if work.pipe:
            raise UsageError(f"{work.pipe} is a stream, which may not hold what it held then")
    except UsageError as error:
        files = f"{saved.path} and {draft}" if draft.exists() else saved.path
        raise UsageError(
            f"cannot resume the run that wrote {work.output}: {error}. "
            f"Its work is kept: to start afresh, delete {files}"
        ) from None
    return has_ended and os.path.exists(work.output)


def sparing_its_files(writer: Writer) -> Writer:
    """Return a writer for a finished job, which writes only if its files are gone."""
    has_files = any(os.path.isfile(path) and not is_stream(path) for _, path in writer.files())
    return _Finished(writer) if has_files else writer


class _Finished(Writer):
    """Stands in for the writer of a finished file, which someone may have corrected since."""

    def __init__(self, writer: Writer):
        self.name, self.writer = writer.name, writer

    def render(self, answer: Any) -> Any:
        return self.writer.render(answer)

    def write(self, parts: list[Any]) -> None:
        pass
