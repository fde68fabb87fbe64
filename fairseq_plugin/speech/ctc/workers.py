"""Runs the CTC beam search in other processes, beside the acoustic model.

flashlight-text holds Python's lock while it searches, so a thread would stall the model. The
workers are started afresh, since a fork would keep this process's pipes and locks open, and
multiprocessing's spawn would import the main script again. Each ends when its input closes.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.speech.ctc.beam import BeamSettings, Language, LexiconSearch
from fairseq_plugin.speech.ctc.paths import Transcript

# A worker finds modules where this process does, and not in the working directory.
PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Workers:
    def __init__(self, language: Language, count: int):
        """Return once all have loaded the language model, or raise what is wrong with it."""
        workers = [_Worker() for _ in range(count)]
        self.threads = ThreadPoolExecutor(count)
        self.warnings: list[str]
        self.warnings, *_ = self.threads.map(lambda worker: worker.ask(language), workers)
        self.idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in workers:
            self.idle.put(worker)

    def submit(
        self, scores: np.ndarray, settings: BeamSettings, offset: int
    ) -> Future[list[Transcript]]:
        return self.threads.submit(self._ask, (scores, settings, offset))

    def _ask(self, request: Any) -> Any:
        worker = self.idle.get()
        try:
            return worker.ask(request)
        finally:
            self.idle.put(worker)


class _Worker:
    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (KenLM draws a progress bar)
        self.process: Any = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,  # so that it outlives a Ctrl-C that this process survives
        )
        weakref.finalize(self, _stop, self.process, self.log, os.getpid())

    def ask(self, request: Any) -> Any:
        try:
            _send(request, self.process.stdin)
            reply = pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            last_line = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            cause = "it was killed, as for lack of memory" if status == -9 else last_line[-200:]
            raise UsageError(f"the beam search's process ended with {status}: {cause}") from None
        if isinstance(reply, UsageError):
            raise reply
        return reply


def _stop(process: Any, log: Any, owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        with contextlib.suppress(OSError), process, log:
            pass  # Leaving closes the files and waits for the process.


def _send(message: Any, file: Any) -> None:
    pickle.dump(message, file)
    file.flush()


def serve() -> None:
    """Load the language that standard input names, and then answer each search that it sends."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    try:
        search = LexiconSearch(pickle.load(requests))
    except UsageError as error:
        _send(error, replies)
        return
    _send(search.warnings, replies)
    while requests.peek(1):  # type: ignore[union-attr]
        _send(search.search(*pickle.load(requests)), replies)
