"""Log lines that are said once, though the hub builds a generator on every call."""

import functools
import logging


@functools.cache
def notice(message: str, level: int = logging.INFO) -> None:
    logging.getLogger("fairseq_plugin").log(level, message)


def warn(message: str) -> None:
    notice(message, logging.WARNING)
