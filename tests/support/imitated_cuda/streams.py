"""Stand-ins for torch.cuda's streams, events and guards."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from imitated_cuda.machine import Clock, Queue, machine


class Stream:
    def __init__(self, device: Any = None, priority: int = 0, *, queue: Queue | None = None):
        self.queue = queue or machine().next_pooled_queue(machine().index(device), priority)
        self.device = torch.device("cuda", self.queue.index)
        self.device_index = self.queue.index
        self.cuda_stream = self.queue.handle
        self.priority = self.queue.priority

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.queue is self.queue

    def __hash__(self) -> int:
        return hash(self.queue)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        queue = self.queue
        if queue.capture is not None and event.capture is not queue.capture:
            raise queue.capture.invalidated("a capturing stream waited for uncaptured work")
        if event.capture is not None and queue.capture is None:
            event.capture.fork(queue)
        queue.clock |= event.clock

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return self.record_event().query()

    def synchronize(self) -> None:
        machine().wait_for_stream("Stream.synchronize()", self.queue)


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False):
        self.clock: Clock = Counter()
        self.capture: Any = None
        self.index: int | None = None
        self.is_late = False

    def record(self, stream: Stream | None = None) -> None:
        queue = (stream or current_stream()).queue
        if self.index not in (None, queue.index):
            raise RuntimeError("Event device does not match recording stream's device")
        self.index, self.clock, self.capture = queue.index, queue.clock.copy(), queue.capture
        machine().events_recorded += 1
        # Two events in three are not done when first asked, so both of a caller's branches run.
        self.is_late = machine().events_recorded % 3 != 0

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        machine().refuse_in_capture("Event.query()")
        was_late, self.is_late = self.is_late, False
        if not was_late:
            machine().learn(self.clock)
        return not was_late

    def synchronize(self) -> None:
        machine().wait("Event.synchronize()", self.clock)
        self.is_late = False


def current_stream(device: Any = None) -> Stream:
    return Stream(queue=machine().queue(machine().index(device)))


def default_stream(device: Any = None) -> Stream:
    return Stream(queue=machine().default_queues[machine().index(device)])


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        machine().thread.device = machine().index(device)


def set_stream(stream: Stream) -> None:
    """As in torch, this also makes the stream's device the current one."""
    set_device(stream.device)
    machine().thread.queues[stream.device_index] = stream.queue


class DeviceGuard:
    """`torch.cuda.device`, which does nothing for None or a negative number."""

    def __init__(self, device: Any):
        self.index = machine().index(device)

    def __enter__(self) -> None:
        self.before = machine().thread.device
        set_device(self.index)

    def __exit__(self, *_: object) -> None:
        set_device(self.before)


@contextlib.contextmanager
def stream_guard(stream: Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    before = current_stream(stream.device)
    with DeviceGuard(stream.device):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def synchronize(device: Any = None) -> None:
    index, clock = machine().index(device), Counter[Queue]()
    for queue in (*machine().default_queues, *machine().pooled_queues.values()):
        if queue.index == index:
            if queue.capture is not None:
                raise queue.capture.invalidated("torch.cuda.synchronize() during a capture")
            clock |= queue.clock
    machine().wait("torch.cuda.synchronize()", clock)
