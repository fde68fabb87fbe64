"""What `generate` returns to a caller that reads lazily: hypotheses that may not exist yet."""

from collections.abc import Callable, Sequence
from typing import Any

from fairseq_plugin.engine.scheduler import Scheduler
from fairseq_plugin.engine.submission import Submission

Row = list[dict[str, Any]]


class Pending(Sequence[Row]):
    """Reading any row decodes the whole call, and meanwhile whatever else has been submitted."""

    def __init__(
        self,
        scheduler: Scheduler,
        submission: Submission,
        build_row: Callable[[int], Row],
        size: int,
    ):
        self.scheduler = scheduler
        self.submission = submission
        self._build_row, self._size = build_row, size
        self._rows: list[Row] | None = None
        if submission.requests:
            scheduler.submit(submission)

    def done(self) -> bool:
        return self.submission.done()

    def cancel(self) -> None:
        self.scheduler.cancel(self.submission)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    @property
    def rows(self) -> list[Row]:
        # Before Python 3.12, `cached_property` would make all threads wait on one lock.
        if self._rows is None:
            self._rows = self._finish()
        return self._rows

    def _finish(self) -> list[Row]:
        try:
            self.scheduler.run_until(self.done)
        finally:
            self.cancel()  # after Ctrl-C, no other caller should have to decode the rest
        if self.submission.error is not None:
            raise self.submission.error
        rows = []
        for index in range(self._size):
            rows.append(self._build_row(index))
            self.scheduler.keep_busy()
        return rows
