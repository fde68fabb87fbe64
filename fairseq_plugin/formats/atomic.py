"""Writes a file or a folder whole or not at all, and never in place of an input."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.streams import STANDARD_OUTPUT, is_stream, with_compression

# Each pair is what a file is to the user, such as a flag, and its path.
NamedPaths = Iterable[tuple[str, str]]


@contextlib.contextmanager
def writing(name: str | Path) -> Iterator[None]:
    """Report a failure to write, such as a full disk or a closed pipe, in one line."""
    try:
        yield
    except OSError as error:
        name = "standard output" if name in STANDARD_OUTPUT else name
        raise UsageError(f"cannot write {name}: {error.strerror or error}") from error


def make_private(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # some file systems have no permissions
        path.chmod(0o600)


@contextlib.contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Make a folder and its parents. If the block fails, remove those that are still empty."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for each in missing:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


def commit(draft: Path, target: Path) -> None:
    """Rename `draft`, which must be closed, to `target`, whose permissions it takes."""
    if draft.is_file():
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
    os.replace(draft, target)


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Iterator[Path]:
    """Give a path to write to, which takes the place of `path` if the block ends well."""
    with writing(path):
        if path != "-" and is_stream(str(path)):
            yield Path(path)  # a pipe or a device must not be replaced
            return
        target = Path(os.path.realpath(path))
        home = next(each for each in target.parents if each.exists())
        with tempfile.TemporaryDirectory(prefix=f".{target.name[:50]}.", dir=home) as folder:
            yield Path(folder, target.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            commit(Path(folder, target.name), target)


@contextlib.contextmanager
def open_output(name: str, append: bool = False) -> Iterator[IO[bytes]]:
    """Open a file, a stream or `-` for bytes, which are compressed if the name says so."""
    with writing(name), contextlib.ExitStack() as stack:
        if name in STANDARD_OUTPUT:
            file: IO[bytes] = sys.stdout.buffer
        elif append or is_stream(name):
            file = stack.enter_context(open(name, "ab"))
        else:
            file = stack.enter_context(stack.enter_context(atomic_write(name)).open("wb"))
        with with_compression(file, name, "wb") as stream:
            yield stream
        file.flush()


def refuse_to_overwrite(written: NamedPaths, read: NamedPaths) -> None:
    """Refuse an output that is a folder, an input or another output, under any of its names."""
    outputs: dict[object, str] = {}
    for role, path in written:
        if os.path.isdir(path):
            raise UsageError(f"{role} {path} is a folder")
        if not is_stream(path):
            if (identity := _identity(path)) in outputs:
                raise UsageError(f"{role} would overwrite {outputs[identity]} {path}")
            outputs[identity] = role
    for role, path in read if outputs else ():
        if writer := outputs.get(_identity(path)):
            raise UsageError(f"{writer} would overwrite {role} {path}, which is an input")


def _identity(path: str) -> object:
    """Return what all of a file's names share, such as links and redirected standard input."""
    try:
        status = os.fstat(sys.stdin.fileno()) if path == "-" else os.stat(path)
    except (OSError, ValueError):
        return os.path.realpath(path.replace("\0", ""))
    return status.st_dev, status.st_ino
