"""Where ordered lines go. A file appears whole; until then its lines are kept for `--resume`."""

import contextlib
import filecmp
import gzip
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import shards
from fairseq_plugin.formats.drafts import draft_of
from fairseq_plugin.formats.journal import SUFFIX, Journal
from fairseq_plugin.formats.streams import STANDARD_OUTPUT, is_stream
from fairseq_plugin.notices import warn


class Output:
    """Each window's lines are sent on at once. A file's go to its journal first."""

    def __init__(self, stream: Any, name: str, journal: Journal | None = None):
        self.stream, self.name, self.journal = stream, name, journal

    def saved_windows(self) -> Iterator[Any]:
        """Writes an earlier run's lines again, and yields what was kept with each window."""
        for lines, kept in self.journal.windows() if self.journal else ():
            self._send(lines)
            yield kept

    def write(self, lines: list[str], kept: Any) -> None:
        if self.journal:
            with writing(self.name):
                self.journal.append([lines, kept])
        self._send(lines)

    def _send(self, lines: list[str]) -> None:
        with writing(self.name):
            self.stream.write("".join(f"{line}\n" for line in lines).encode())
            self.stream.flush()


@contextlib.contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {name}: {error.strerror or error}") from error


def packed(file: Any, name: str) -> Any:
    """With no name or time in the header, so that the same lines give the same bytes."""
    if name.endswith(".gz"):
        return gzip.GzipFile("", "wb", 6, file, mtime=0)
    return contextlib.nullcontext(file)


def standard_output() -> Output:
    return Output(sys.stdout.buffer, "standard output")


@contextlib.contextmanager
def whole(name: str) -> Iterator[Any]:
    """For bytes. A file appears whole or not at all, and a stream is never replaced."""
    with writing(name), contextlib.ExitStack() as stack:
        file: Any = sys.stdout.buffer
        if not is_stream(name):
            file = stack.enter_context(stack.enter_context(draft_of(name)).open("wb"))
        elif name not in STANDARD_OUTPUT:
            file = stack.enter_context(open(name, "ab"))
        with packed(file, name) as stream:
            yield stream
        file.flush()


@contextlib.contextmanager
def open_stream(name: str) -> Iterator[Output]:
    with contextlib.ExitStack() as stack:
        with writing(name):
            file = stack.enter_context(open(name, "ab", buffering=0))
        yield Output(stack.enter_context(packed(file, name)), name)


@contextlib.contextmanager
def open_file(
    name: str, settings: dict[str, Any], resume: bool, on_finish: Callable[[], None]
) -> Iterator[Output]:
    path = Path(name).resolve()
    partial = Path(f"{path}.partial")
    with contextlib.ExitStack() as stack:
        with writing(name):
            path.parent.mkdir(parents=True, exist_ok=True)
            journal = Journal(Path(f"{path}{SUFFIX}"))
            stack.callback(_close, journal.file)
            _prepare(journal, name, settings, resume)
            file = partial.open("wb")
            stack.callback(_close, file)
        with packed(file, name) as stream:
            try:
                yield Output(stream, name, journal)
            except BaseException:
                if not journal.has_windows():
                    partial.unlink()
                    journal.path.unlink()
                raise
        with writing(name):
            file.flush()
            os.fsync(file.fileno())
            if resume and path.exists() and filecmp.cmp(partial, path, shallow=False):
                partial.unlink()
            else:
                Path(name + shards.SUFFIX).unlink(missing_ok=True)  # it described the old file
                partial.replace(path)
            on_finish()
            if not resume:  # or a job that is queued again would decode it all again
                journal.path.unlink()


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # every write is flushed, so its failure has been reported
        file.close()


def _prepare(journal: Journal, name: str, settings: dict[str, Any], resume: bool) -> None:
    if not (resume and journal.has_settings()):
        if journal.has_windows():
            warn(f"starting {name} again: --resume would have kept an earlier run's lines")
        journal.start(settings)
    elif changed := shards.differences(settings, journal.settings()):
        raise UsageError(
            f"cannot resume {name}, since these have changed: {changed}. "
            "To start again, leave out --resume"
        )
