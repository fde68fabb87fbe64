"""`--num-workers`: runs slow tokenizers in other processes, beside the engine."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from fairseq_plugin.notices import warn
from fairseq_plugin.text.subwords import Subwords

FEWEST_LINES = 32  # Fewer are not worth the trip.

_subwords = Subwords()  # a worker's own


class Tokenizers:
    def __init__(self, subwords: Subwords, count: int):
        """Start the workers now, so that they inherit no lock on the files that a job opens."""
        self.count, self.process = count, os.getpid()
        # Any other way to start them would import the main script and fairseq again.
        self.pool = ProcessPoolExecutor(
            count, multiprocessing.get_context("fork"), _start, (subwords,)
        )
        self.pool.submit(int).result()

    @classmethod
    def of(cls, subwords: Subwords, count: int, uses_cuda: bool) -> "Tokenizers | None":
        """fairseq's default is one worker, which on a CPU would only take the engine's core."""
        is_wanted = (subwords.tokenizer or subwords.bpe) and count > (not uses_cuda)
        is_possible = hasattr(os, "fork") and not multiprocessing.current_process().daemon
        return cls(subwords, count) if is_wanted and is_possible else None

    def encode(self, lines: Sequence[str]) -> dict[str, str]:
        """Return the subwords of these lines, or none if the caller had better encode them."""
        if len(lines) < FEWEST_LINES or os.getpid() != self.process:
            return {}
        try:
            encoded = self.pool.map(_encode, lines, chunksize=-(-len(lines) // (4 * self.count)))
            return dict(zip(lines, encoded, strict=True))
        except BrokenExecutor:
            warn("a tokenizer's process has ended, so this one tokenises from now on")
            return {}


def _start(subwords: Subwords) -> None:
    global _subwords
    _subwords = subwords
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent may survive a Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _encode(line: str) -> str:
    return _subwords.encode(line)
