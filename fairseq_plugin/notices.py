"""Log lines that are said once, though the hub builds a generator on every call."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

# A library call sets this while it works, since only a command should say what it does.
is_hushed: ContextVar[bool] = ContextVar("is_hushed", default=False)


@functools.cache
def notice(message: str, level: int = logging.INFO) -> None:
    is_detail = level < logging.WARNING and is_hushed.get()
    logging.getLogger("fairseq_plugin").log(logging.DEBUG if is_detail else level, message)


def warn(message: str) -> None:
    notice(message, logging.WARNING)


def ignore_fairseqs_warnings() -> None:
    """Hide the warnings that fairseq sets off in torch, about which a user can do nothing."""
    for start in (
        "'pin_memory' argument is set",
        "`torch.nn.utils.weight_norm` is deprecated",
        "`torch.jit.script` is deprecated",
    ):
        warnings.filterwarnings("ignore", start)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hold back this thread's log lines below warnings, unless the caller logs at the debug level.

    Importing fairseq would also set up the root logger, if that had no handler.
    """
    ignore_fairseqs_warnings()
    root, thread = logging.getLogger(), threading.get_ident()
    level, stand_in = root.level, logging.StreamHandler()

    def is_wanted(record: logging.LogRecord) -> bool:
        return (
            record.levelno >= logging.WARNING or record.thread != thread or level == logging.DEBUG
        )

    if not root.handlers:
        root.addHandler(stand_in)
    handlers = root.handlers[:]
    for handler in handlers:
        handler.addFilter(is_wanted)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_wanted)
        root.removeHandler(stand_in)
        root.setLevel(level)
