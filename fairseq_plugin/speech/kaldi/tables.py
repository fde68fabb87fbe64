"""Writes a Kaldi table to files, standard output or a pipe: whole, or with a failure."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import streams
from fairseq_plugin.formats.atomic import atomic_write

STANDARD_OUTPUT = ("", *streams.STANDARD_OUTPUT)  # to Kaldi, no name means it too
# Every record is flushed, and `p` concerns only tables that are written through a script file.
WORDS = {"ark", "scp", "t", "b", "f", "nf", "p"}

Write = Callable[[str, bytes], None]


class Wspecifier(NamedTuple):
    archive: str
    script: str | None
    is_text: bool

    @classmethod
    def parse(cls, text: str) -> "Wspecifier":
        head, colon, rest = text.partition(":")
        words = [word.strip() for word in head.split(",")]
        kinds = [word for word in words if word in ("ark", "scp")]
        given = rest.split(",", 1) if "scp" in kinds else [rest]
        if not colon or "\0" in rest or {*words} - WORDS or kinds != ["ark", "scp"][: len(given)]:
            raise UsageError(
                f"--wspecifier {text}: expected ark:FILE, ark,t:FILE, ark,scp:ARK,SCP, ark:- "
                "or 'ark:| COMMAND'"
            )
        names = [os.path.expanduser(name.strip()) for name in given]  # no shell does, after `ark:`
        for name in names:
            if name.endswith("|"):
                raise UsageError(f"--wspecifier {text}: a pipe is written as '| COMMAND'")
            if not _is_stream(name) and os.path.isdir(name):
                raise UsageError(f"--wspecifier {text}: {name} is a folder")
        if len(names) > 1 and (_is_stream(names[0]) or len(set(map(os.path.realpath, names))) < 2):
            raise UsageError(f"--wspecifier {text}: the scp needs an archive in a file of its own")
        forms = [word for word in words if word in ("t", "b")]  # As in Kaldi, the last one wins.
        return cls(names[0], names[1] if len(names) > 1 else None, forms[-1:] == ["t"])

    @property
    def uses_standard_output(self) -> bool:
        """Whether the table goes there, or to a command that inherits it."""
        return any(name is not None and _is_stream(name) for name in (self.archive, self.script))


def _is_stream(name: str) -> bool:
    return name in STANDARD_OUTPUT or name.startswith("|")


@contextlib.contextmanager
def reserved_standard_output() -> Iterator[int]:
    """Give standard output's descriptor, and send all else, even from C code, to stderr."""
    descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield descriptor
    finally:
        sys.stdout.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)


@contextlib.contextmanager
def open_table(target: Wspecifier, standard_output: int = 1) -> Iterator[Write]:
    """Give `write(key, value)`. An scp appears only after the archive that it points into."""
    index: list[str] = []
    position = 0
    no_script = contextlib.nullcontext()
    with no_script if target.script is None else _open(target.script, standard_output) as script:
        with _open(target.archive, standard_output) as archive:

            def write(key: str, value: bytes) -> None:
                nonlocal position
                position += archive.write(f"{key} ".encode())
                if script:
                    index.append(f"{key} {target.archive}:{position}\n")
                position += archive.write(value)
                archive.flush()

            yield write
        if script:
            script.write("".join(index).encode())


@contextlib.contextmanager
def _open(name: str, standard_output: int) -> Iterator[IO[bytes]]:
    if name.startswith("|"):
        with _pipe(name[1:].strip(), standard_output) as file:
            yield file
    elif name in STANDARD_OUTPUT:
        try:
            with open(standard_output, "wb", closefd=False) as file:
                yield file
        except OSError as error:
            raise UsageError(f"cannot write to standard output: {error.strerror}") from error
    else:
        with atomic_write(name) as draft, open(draft, "wb") as file:
            yield file


@contextlib.contextmanager
def _pipe(command: str, standard_output: int) -> Iterator[IO[bytes]]:
    # Without pipefail, a decoder that fails would be hidden by the gzip after it.
    reader = subprocess.Popen(
        ["bash", "-o", "pipefail", "-c", command],
        stdin=subprocess.PIPE,
        stdout=standard_output,
        start_new_session=True,
    )
    assert reader.stdin is not None
    read_all = False
    try:
        with contextlib.suppress(BrokenPipeError):
            yield reader.stdin
            reader.stdin.close()
            read_all = True
        reader.wait()
    except BaseException:
        # At a plain end of input, the reader would pass off part of the table as all of it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(reader.pid, signal.SIGTERM)
        raise
    finally:
        with contextlib.suppress(BrokenPipeError):
            reader.stdin.close()
        reader.wait()
    if reader.returncode or not read_all:
        cause = f"exited with {reader.returncode}" if reader.returncode else "stopped reading"
        raise UsageError(f"--wspecifier: the command {command!r} {cause}")
