"""Continuous batching: a queue of requests, and a search whose free slots are refilled from it.

The scheduler has no thread of its own. One of the threads that wait for results takes the steps
for all of them, and hands over when its own are done.
"""

import contextlib
import dataclasses
import gc
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Protocol
from weakref import WeakSet

import torch

from fairseq_plugin.engine.memory import is_out_of_memory
from fairseq_plugin.engine.runners import bucket_size
from fairseq_plugin.engine.running import RunningBatch
from fairseq_plugin.engine.submission import Limits, Submission
from fairseq_plugin.kernels.cores import fit_threads
from fairseq_plugin.notices import warn
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.request import Request

# More hypotheses at once than this make a CPU no faster, and only take memory.
MOST_ROWS_ON_CPU = 640
# Admitting costs the host about as much as a step, so it waits until it can add this share to the
# live sentences. It waits less under a graph, whose idle slots are computed all the same.
REFILL_SHARE = {"eager": 1 / 2, "graph": 1 / 8}
# The buffers are built again, with more slots, once this many times their number are wanted.
OUTGROWN = 1.25

_schedulers: WeakSet["Scheduler"] = WeakSet()


class Backend(Protocol):
    """The models and the settings that a scheduler's requests share."""

    device: torch.device
    beam_size: int
    can_refill: bool  # whether sentences at different steps can share one

    def build(self, capacity: Capacity) -> RunningBatch: ...

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """Put the calling thread on the right device and stream."""

    def stepping(self) -> contextlib.AbstractContextManager[object]:
        """Turn off what a step does not need of torch's bookkeeping."""


