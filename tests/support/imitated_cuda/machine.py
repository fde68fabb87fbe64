"""The state of the imitated machine: two devices, their streams, and what has been counted."""

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from imitated_cuda.memory import Memory, Pool

if TYPE_CHECKING:
    from imitated_cuda.graphs import Capture

DEVICES = 2
STREAMS_IN_A_POOL = 32

# A vector clock: for each queue, how much of its work comes before some point.
Clock = Counter["Queue"]


class Queue:
    """What CUDA calls a stream. Work runs at once, but the host has to wait before it may know."""

    def __init__(self, index: int, handle: int, priority: int = 0):
        self.index = index
        self.handle = handle
        self.priority = priority
        self.clock: Clock = Counter()
        self.capture: Capture | None = None
        self.destroyed_graphs = 0

    def tick(self) -> int:
        self.clock[self] += 1
        return self.clock[self]


class Transfer(NamedTuple):
    """A copy that the host has not waited for."""

    queue: Queue
    tick: int
    finish: Callable[[], None]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.device = 0
        self.queues: dict[int, Queue] = {}


class Machine:
    """The handle that `imitate` gives. `waits` counts by the line that made the host wait."""

    active: "Machine | None" = None

    def __init__(self, memory_limit: int):
        self.memories = [Memory(index, memory_limit) for index in range(DEVICES)]
        self.memory = self.memories[0]
        self.waits: Counter[str] = Counter()
        self.captures = self.replays = 0
        # Set this to a Counter to count, by line, what is launched outside a graph. That is slow.
        self.launches: Counter[str] | None = None
        self.thread = _PerThread()
        self.default_queues = [Queue(index, 0) for index in range(DEVICES)]
        self.pooled_queues: dict[tuple[int, int, int], Queue] = {}
        self.streams_made: Counter[tuple[int, int]] = Counter()
        self.pools: WeakValueDictionary[tuple[int, Any], Pool] = WeakValueDictionary()
        self.open_captures: list[Capture] = []
        self.unended_captures: set[int] = set()  # devices whose last one is open or has failed
        self.transfers: dict[int, Transfer] = {}
        self.serial_numbers = itertools.count(1)
        self.events_recorded = 0

    def index(self, device: Any = None) -> int:
        """The number of a CUDA device, given in any of torch's ways."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is not None and device >= DEVICES:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.thread.device if device is None else device

    def queue(self, index: int) -> Queue:
        """This thread's current stream on a device."""
        return self.thread.queues.get(index) or self.default_queues[index]

    def next_pooled_queue(self, index: int, priority: int) -> Queue:
        """torch hands out the same few streams in turn, for each device and priority."""
        turn = self.streams_made[index, priority] % STREAMS_IN_A_POOL
        self.streams_made[index, priority] += 1
        fresh = Queue(index, next(self.serial_numbers), priority)
        return self.pooled_queues.setdefault((index, priority, turn), fresh)

    def start_transfer(self, index: int, finish: Callable[[], None]) -> None:
        queue = self.queue(index)
        self.transfers[next(self.serial_numbers)] = Transfer(queue, queue.tick(), finish)

    def learn(self, clock: Clock) -> None:
        """The host now knows that the work up to `clock` is done."""
        for number, transfer in list(self.transfers.items()):
            if clock[transfer.queue] >= transfer.tick:
                taken = self.transfers.pop(number, None)  # another thread may have got there first
                if taken:
                    taken.finish()

    def wait(self, action: str, clock: Clock) -> None:
        self.refuse_in_capture(action)
        self.waits[_caller()] += 1
        self.learn(clock)

    def wait_for_stream(self, action: str, queue: Queue) -> None:
        if queue.capture is not None:
            raise queue.capture.invalidated(f"{action} is not permitted on a capturing stream")
        self.wait(action, queue.clock)

    def count_launch(self, name: str, count: int = 1) -> None:
        if self.launches is not None:
            self.launches[f"{name} at {_caller()}"] += count

    def refuse_in_capture(self, action: str) -> None:
        for capture in list(self.open_captures):
            if capture.mode == "global" or capture.thread == threading.get_ident():
                raise capture.invalidated(f"{action} is not permitted during a capture")

    def counts(self) -> dict[str, Any]:
        return {
            "captures": self.captures,
            "replays": self.replays,
            "waits": dict(self.waits),
            "peak_memory": [memory.peak for memory in self.memories],
        }


def machine() -> Machine:
    if Machine.active is None:
        raise RuntimeError("the imitated GPU has been switched off")
    return Machine.active


def callers() -> list[tuple[str, str, int]]:
    """The module, function and line of each caller, innermost first, but torch's and our own."""
    found = []
    frame: Any = sys._getframe()
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("imitated_cuda", "torch", "contextlib"):
            found.append((module, frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return found


def _caller() -> str:
    return next((f"{module}:{line}" for module, _, line in callers()), "torch")
