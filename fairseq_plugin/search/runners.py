"""Runners: they call the step until every sentence is done."""

import logging
import threading
from collections.abc import Callable
from typing import Protocol

import torch

from fairseq_plugin.search.state import Batch, Window
from fairseq_plugin.search.step import Outcome, Search

logger = logging.getLogger(__name__)

_ONE_CAPTURE_AT_A_TIME = threading.Lock()  # torch's rule, for a whole process


class Runner(Protocol):
    search: Search

    def run(self, batch: Batch) -> list[Outcome]: ...


class EagerRunner:
    """Looks at the beam after each step, and drops the sentences that are done."""

    def __init__(self, search: Search):
        self.search = search

    def run(self, batch: Batch) -> list[Outcome]:
        self.search.load(batch)
        beam = self.search.beam.select(slice(len(batch)))
        for step in range(max(batch.limits) + 1):
            self.search.step(beam, Window(step, step, batch.source_width))
            done = beam.done.tolist()
            if all(done):
                break
            if any(done):
                beam = beam.select((~beam.done).nonzero().squeeze(1))
        return self.search.outcomes(batch)


class GraphRunner:
    """Replays the step as a CUDA graph, one for each bucket of batch sizes, on the same buffers."""

    def __init__(self, search: Search):
        self.search = search
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream()
        self.polls = [_Poll(search.capacity.slots), _Poll(search.capacity.slots)]
        self.fallback: EagerRunner | None = None

    def run(self, batch: Batch) -> list[Outcome]:
        if self.fallback is not None:
            return self.fallback.run(batch)
        capacity = self.search.capacity
        bucket = min(bucket_size(len(batch)), capacity.slots)
        self.search.load(batch)
        if bucket not in self.graphs:
            beam = self.search.beam.select(slice(bucket))
            window = Window(0, capacity.positions - 1, capacity.source_width)
            try:
                self.graphs[bucket] = self._capture(lambda: self.search.step(beam, window))
            except RuntimeError as error:
                logger.warning("decoding without CUDA graphs, since capture failed: %r", error)
                self.fallback = EagerRunner(self.search)
                return self.fallback.run(batch)
        for step in range(max(batch.limits) + 1):
            self.graphs[bucket].replay()
            self.polls[step % 2].ask(self.search.beam.done)
            # Reading the answer one step late leaves the device a step to work on meanwhile.
            if step > 0 and self.polls[(step - 1) % 2].all_done():
                break
        return self.search.outcomes(batch)

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # The warm-up that a capture needs is the batch's real first step, so nothing is undone.
        caller, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        self.stream.wait_stream(caller)
        # This outer stream context also undoes torch's own, which a failed capture leaves in place.
        with _ONE_CAPTURE_AT_A_TIME, torch.cuda.stream(self.stream):
            step()
            caller.wait_stream(self.stream)
            # A data loader's thread pins memory meanwhile, which would void a global capture.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                step()
        return graph


class _Poll:
    def __init__(self, slots: int):
        self.done = torch.zeros(slots, dtype=torch.bool).pin_memory()
        self.copied = torch.cuda.Event()

    def ask(self, done: torch.Tensor) -> None:
        self.done.copy_(done, non_blocking=True)
        self.copied.record()

    def all_done(self) -> bool:
        self.copied.synchronize()
        return bool(self.done.all())


def bucket_size(sentences: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few graphs, and under a third of rows idle."""
    power = 1 << (sentences - 1).bit_length()
    return power * 3 // 4 if sentences <= power * 3 // 4 else power
