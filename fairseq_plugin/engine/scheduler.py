"""Continuous batching: a queue of requests, and a search whose free slots are refilled from it."""

import contextlib
import dataclasses
import gc
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Protocol

import numpy as np
import torch
from torch import nn

from fairseq_plugin.engine import encoding, locks, samples
from fairseq_plugin.engine.memory import is_out_of_memory
from fairseq_plugin.engine.runners import CAPTURE_LOCK, bucket_size
from fairseq_plugin.engine.running import RunningBatch
from fairseq_plugin.engine.submission import Limits, Submission
from fairseq_plugin.notices import warn
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.request import Request

# More hypotheses at once than this make a CPU no faster, and only take memory.
MOST_ROWS_ON_CPU = 640
# Admitting costs the host about as much as a step, so it waits until it can add this share to the
# live sentences. It waits less under a graph, whose idle slots are computed all the same.
REFILL_SHARE = {"eager": 1 / 2, "graph": 1 / 8}
# On a GPU, a call of the encoder takes this many sentences for the price of one.
ENCODED_ON_GPU = 256
# A GPU gains little from more hypotheses than this, so such a batch is never outgrown.
ENOUGH_ROWS_ON_GPU = 2048
# If long sentences fill the limits for this many turns, a caller who has none running may start a
# few sentences beyond them. That is allowed to a few callers at a time.
PATIENCE, SPARE_SENTENCES, SPARE_BATCHES = 8, 4, 4
MOST_BATCHES = 16  # Each has buffers of its own.


class Backend(Protocol):
    """The models and the settings that a scheduler's requests share."""

    device: torch.device
    beam_size: int
    can_refill: bool  # whether sentences at different steps can share one
    generic_models: Sequence[nn.Module]  # those that run their own `forward`

    def build(self, capacity: Capacity) -> RunningBatch: ...

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """Put the calling thread on the right device and stream."""

    def stepping(self) -> contextlib.AbstractContextManager[object]:
        """Prepare the calling thread to run the search."""


@dataclasses.dataclass(eq=False)
class _Ticket:
    """How far a submission has come."""

    submission: Submission[Request]
    caller: object
    unended: set[Request]  # waiting or live
    unanswered: int  # those, and the ended ones whose hypotheses are still on the device
    is_alone: bool  # whether it needs a batch to itself


