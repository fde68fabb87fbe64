"""What `--resume` continues from: a line of settings, and then a line for each finished window.

A window's line is a CRC-32, a space and JSON. The file is only appended to, so a kill at any moment
leaves whole windows and at most one torn line.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import portalocker

from fairseq_plugin.errors import UsageError

FORMAT = "fairseq-plugin resume"
VERSION = 1
SUFFIX = ".resume"


class Journal:
    def __init__(self, path: Path):
        self.path = path
        self.file = path.open("a+b")
        with contextlib.suppress(portalocker.LockException):  # some file systems have no locks
            try:
                portalocker.lock(self.file, portalocker.LOCK_EX | portalocker.LOCK_NB)
            except portalocker.AlreadyLocked:
                self.file.close()
                raise UsageError(f"another run is writing {path.with_suffix('')}") from None

    def has_settings(self) -> bool:
        self.file.seek(0)
        return self.file.readline().endswith(b"\n")

    def has_windows(self) -> bool:
        return self.has_settings() and bool(self.file.read(1))

    def start(self, settings: dict[str, Any]) -> None:
        self.file.truncate(0)
        self._write(json.dumps({"format": FORMAT, "version": VERSION, "settings": settings}))

    def settings(self) -> dict[str, Any]:
        self.file.seek(0)
        try:
            header = json.loads(self.file.readline())
            if (header["format"], header["version"]) == (FORMAT, VERSION):
                return dict(header["settings"])
            cause = f"has format version {header['version']}, and this plugin reads {VERSION}"
        except (ValueError, KeyError, TypeError):
            cause = "is damaged"
        raise UsageError(f"cannot resume: {self.path} {cause}")

    def windows(self) -> Iterator[Any]:
        """The sound ones. Whatever follows them is cut off, to be decoded again."""
        self.file.seek(0)
        end = len(self.file.readline())
        for line in self.file:
            checksum, _, content = line.partition(b" ")
            if not line.endswith(b"\n") or checksum != b"%08x" % zlib.crc32(content[:-1]):
                break
            end += len(line)
            yield json.loads(content)
        self.file.truncate(end)

    def append(self, window: Any) -> None:
        content = json.dumps(window)
        self._write(f"{zlib.crc32(content.encode()):08x} {content}")

    def _write(self, line: str) -> None:
        self.file.write(f"{line}\n".encode())
        self.file.flush()
