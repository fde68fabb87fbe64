"""Writes a file or a folder whole, or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fairseq_plugin.errors import UsageError


@contextlib.contextmanager
def draft_of(path: str | Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well."""
    given = Path(path)
    if given.exists() and not (given.is_file() or given.is_dir()):
        yield given  # a pipe or a device, such as /dev/stdout, must not be replaced
        return
    target = given.resolve()
    try:
        home = next(each for each in target.parents if each.exists())
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=home) as folder:
            yield Path(folder, target.name)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(Path(folder, target.name), target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