class Scheduler:
    def __init__(self, backend: Backend, limits: Limits):
        self.backend = backend
        self.batch: RunningBatch | None = None
        self._most_tokens = limits.tokens or math.inf
        self._limit = limits.sentences or math.inf
        if backend.device.type == "cpu":
            self._limit = min(self._limit, max(1, MOST_ROWS_ON_CPU // backend.beam_size))
        self._most_sentences = self._limit  # this is lowered when memory runs out
        self._inbox: deque[Submission] = deque()  # not yet encoded
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, None] = {}  # admitted and without an outcome, in order
        self._live_tokens = 0
        self._owners: dict[Request, Submission] = {}
        self._changed = threading.Condition()
        self._has_leader = self._has_cancelled = False
        _schedulers.add(self)
        fit_threads()

    def submit(self, submission: Submission) -> None:
        self._inbox.append(submission)

    def cancel(self, submission: Submission) -> None:
        """Start no more of its requests. This does nothing to one that is done."""
        if not submission.done():
            submission.error = CancelledError()
            self._has_cancelled = True

    def run_until(self, condition: Callable[[], bool]) -> None:
        """Return once the condition holds. It may turn true when a submission starts or ends."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or not self._has_leader)
            if condition():
                return
            self._has_leader = True
        with self._leading():
            while not condition():
                self._turn()

    def keep_busy(self) -> None:
        """Give a GPU its next step if it is ready for one. This never waits for the device."""
        batch = self.batch
        if batch and batch.runner.lag and batch.live and self._try_to_lead():
            with self._leading():
                if self.batch is batch and batch.can_step_without_waiting():
                    self._turn()

    def _try_to_lead(self) -> bool:
        with self._changed:
            was_free, self._has_leader = not self._has_leader, True
        return was_free

    @contextlib.contextmanager
    def _leading(self) -> Iterator[None]:
        try:
            with self.backend.activate(), torch.no_grad():
                yield
        finally:
            with self._changed:
                self._has_leader = False
                self._changed.notify_all()

    def _turn(self) -> None:
        """Take one step, with all that comes between two steps."""
        try:
            self._step()
            return
        except BaseException as error:
            failure = error
            requests = self._start_again()
            if not isinstance(error, Exception):  # Ctrl-C is no request's fault
                raise
        if is_out_of_memory(failure):
            self._free_memory(failure)
            if self._most_sentences > 1:
                warn("out of memory, so fewer sentences are decoded at once: see --max-tokens")
                self._most_sentences = max(1, min(self._most_sentences, len(requests)) // 2)
                return
        suspects = {self._owners[request] for request in requests}
        for submission in suspects:
            submission.is_suspect = True
        if len(suspects) == 1:
            suspects.pop().error = failure
            self._drop_failed()
        elif not suspects:
            raise failure

    def _step(self) -> None:
        if self._has_cancelled:
            self._drop_failed()
        with self.backend.stepping():
            self._retire()
            if self.batch and not self.batch.runner.lag:  # a GPU is given its step first
                self._deliver()
        group = self._admissible()
        with self.backend.stepping():
            if group:
                self._admit(group)
                self._retire()  # they may have taken a step of their own, and ended
            if self.batch and self.batch.live:
                self.batch.step()
            self._deliver()
        if not (self._running or self._waiting or self._inbox):
            self._most_sentences = self._limit  # there may be more memory next time

    def _retire(self) -> None:
        """Note the sentences that have ended. They are collected early only if a caller waits."""
        batch, is_awaited = self.batch, False
        if batch is None:
            return
        for request in batch.poll():
            self._live_tokens -= request.input_size
            owner = self._owners[request]
            owner.unfinished -= 1
            is_awaited |= not owner.unfinished
        if is_awaited or not batch.live:
            batch.collect()

    def _deliver(self) -> None:
        for request, outcome in self.batch.outcomes() if self.batch else ():
            del self._running[request]
            owner = self._owners.pop(request)
            request.encodings = ()
            owner.outcomes[request] = outcome
            if owner.done():
                self._notify()

    def _admissible(self) -> list[Request]:
        """Return the requests to start now: the first in the queue, if enough of them fit."""
        live = [*self.batch.live.values()] if self.batch else []
        if live and not self.backend.can_refill:
            return []
        group: list[Request] = []
        tokens = self._live_tokens
        while len(live) + len(group) < self._most_sentences:
            if len(group) == len(self._waiting) and not self._encode_next():
                return self._fitting(group, live)  # no more will come, so waiting gains nothing
            request = self._waiting[len(group)]
            if (live or group) and (
                tokens + request.input_size > self._most_tokens
                or not self._may_join(request, (live or group)[0])
            ):
                break
            group.append(request)
            tokens += request.input_size
        share = REFILL_SHARE["graph" if self.batch and self.batch.runner.lag else "eager"]
        return self._fitting(group, live) if len(group) >= share * len(live) else []

    def _may_join(self, request: Request, other: Request) -> bool:
        one, another = self._owners[request], self._owners[other]
        return one is another or not (one.is_suspect or another.is_suspect)

    def _fitting(self, group: list[Request], live: list[Request]) -> list[Request]:
        """Return what fits the buffers. If they are too small, the live sentences finish first."""
        if not (group and live and self.batch):
            return group
        capacity = self.batch.capacity
        if len(live) + len(group) > OUTGROWN * capacity.slots:
            return []
        group = group[: capacity.slots - len(live)]
        sharing = live if capacity.shortlist_width else []  # only a shortlist is common to all
        return group if group and capacity.joined(self._needs(group + sharing)) == capacity else []

    def _needs(self, requests: Sequence[Request]) -> Capacity:
        return Capacity.of(requests, self.backend.beam_size, self.backend.device)

    def _admit(self, group: list[Request]) -> None:
        for _ in group:
            self._running[self._waiting.popleft()] = None
        self._live_tokens += sum(request.input_size for request in group)
        if not (self.batch and self.batch.live):
            self._make_room(self._needs(group))
        assert self.batch is not None
        self.batch.admit(group)

    def _make_room(self, needed: Capacity) -> None:
        """Build the search again if the requests do not fit it.

        The buffers only ever grow, or requests of two shapes would rebuild them in turn.
        """
        if self.batch:
            needed = needed.joined(self.batch.capacity)
            if needed == self.batch.capacity:
                return
            self._deliver()
            self.batch = None  # free the old buffers first
        slots = min(bucket_size(needed.slots), self._most_sentences)
        self.batch = self.backend.build(dataclasses.replace(needed, slots=int(slots)))

    def _encode_next(self) -> bool:
        """Move the next submission's requests to the queue. One that fails here fails alone."""
        while self._inbox:
            submission = self._inbox[0]
            if submission.is_suspect and self._running:
                return False
            try:
                if not submission.done():
                    submission.encode(submission.requests)
            except Exception as error:
                if is_out_of_memory(error) and self.batch:
                    # It may fit once the running sentences have ended and their buffers are gone.
                    submission.is_suspect = True
                    if not self._running:
                        self._free_memory(error)
                    continue
                submission.error = error
            self._inbox.popleft().has_started = True
            self._notify()
            if not submission.done():
                self._waiting += submission.requests
                self._owners |= dict.fromkeys(submission.requests, submission)
                return True
        return False

    def _start_again(self) -> list[Request]:
        """Drop the search, and queue its requests again. No result depends on when it is made."""
        requests = [*self._running]
        self._waiting.extendleft(reversed(requests))
        self._has_cancelled = True  # those of a cancelled submission may be among them
        self.batch, self._running, self._live_tokens = None, {}, 0
        for owner in {self._owners[request] for request in requests}:
            owner.unfinished = len(owner.requests) - len(owner.outcomes)
        return requests

    def _drop_failed(self) -> None:
        self._has_cancelled = False
        for request in self._waiting:
            if self._owners[request].error is not None:
                del self._owners[request]
        self._waiting = deque(request for request in self._waiting if request in self._owners)
        self._notify()

    def _free_memory(self, error: BaseException) -> None:
        error.__traceback__ = None  # its frames hold the failed attempt's tensors
        self.batch = None
        for other in list(_schedulers):
            if other.backend.device == self.backend.device and other._try_to_lead():
                with other._leading():
                    other.batch = other.batch if other._running else None
        gc.collect()
        torch.cuda.empty_cache()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
