"""Reads text files as users save them."""

import contextlib
import gzip
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from fairseq_plugin.errors import UsageError

LONGEST_LINE = 2**20  # bytes


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines of a file, a `.gz` or `-`, from 1. Only LF ends one; BOM and CRLF are dropped."""
    number = 0
    try:
        with _open(path) as file:
            while line := file.readline(LONGEST_LINE + 1):
                number += 1
                if len(line) > LONGEST_LINE:
                    raise UsageError(f"{place(path, number)}: longer than {LONGEST_LINE:,} bytes")
                yield number, line.decode().removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeError:
        raise UsageError(f"{place(path, number)}: not UTF-8 text") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def place(path: str, number: int) -> str:
    return f"{'standard input' if path == '-' else path}, line {number}"


def _open(path: str) -> contextlib.AbstractContextManager[IO[bytes] | Any]:
    if path == "-":
        return contextlib.nullcontext(sys.stdin.buffer)
    return gzip.open(path) if path.endswith(".gz") else open(path, "rb")
