"""One thread at a time runs a model's own `forward`, since fairseq's modules keep state."""

import contextlib
import os
import threading
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

_locks: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def exclusive(models: Iterable[nn.Module]) -> contextlib.AbstractContextManager[Any]:
    """Return the models' lock.

    Models that are first seen together share one. It is then entered with no Python code in
    between, where Ctrl-C could leave it held.
    """
    models = list(models)
    shared = next((_locks[each] for each in models if each in _locks), None) or threading.RLock()
    locks = {_locks.setdefault(model, shared) for model in models}
    return shared if locks <= {shared} else _AllOf(locks)


class _AllOf:
    def __init__(self, locks: Iterable[Any]):
        self.locks = sorted(locks, key=id)  # in one order for all, so that none can deadlock

    def __enter__(self) -> None:
        for lock in self.locks:
            lock.acquire()

    def __exit__(self, *error: object) -> None:
        for lock in self.locks:
            lock.release()


if hasattr(os, "register_at_fork"):  # a lock's holder does not exist in a forked child
    os.register_at_fork(after_in_child=_locks.clear)
