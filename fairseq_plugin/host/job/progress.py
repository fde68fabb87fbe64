"""A bar with the time left on a terminal, and a line now and then in a log."""

import time
from typing import Any

from tqdm import tqdm

from fairseq_plugin.host.log import logger

SECONDS_BETWEEN_LINES = 60


class Progress:
    def __init__(self, cfg: Any, total: int | None, done: int, is_shown: bool):
        self.total, self.done, self.is_shown = total, done, is_shown
        has_bar = is_shown and not cfg.common.no_progress_bar
        has_bar &= cfg.common.log_format in (None, "tqdm")
        self.bar = tqdm(
            total=total,
            initial=done,
            unit=" lines",
            smoothing=0,  # a window's batches go from slow to fast
            leave=False,
            disable=None if has_bar else True,
        )
        self.logged = time.monotonic()

    def advance(self, lines: int) -> None:
        if self.total is not None:
            lines = min(lines, self.total - self.done)
        self.done += lines
        self.bar.update(lines)
        now = time.monotonic()
        if self.is_shown and self.bar.disable and now - self.logged > SECONDS_BETWEEN_LINES:
            self.logged = now
            of_all = f" of {self.total:,}" if self.total else ""
            logger.info(f"decoded {self.done:,}{of_all} lines")

    def close(self) -> None:
        self.bar.close()
