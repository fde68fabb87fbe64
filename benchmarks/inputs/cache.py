"""Keeps what is slow to make, and is not being timed."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import BUILD

CACHE = Path(os.environ.get("BENCH_CACHE") or BUILD / "cache").resolve()


def cached(
    name: str, inputs: Iterable[Path], make: Callable[[Path], object], settings: object = ""
) -> Path:
    """Return the folder that `make` fills, which is made again if an input or a setting changes."""
    stamps = [
        (file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(inputs)
    ]
    digest = hashlib.sha256(f"{stamps}{settings}".encode()).hexdigest()
    folder = CACHE / f"{name}-{digest[:8]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        # It is moved in whole, so that an interrupted run leaves nothing that looks finished.
        with TemporaryDirectory(dir=folder.parent) as scratch:
            (out := Path(scratch, "out")).mkdir()
            make(out)
            out.rename(folder)
    return folder
