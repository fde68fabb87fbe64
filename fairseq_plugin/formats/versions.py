"""Tells whether a file has changed since something was read from it."""

import functools
import os
import stat
import time

from fairseq_plugin.formats.settings import digest

COARSEST_TICK = 2 * 10**9  # nanoseconds between two timestamps, on FAT


def version_of(path: str | os.PathLike[str]) -> str | None:
    """Return a value that changes whenever the file's content does, or None if it cannot be read.

    It costs one `stat` for a file that has not changed. A pipe, which is read once, gives None.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        # A second edit within one tick of the clock would leave the timestamps as they are.
        if abs(time.time_ns() - status.st_ctime_ns) < COARSEST_TICK:
            return digest(os.fspath(path))
        identity = status.st_dev, status.st_ino, status.st_size
        return _digest_once(os.fspath(path), *identity, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=256)
def _digest_once(path: str, *status: int) -> str:
    return digest(path)