class Scheduler:
    """Belongs to one thread.

    Requests normally join the shared batch. So that none has to wait for a batch to end, another
    one is started beside it for those that do not fit, and the batches take steps in turn.
    """

    def __init__(self, backend: Backend, limits: Limits, free_memory: Callable[[], None]):
        self.backend = backend
        self.shared: RunningBatch | None = None  # kept while idle, with its buffers and graphs
        self._lock = locks.exclusive(backend.generic_models)
        self._free_other_memory = free_memory
        self._most_tokens = limits.tokens or math.inf
        self._limit = limits.sentences or math.inf
        if backend.device.type == "cpu":
            self._limit = min(self._limit, max(1, MOST_ROWS_ON_CPU // backend.beam_size))
        self._most_sentences = self._limit  # This is lowered when memory runs out.
        self._tickets: dict[Request, _Ticket] = {}  # of every request that has no answer yet
        self._waiting: dict[object, deque[Request]] = {}  # by caller, whose turn comes first
        self._running: dict[RunningBatch, dict[Request, None]] = {}
        self._stalled_turns = 0  # in a row, in which requests waited and no sentence ended
        self._may_admit = False  # whether a request has come or gone since the last attempt

    @property
    def is_busy(self) -> bool:
        return bool(self._tickets)

    def add(self, submission: Submission[Request]) -> None:
        """Queue those of its requests that have no error."""
        requests = [each for each in submission.requests if each.error is None]
        caller = submission.caller or submission
        is_alone = not self.backend.can_refill
        ticket = _Ticket(submission, caller, {*requests}, len(requests), is_alone)
        self._tickets |= dict.fromkeys(requests, ticket)
        self._may_admit = True
        if requests:
            self._waiting.setdefault(caller, deque()).extend(requests)
        else:
            submission.finish()

    def cancel(self, submission: Submission[Request]) -> None:
        if ticket := next(filter(None, map(self._tickets.get, submission.requests)), None):
            with self.backend.activate():
                self._drop(ticket, CancelledError())

    def fail_all(self, error: BaseException) -> None:
        for ticket in set(self._tickets.values()):
            ticket.submission.finish(error)

    def step(self, bell: np.ndarray) -> None:
        """Admit what fits, and take a step of each batch. One may go on until the bell is set."""
        with self._lock, self.backend.activate(), torch.no_grad():
            if self._may_admit:
                self._may_admit = False
                if group := self._next_group():
                    self._admit(group, self._tickets[group[0]].is_alone)
            self._stalled_turns = self._stalled_turns + 1 if self._waiting else 0
            if self._stalled_turns > PATIENCE and (group := self._spare_group()):
                self._admit(group, is_alone=True)
            if self._may_admit or len(self._running) > 1:
                bell[0] = 1
            for batch in list(self._running):
                try:
                    if batch in self._running:  # or else its submission has just failed
                        self._advance(batch, bell)
                except Exception as error:
                    self._recover(error, self._take_back(batch))
        if not self._tickets:
            self._most_sentences = self._limit  # There may be more memory next time.

    def _advance(self, batch: RunningBatch, bell: np.ndarray) -> None:
        running = self._running[batch]
        with self.backend.stepping():
            self._retire(batch)  # New sentences may have taken a step of their own, and ended.
            if batch.live:
                batch.step(bell, self._patience(batch))
                self._retire(batch)
            outcomes = list(batch.outcomes())
        for request, outcome in outcomes:
            if request in running:  # or else it has been cancelled
                del running[request]
                request.hypotheses, request.saw_nan, request.lattice = outcome
                request.encodings = ()
                ticket = self._tickets.pop(request)
                ticket.unanswered -= 1
                if not ticket.unanswered:
                    ticket.submission.finish()
        if not running:
            del self._running[batch]
            self._may_admit = True

    def _patience(self, batch: RunningBatch) -> int:
        """Return how many sentences must end before there is anyone to answer or to admit."""
        if batch.runner.lag:  # A graph comes back after every step.
            return 1
        tickets = {self._tickets[request] for request in batch.live.values()}
        fewest = min(len(ticket.unended) for ticket in tickets)
        if self._waiting.keys() - {ticket.caller for ticket in tickets}:
            return 1  # A caller who has no slot gets the first that is free.
        if self._waiting and self.backend.can_refill:
            share, live = REFILL_SHARE["eager"], len(batch.live)
            return min(fewest, math.ceil(max(1, live - self._most_sentences / (1 + share))))
        return fewest

    def _retire(self, batch: RunningBatch) -> None:
        """Note the sentences that have ended. They are collected early only if a caller waits."""
        is_awaited = len(self._running) > 1  # Their submission may end in another batch.
        for request in batch.poll():
            unended = self._tickets[request].unended
            unended.remove(request)
            is_awaited |= not unended
            self._may_admit, self._stalled_turns = True, 0
        if is_awaited or not batch.live:
            batch.collect()

    def _next_group(self) -> list[Request]:
        """Return the requests to start now, or none if it pays to wait for more room."""
        if not self._waiting:
            return []
        live = [request for batch in self._running for request in batch.live.values()]
        room = self._most_sentences - len(live), self._most_tokens - sum(r.size for r in live)
        if room[0] <= 0:
            return []
        served = {self._tickets[request].caller for request in live}
        has_spare_batch = len(self._running) < MOST_BATCHES
        for caller, queue in self._waiting.items():
            ticket = self._tickets[queue[0]]
            if not ticket.is_alone:
                break
            if has_spare_batch and caller not in served:
                own = itertools.takewhile(ticket.unended.__contains__, queue)
                return _within(own, *room, may_be_empty=bool(live))
        else:
            return []
        shared = self.shared
        uses_graphs = shared and shared.runner.lag
        if uses_graphs and shared and shared.live and shared.capacity.rows >= ENOUGH_ROWS_ON_GPU:
            room = min(room[0], shared.capacity.slots - len(shared.live)), room[1]
        group = _within(self._in_turns(), *room, may_be_empty=bool(live))
        callers = {self._tickets[request].caller for request in group}
        is_everyone = len(callers) == len(self._waiting)
        if is_everyone and (
            callers - served or len(group) == sum(map(len, self._waiting.values()))
        ):
            return group
        share = REFILL_SHARE["graph" if uses_graphs else "eager"]
        return group if len(group) >= share * len(live) else []

    def _spare_group(self) -> list[Request]:
        self._stalled_turns = 0
        if len(self._running) > SPARE_BATCHES or self._most_sentences < self._limit:
            return []
        served = {self._tickets[each].caller for own in self._running.values() for each in own}
        queue = next((each for caller, each in self._waiting.items() if caller not in served), None)
        own = (
            itertools.takewhile(self._tickets[queue[0]].unended.__contains__, queue)
            if queue
            else ()
        )
        return _within(own, min(self._limit, SPARE_SENTENCES), self._most_tokens)

    def _in_turns(self) -> Iterator[Request]:
        """Yield the requests that may share a batch: each caller's first, then its second..."""
        queues: Iterable[Iterator[Request]] = map(iter, self._waiting.values())
        while queues:
            unfinished = []
            for queue in queues:
                if (request := next(queue, None)) and not self._tickets[request].is_alone:
                    unfinished.append(queue)
                    yield request
            queues = unfinished

    def _admit(self, group: list[Request], is_alone: bool) -> None:
        batch = None
        try:
            self._encode(group, is_alone)
            with self.backend.stepping():
                if not (batch := self._batch_for(group, is_alone)):
                    return
                for request in group:
                    caller = self._tickets[request].caller
                    queue = self._waiting.pop(caller)
                    queue.popleft()
                    if queue:
                        self._waiting[caller] = queue  # Its turn now comes last.
                self._running.setdefault(batch, {}).update(dict.fromkeys(group))
                batch.admit(group)
            self._may_admit = is_alone or len(self._waiting) > 1
        except Exception as error:
            self._recover(error, self._take_back(batch) if batch else group)

    def _encode(self, group: list[Request], is_alone: bool) -> None:
        """Give the group its encodings. A large call costs less than several, so it takes more."""
        for request in group:
            ticket = self._tickets[request]
            if request.encodings:
                continue
            submission, is_short_of_memory = ticket.submission, self._most_sentences < self._limit
            if submission.sample is None or submission.is_only_tokens:
                ahead = group if is_alone else self._in_turns()
                requests = _within(filter(self._needs_own_tokens, ahead), *self._encoder_limits())
                encoding.encode(submission.members, requests, None)
                continue
            requests, net_input = list(submission.requests), submission.sample["net_input"]
            if is_short_of_memory or len(ticket.unended) < len(requests):
                wanted = {*group} if is_short_of_memory else ticket.unended
                rows = [row for row, each in enumerate(requests) if each in wanted]
                net_input = samples.rows_of(net_input, rows, len(requests))
                requests = [requests[row] for row in rows]
            encoding.encode(submission.members, requests, net_input)

    def _needs_own_tokens(self, request: Request) -> bool:
        submission = self._tickets[request].submission
        return not request.encodings and (submission.sample is None or submission.is_only_tokens)

    def _encoder_limits(self) -> tuple[float, float]:
        if self.backend.device.type == "cuda" and self._most_sentences == self._limit:
            return max(self._limit, ENCODED_ON_GPU), self._most_tokens
        return self._most_sentences, self._most_tokens

    def _batch_for(self, group: list[Request], is_alone: bool) -> RunningBatch | None:
        """Return a batch with room for the group, or None if too many are running."""
        batch = None if is_alone else self.shared
        live = [*batch.live.values()] if batch else []
        # Only a shortlist is common to all the sentences of a batch.
        sharing = live if batch and batch.capacity.shortlist_width else []
        needed = Capacity.of(group + sharing, self.backend.beam_size, self.backend.device)
        slots = len(live) + len(group)
        if batch:
            # The buffers only ever grow, or requests of two shapes would rebuild them in turn.
            needed = dataclasses.replace(needed, slots=slots).joined(batch.capacity)
            if needed == batch.capacity:
                return batch
            if len(self._running) >= MOST_BATCHES:
                return None
            slots = self._roomy(slots, batch, group)
            self.shared = batch = None  # Its buffers are freed first, if it is idle.
        slots = int(min(bucket_size(slots), self._most_sentences))
        batch = self.backend.build(dataclasses.replace(needed, slots=slots))
        if not is_alone:
            self.shared = batch
        return batch

    def _roomy(self, slots: int, old: RunningBatch, group: list[Request]) -> int:
        """Return how many slots the successor of a batch gets, if it needs this many now."""
        wanted = old.capacity.slots
        if old.live and slots > wanted:  # Callers are still arriving.
            wanted = min(2 * slots, ENOUGH_ROWS_ON_GPU // self.backend.beam_size)
        # Long sentences need few slots, and the old batch's buffers may still be in use.
        fitting = self._most_tokens * len(group) / max(1, sum(each.size for each in group))
        return int(max(slots, min(wanted, 2 * fitting)))

    def _take_back(self, batch: RunningBatch) -> list[Request]:
        """Drop a batch, and queue its requests again. No result depends on when it is made."""
        requests = list(self._running.pop(batch, ()))
        if batch is self.shared:
            self.shared = None
        for request in reversed(requests):
            ticket = self._tickets[request]
            ticket.unended.add(request)
            self._waiting.setdefault(ticket.caller, deque()).appendleft(request)
        return requests

    def _recover(self, error: Exception, requests: Collection[Request]) -> None:
        """Go on after these requests, which are in the queue, have failed together."""
        self._may_admit = True
        if is_out_of_memory(error):
            self._free_memory(error)
            if self._most_sentences > 1:
                warn("out of memory, so fewer sentences are decoded at once: see --max-tokens")
                sentences = len(requests) + sum(len(batch.live) for batch in self._running)
                self._most_sentences = max(1, min(self._most_sentences, sentences) // 2)
                return
        suspects = {self._tickets[request] for request in requests}
        for ticket in suspects:
            if ticket.is_alone:
                ticket.submission.culprit = next(iter(requests)) if len(requests) == 1 else None
                self._drop(ticket, error)
            ticket.is_alone = True  # Each is tried again by itself, so that only the bad one fails.

    def _drop(self, ticket: _Ticket, error: BaseException) -> None:
        """End a submission, and stop the work on it."""
        requests = {*ticket.submission.requests}
        for request in requests:
            self._tickets.pop(request, None)
        others = deque(
            each for each in self._waiting.get(ticket.caller, ()) if each not in requests
        )
        self._waiting[ticket.caller] = others
        if not others:
            del self._waiting[ticket.caller]
        for batch, running in list(self._running.items()):
            for request in requests & running.keys():
                del running[request]
            with self.backend.stepping():
                batch.cancel(requests)
            if not running:
                del self._running[batch]
        self._may_admit = True
        ticket.submission.finish(error)

    def _free_memory(self, error: Exception) -> None:
        error.__traceback__ = None  # Its frames hold the failed attempt's tensors.
        for queue in self._waiting.values():
            for request in queue:
                if self._tickets[request].submission.members:
                    request.encodings = ()
        if self.shared not in self._running:
            self.shared = None
        self._free_other_memory()
        gc.collect()
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


def _within(
    requests: Iterable[Request], sentences: float, tokens: float, may_be_empty: bool = False
) -> list[Request]:
    """Return the first requests, as many as the limits hold. One alone may be over them."""
    group: list[Request] = []
    for request in requests:
        tokens -= request.size
        if len(group) >= sentences or (tokens < 0 and (group or may_be_empty)):
            break
        group.append(request)
    return group
