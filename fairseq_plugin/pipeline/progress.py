"""A bar with the time left on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from fairseq_plugin.pipeline.log import logger

SECONDS_BETWEEN_LINES = 60


class Progress:
    """Shows nothing, as for a Python caller."""

    def __init__(self, begin: Callable[[], None] = lambda: None):
        self.begin = begin  # is called whenever there are results: the run was not refused

    def start(self, done: int) -> None:
        """Begin after the items that an earlier run saved."""

    def advance(self, count: int) -> None:
        pass

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which the terminal may be written to."""
        return contextlib.nullcontext()


class ShownProgress(Progress):
    def __init__(self, cfg: Any, total: int | None, unit: str, begin: Callable[[], None]):
        super().__init__(begin)
        self.total, self.unit, self.done = total, unit, 0
        self.has_bar = not cfg.common.no_progress_bar and cfg.common.log_format in (None, "tqdm")
        self.bar = tqdm(disable=True)
        self.logged = time.monotonic()

    def start(self, done: int) -> None:
        if done and self.total:
            logger.info(f"resuming after {done:,} of {self.total:,} {self.unit}")
        self.done = done
        self.bar = tqdm(
            total=self.total,
            initial=done,
            unit=f" {self.unit}",
            smoothing=0,  # a window's batches go from slow to fast
            leave=False,
            disable=None if self.has_bar else True,
        )

    def advance(self, count: int) -> None:
        if self.total is not None:
            count = min(count, self.total - self.done)
        self.done += count
        self.bar.update(count)
        if self.bar.disable and time.monotonic() - self.logged > SECONDS_BETWEEN_LINES:
            self.logged = time.monotonic()
            self.begin()
            of_all = f" of {self.total:,}" if self.total else ""
            logger.info(f"decoded {self.done:,}{of_all} {self.unit}")

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return tqdm.external_write_mode()

    def close(self) -> None:
        self.bar.close()
