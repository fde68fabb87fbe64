"""The engine's one queue, and the thread that takes every step.

Signals go to the main thread, so no Ctrl-C can strike in the middle of a step.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fairseq_plugin.engine.backend import SearchBackend
from fairseq_plugin.engine.scheduler import Scheduler
from fairseq_plugin.engine.submission import Limits, Submission
from fairseq_plugin.kernels.cores import fit_threads
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.threads import Worker

# Each holds a search's buffers and graphs. This many serve calls that alternate between settings.
IDLE_SCHEDULERS = 4


class Plan(NamedTuple):
    """How to search. Submissions with equal plans share a scheduler."""

    models: Sequence[Any]  # a fast model's weights, or else the model itself
    settings: SearchSettings
    limits: Limits
    device: torch.device
    can_refill: bool
    # A search for phrases or within a shortlist has parts that a plain one must not inherit.
    has_phrases: bool
    has_shortlist: bool
    observers: Sequence[LogitsProcessor] = ()


class Engine:
    """Its thread ends when it is stopped or dropped, and starts again when it is needed."""

    def __init__(self) -> None:
        self._bell = np.zeros(1, np.int32)  # Setting it calls a native loop back to Python.
        self._worker = Worker("fairseq-plugin engine", functools.partial(Loop, self._bell))
        self.stop = self._worker.stop
        fit_threads()

    def submit(self, submission: Submission[Request], plan: Plan) -> None:
        if self._worker.can_be_awaited():
            submission.on_cancel = self._send
            self._send(submission, plan)
        else:
            run_here(submission, plan)

    def _send(self, submission: Submission[Request], plan: Plan | None = None) -> None:
        self._worker.send((submission, plan, torch.get_num_threads()))
        self._bell[0] = 1


def run_here(submission: Submission[Request], plan: Plan) -> None:
    """Search on the calling thread, where a model's own code finds the caller's autocast."""
    fit_threads()
    loop = Loop(np.zeros(1, np.int32))
    loop.scheduler_for(plan).add(submission)
    while loop([]):
        pass


class Loop:
    """The schedulers of one thread, which take steps in turn."""

    def __init__(self, bell: np.ndarray):
        self.bell = bell
        self.schedulers: list[tuple[Plan, Scheduler]] = []  # The most recently used is last.

    def __call__(self, messages: list[tuple[Submission[Request], Plan | None, int]]) -> bool:
        """Queue these submissions, or cancel those with no plan, and take a step."""
        for submission, plan, threads in messages:
            try:
                self._receive(submission, plan, threads)
            except Exception as error:
                submission.finish(error)
        busy = [pair for pair in self.schedulers if pair[1].is_busy]
        for pair in busy:
            if len(busy) > 1:
                self.bell[0] = 1
            try:
                pair[1].step(self.bell)
            # No caller may be left waiting, even if a user's processor raises SystemExit.
            except BaseException as error:
                self.schedulers.remove(pair)
                pair[1].fail_all(error)
        self.bell[0] = 0
        return any(scheduler.is_busy for _, scheduler in busy)

    def scheduler_for(self, plan: Plan) -> Scheduler:
        found = next((pair for pair in self.schedulers if pair[0] == plan), None)
        if found is None:
            idle = [pair for pair in self.schedulers if not pair[1].is_busy]
            for pair in idle[: 1 - IDLE_SCHEDULERS]:
                self.schedulers.remove(pair)
            backend = SearchBackend(*plan[:2], plan.device, plan.observers, plan.can_refill)
            # A cycle would keep the buffers after the thread has ended.
            loop: Any = weakref.proxy(self)
            free_memory = functools.partial(Loop.free_idle, loop)
            found = plan, Scheduler(backend, plan.limits, free_memory)
        else:
            self.schedulers.remove(found)
        self.schedulers.append(found)
        return found[1]

    def free_idle(self) -> None:
        for _, scheduler in self.schedulers:
            if not scheduler.is_busy:
                scheduler.shared = None

    def _receive(self, submission: Submission[Request], plan: Plan | None, threads: int) -> None:
        if plan is None:
            for _, scheduler in self.schedulers:
                scheduler.cancel(submission)
            return
        if threads != torch.get_num_threads():  # OpenMP keeps this number for each thread.
            torch.set_num_threads(threads)
        self.scheduler_for(plan).add(submission)
