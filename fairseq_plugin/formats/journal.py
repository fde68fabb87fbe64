"""What `--resume` continues from: a line of settings, and then a line for each finished window.

A window's line is a CRC-32, a space and JSON. The file is only appended to, so a kill at any moment
leaves whole windows and at most one torn line. A last line says that the output was finished.
"""

import base64
import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import portalocker

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.atomic import make_private, writing
from fairseq_plugin.formats.settings import Settings

FORMAT = "fairseq-plugin resume"
VERSION = 3
SUFFIX = ".resume"
_START = json.dumps({"format": FORMAT})[:-1].encode()
_END = b"finished\n"  # since version 3


@dataclasses.dataclass
class Counts:
    """What a window, or a whole job, amounts to."""

    sentences: int = 0  # all items, the blank, skipped and failed ones too
    decoded: int = 0
    failed: int = 0
    cut: int = 0  # outputs that met a length limit
    tokens: int = 0
    audio_seconds: float = 0.0
    seconds: float = 0.0  # of model work

    def add(self, other: "Counts") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


class Window(NamedTuple):
    counts: Counts
    parts: dict[str, list[Any]]  # by writer, what it rendered of each item


def is_journal(path: Path) -> bool:
    """Return whether the file is a journal, which a kill may have cut short anywhere."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _START.startswith(file.read(len(_START)))


class Journal:
    """An open and locked journal. Nothing in its file changes until a line is added."""

    def __init__(self, path: Path):
        self.path, self.length = path, 0
        self.sound_size: int | None = None  # the file is cut to this before a line is added
        self.header = ""  # the line of settings, while it is still to be written
        # It holds the output and the references, so it is private.
        self.file = open(path, "a+b", opener=lambda name, how: os.open(name, how, 0o600))  # noqa: SIM115
        with contextlib.suppress(portalocker.LockException):  # some file systems have no locks
            try:
                portalocker.lock(self.file, portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.AlreadyLocked:
                self.file.close()
                raise UsageError(f"another run is writing {path.with_suffix('')}") from None

    def has_work(self) -> bool:
        self.file.seek(0)
        return self.file.readline().endswith(b"\n") and bool(self.file.read(1))

    def has_ended(self) -> bool:
        self.file.seek(max(0, self.file.seek(0, os.SEEK_END) - len(_END) - 1))
        return not self.header and self.file.read() == b"\n" + _END

    def start(self, settings: Settings) -> None:
        """Forget what it holds."""
        self.header = (
            json.dumps({"format": FORMAT, "version": VERSION, **settings.as_json()}) + "\n"
        )
        self.sound_size = self.length = 0

    def job(self) -> tuple[int, Settings]:
        """Return the file's version, and the settings that it was written under."""
        self.file.seek(0)
        try:
            header = json.loads(self.file.readline())
            if header["format"] == FORMAT and header["version"] in range(1, VERSION + 1):
                return header["version"], Settings.from_json(header)
            cause = f"has format version {header['version']}, and this plugin reads 1 to {VERSION}"
        except (ValueError, KeyError, TypeError, RecursionError):
            cause = "is damaged"
        raise UsageError(f"{self.path} {cause}")

    def windows(self) -> Iterator[Window]:
        """Yield the saved windows, up to one that is damaged or out of its place."""
        if self.header:
            return
        self.file.seek(0)
        self.sound_size, self.length = len(self.file.readline()), 0
        seconds, previous = 0.0, b""
        for line in self.file:
            checksum, _, content = line.partition(b" ")
            if not line.endswith(b"\n") or checksum != b"%08x" % zlib.crc32(content[:-1]):
                break
            try:
                window = self._parse(json.loads(content, object_hook=_as_bytes), seconds)
            except (ValueError, KeyError, TypeError, RecursionError):
                break
            if line == previous:
                break
            seconds, previous = seconds + window.counts.seconds, line
            self.sound_size += len(line)
            self.length += 1
            yield window

    def append(self, window: Window) -> None:
        saved = {"number": self.length, "counts": vars(window.counts), "parts": window.parts}
        content = json.dumps(
            saved, default=lambda data: {"base64": base64.b64encode(data).decode()}
        ).encode()
        self._write(b"%08x %s\n" % (zlib.crc32(content), content))
        self.length += 1

    def end(self) -> None:
        """Record that the output is in its place."""
        if not self.has_ended():
            self._write(_END)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # every write is flushed, so its failure was reported
            self.file.close()

    def _parse(self, saved: Any, seconds_so_far: float) -> Window:
        if isinstance(saved, list):
            return _from_version_1(saved, seconds_so_far)
        if saved["number"] != self.length:
            raise ValueError
        return Window(Counts(**saved["counts"]), dict(saved["parts"]))

    def _write(self, line: bytes) -> None:
        with writing(self.path):
            if self.sound_size is not None:
                if self.file.seek(0, os.SEEK_END) > self.sound_size:
                    self.file.truncate(self.sound_size)
                make_private(self.path)  # an earlier release's may not be
            self.file.write(self.header.encode() + line)
            self.file.flush()
        self.sound_size, self.header = None, ""


def _as_bytes(value: dict[str, Any]) -> Any:
    return base64.b64decode(value["base64"]) if "base64" in value else value


def _from_version_1(saved: list[Any], seconds_so_far: float) -> Window:
    """Convert a window of version 1.

    It has no number, but its time counts from the job's start, so one that is out of order shows.
    """
    lines, (sentences, tokens, seconds, log, pairs) = saved
    if seconds < seconds_so_far - 1e-6:
        raise ValueError
    counts = Counts(sentences, sentences, tokens=tokens, seconds=seconds - seconds_so_far)
    pairs = [[[reference], *rest] for reference, *rest in pairs]
    return Window(counts, {"output": lines, "log": [log], "scores": pairs})
