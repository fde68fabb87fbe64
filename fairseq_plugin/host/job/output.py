"""Where ordered lines go. A file appears whole; until then its lines are kept for `--resume`."""

import contextlib
import gzip
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import shards
from fairseq_plugin.formats.journal import Journal
from fairseq_plugin.notices import warn


class Output:
    """A stream. Each window's lines are sent on at once."""

    def __init__(self, stream: Any, name: str):
        self.stream, self.name = stream, name

    def saved_windows(self) -> Iterator[list[Any]]:
        """Writes an earlier run's lines again, and yields what was kept with each window."""
        return iter(())

    def write(self, lines: list[str], kept: list[Any]) -> None:
        with writing(self.name):
            self.stream.write("".join(f"{line}\n" for line in lines).encode())
            self.stream.flush()


class JournalledOutput(Output):
    def __init__(self, stream: Any, name: str, journal: Journal):
        super().__init__(stream, name)
        self.journal = journal

    def saved_windows(self) -> Iterator[list[Any]]:
        for lines, kept in self.journal.windows():
            super().write(lines, kept)
            yield kept

    def write(self, lines: list[str], kept: list[Any]) -> None:
        with writing(self.name):
            self.journal.append([lines, kept])
        super().write(lines, kept)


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
def open_stream(name: str) -> Iterator[Output]:
    with contextlib.ExitStack() as stack:
        with writing(name):
            file = stack.enter_context(open(name, "wb", buffering=0))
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
            journal = Journal(Path(f"{path}.resume"))
            stack.callback(_close, journal.file)
            _prepare(journal, name, settings, resume)
            file = partial.open("wb")
            stack.callback(_close, file)
        with packed(file, name) as stream:
            try:
                yield JournalledOutput(stream, name, journal)
            except BaseException:
                if not journal.has_windows():
                    partial.unlink()
                    journal.path.unlink()
                raise
        with writing(name):
            file.flush()
            os.fsync(file.fileno())
            Path(name + shards.SUFFIX).unlink(missing_ok=True)  # it described the old file
            partial.replace(path)
            on_finish()
            journal.path.unlink()


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # every write is flushed, so its failure has been reported
        file.close()


def _prepare(journal: Journal, name: str, settings: dict[str, Any], resume: bool) -> None:
    if not (resume and journal.has_settings()):
        if journal.has_windows():
            warn(f"starting {name} again: --resume would have continued an unfinished run")
        journal.start(settings)
    elif changed := shards.differences(settings, journal.settings()):
        raise UsageError(
            f"cannot resume {name}, since these have changed: {changed}. "
            "To start again, leave out --resume"
        )
