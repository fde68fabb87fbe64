"""Runners launch the search's step: operation by operation, or as a CUDA graph."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fairseq_plugin.engine.memory import is_out_of_memory
from fairseq_plugin.kernels import PAGES_AHEAD
from fairseq_plugin.notices import warn
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.step import Search

# The host keeps this many steps queued. Each one costs every sentence a step after its end, so
# one is enough where a step has so many rows that it outlasts the host's work.
STEPS_AHEAD, ROWS_OF_A_LONG_STEP = 2, 1024
# Few rows leave a GPU waiting for launches, so idle ones cost little and buckets can be coarse.
SMALL_BUCKETS = (1, 8, 32, 64, 128)

# While one thread captures, older versions of torch refuse to let another capture, replay a graph
# or empty the allocator's cache.
CAPTURE_LOCK = threading.Lock()


class Runner:
    """The eager runner. It steps exactly the live sentences, and sees at once which have ended."""

    lag = 0  # by how many steps the host may learn late that a sentence has ended
    pages_ahead = 1  # how many a sentence is given at a time, up to PAGES_AHEAD
    paged_steps = 1  # how many steps have their pages, and so the most that `run` may take
    skips_empty_rows = False  # whether a sentence at step 0 costs one row, even beside others
    patience = 1  # how many sentences may end before `run` has to come back
    bell: np.ndarray | None = None  # once its one int32 is set, `run` starts no further step

    def __init__(self, search: Search):
        self.search = search

    def batch_size(self, live: int) -> int:
        """Return how many sentences a step computes for this many live ones, if it lags."""
        return live

    def run(self, beam: Beam, extent: Extent) -> int:
        """Take at least one step, and return how many."""
        self.search.step(beam, extent)
        return 1


class GraphRunner(Runner):
    """Replays one graph for each bucket of batch sizes. All of them share the search's buffers.

    The graphs outlast the cache's growth. They are captured on a stream of their own (see
    `streams`), and replayed on the caller's.
    """

    lag = 1
    pages_ahead = PAGES_AHEAD

    def __init__(self, search: Search, stream: torch.cuda.Stream):
        super().__init__(search)
        self.extent = Extent.widest(search.capacity)
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = stream

    def batch_size(self, live: int) -> int:
        size = next((each for each in SMALL_BUCKETS if live <= each), bucket_size(live))
        return min(size, self.search.capacity.slots)

    def run(self, beam: Beam, extent: Extent) -> int:
        if not self.lag:  # a capture has failed
            return super().run(beam, extent)
        self.lag = 1 if beam.tokens.numel() >= ROWS_OF_A_LONG_STEP else STEPS_AHEAD
        if graph := self.graphs.get(len(beam.slots)):
            with CAPTURE_LOCK:
                graph.replay()
        else:
            # A real step is the warm-up that a capture needs. It must be on the capturing thread,
            # as each thread sets up cuBLAS for itself.
            self.search.step(beam, self.extent)
            self._capture(beam)
        return 1

    def _capture(self, beam: Beam) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with CAPTURE_LOCK, torch.cuda.stream(self.stream), _capturing(graph, self.pool):
                self.search.step(beam, self.extent)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
            warn(f"decoding without CUDA graphs, since capture failed: {cause}")
            self.lag = 0
            self.graphs.clear()  # the failed one takes their cuBLAS workspace with it
        else:
            self.graphs[len(beam.slots)] = graph


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Capture a graph. `torch.cuda.graph` would also wait for the device and empty its cache."""
    collects = gc.isenabled()
    gc.disable()  # destroying some older graph in the middle of a capture would void it
    try:
        # A data loader's thread may pin memory meanwhile, which would void a global capture.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # this would hide the cause
                _end_capture(graph)
            raise
        _end_capture(graph)
    finally:
        if collects:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Older versions of torch take a voided capture to be still under way. They refuse every
        # replay and random number on the device, the user's too, until another capture has ended.
        with contextlib.suppress(RuntimeError):
            spare = torch.cuda.CUDAGraph()
            spare.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device="cuda")  # An empty graph would get a warning.
            finally:
                spare.capture_end()
        raise


def bucket_size(sentences: int) -> int:
    """Return the next of 1, 2, 3, 4, 6, 8, 12, 16, ...: few graphs, and under a third idle."""
    power = 1 << (sentences - 1).bit_length()
    return power * 3 // 4 if sentences <= power * 3 // 4 else power
