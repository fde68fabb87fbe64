"""Gives freed memory back to the system, which glibc does only from the top of its heap."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    if _trim:
        _trim(ctypes.c_size_t(0))
