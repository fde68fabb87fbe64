"""The log of `fairseq-generate`: where it goes, and its line on speed."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from fairseq_plugin.errors import UsageError, as_usage_error

logger = logging.getLogger("fairseq_cli.generate")  # scripts look for this name


def log_path(cfg: Any) -> str | None:
    if cfg.common_eval.results_path is None:
        return None
    shard = f".shard{cfg.dataset.shard_id}" if cfg.dataset.num_shards > 1 else ""
    name = f"generate-{cfg.dataset.gen_subset}{shard}.txt"
    return os.path.join(cfg.common_eval.results_path, name)


class LogFile(io.StringIO):
    """Holds its lines back until `begin`, so that a refused command leaves the old log in place."""

    def __init__(self, path: str):
        super().__init__()
        self.path = path
        self.file: TextIO | None = None
        nearest = next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))
        if not os.access(nearest, os.W_OK) or nearest.is_dir() == (nearest == Path(path)):
            raise UsageError(f"cannot write to --results-path: {nearest} does not allow it")

    def begin(self) -> None:
        if self.file is None:
            with as_usage_error("cannot write to --results-path"):
                os.makedirs(os.path.dirname(self.path) or ".", exist_ok=True)
                self.file = open(self.path, "w", buffering=1, encoding="utf-8")  # noqa: SIM115
                self.file.write(self.getvalue())

    def write(self, text: str) -> int:
        return self.file.write(text) if self.file else super().write(text)

    def end(self) -> None:
        if self.file is None:
            sys.stderr.write(self.getvalue())
        else:
            with contextlib.suppress(OSError):  # each line is flushed, so its failure was reported
                self.file.close()


@contextlib.contextmanager
def open_log(path: str | None) -> Iterator[TextIO]:
    """Give a `LogFile`, or standard output, or standard error if a writer has taken that."""
    log = sys.stdout
    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger().handlers if log is sys.stderr else ():
            # Importing some of fairseq's modules sends the log to standard output.
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.__stdout__:
                handler.setStream(log)
        if path is not None:
            log = LogFile(path)
            stack.callback(log.end)
        logging.basicConfig(
            format="%(asctime)s | %(levelname)s | %(name)s | %(message)s",
            datefmt="%Y-%m-%d %H:%M:%S",
            level=os.environ.get("LOGLEVEL", "INFO").upper(),
            stream=log,
        )
        yield log


def log_speed(sentences: int, tokens: int, seconds: float) -> None:
    per_second = 1 / seconds if seconds else 0
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info(
        f"Translated {sentences:,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
        f"({sentences * per_second:.2f} sentences/s, {tokens * per_second:.2f} tokens/s)"
    )
