"""CUDA graphs.

A capture notes each launch with the addresses that it was given, and leaves memory as it was. A
replay repeats the launches, with none of the Python around them. So a frozen number, a rebound
tensor or a branch on data gives a wrong answer here, as it would on a GPU.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from imitated_cuda import streams
from imitated_cuda.machine import Queue, callers, machine
from imitated_cuda.memory import Pool, index_of, on_the_host, place, poison, storage_of, tensors_in

aten = torch.ops.aten
READ_BY_THE_HOST = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
KERNELS_OF = {"top_k": 2}  # the stand-ins that take the place of more than one


class Launch(NamedTuple):
    name: str
    callers: list[tuple[str, str, int]]
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    outputs: list[Tensor | None]  # None for a result that is one of the arguments

    def run(self) -> None:
        results = tensors_in(self.function(*self.args, **self.kwargs))
        for output, result in zip(self.outputs, results, strict=True):
            if output is not None:
                output.copy_(result)


class Capture:
    def __init__(self, queue: Queue, pool: Pool, mode: str):
        self.queues = [queue]
        self.pool = pool
        self.mode = mode
        self.thread = threading.get_ident()
        self.error: str | None = None
        self.launches: list[Launch] = []
        self.temporaries: dict[int, Tensor] = {}  # by address
        # A graph does not keep its arguments alive. They are known here by their addresses.
        self.borrowed: dict[int, weakref.ref[Any]] = {}
        self.overwritten: dict[int, tuple[Any, Any]] = {}
        self.random_state = torch.get_rng_state()

    def invalidated(self, reason: str) -> RuntimeError:
        self.error = self.error or reason
        return RuntimeError(f"CUDA error: {reason}")

    def fork(self, queue: Queue) -> None:
        if self not in machine().open_captures:
            raise RuntimeError("CUDA error: waited for an event of a capture that has ended")
        queue.capture = self
        queue.tick()
        self.queues.append(queue)

    def record(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, written: list[Tensor]
    ) -> Any:
        """Run a launch, for the shapes of its results, and note it. `end` undoes what it wrote."""
        for storage in map(storage_of, written):
            address = storage.data_ptr()
            if address not in self.temporaries and address not in self.overwritten:
                self.overwritten[address] = storage, storage.clone()
        noted = tree_map_only(Tensor, self._by_address, (args, kwargs))
        result = function(*args, **kwargs)
        given = {id(storage_of(each)) for each in tensors_in((args, kwargs))}
        outputs = [None if id(storage_of(each)) in given else each for each in tensors_in(result)]
        if written or any(each is not None for each in outputs):  # a view launches nothing
            self.launches.append(Launch(name, callers(), function, noted[0], noted[1], outputs))
            machine().queue(self.pool.index).tick()
        return tree_map_only(
            Tensor, lambda each: each if id(storage_of(each)) in given else self.lend(each), result
        )

    def lend(self, tensor: Tensor) -> Tensor:
        """Keep a new tensor for replays, and return an alias whose end frees its pool's block."""
        alias = storage_of(tensor)[:]
        self.temporaries[alias.data_ptr()] = tensor
        return place(_over(alias, tensor), self.pool)

    def _by_address(self, tensor: Tensor) -> Tensor:
        if index_of(tensor) is None:
            return tensor.clone()  # a number on the host is frozen
        storage = storage_of(tensor)
        if storage.nbytes() and storage.data_ptr() not in self.temporaries:
            self.borrowed[storage.data_ptr()] = weakref.ref(storage)
        address = storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        return _over(torch._C._construct_storage_from_data_pointer(*address), tensor)

    def end(self) -> None:
        for storage, before in self.overwritten.values():
            storage.copy_(before)
        self.overwritten.clear()
        for tensor in self.temporaries.values():
            poison(tensor)
        torch.set_rng_state(self.random_state)
        machine().open_captures.remove(self)
        for queue in self.queues:
            queue.capture = None
            if self.queues[0].clock[queue] < queue.clock[queue]:
                self.invalidated("capturing stream has unjoined work")
        if self.error:
            raise RuntimeError(f"CUDA error: the capture failed: {self.error}")


def _over(storage: Any, like: Tensor) -> Tensor:
    blank = torch.empty(0, dtype=like.dtype, device="cpu")
    return blank.set_(storage, like.storage_offset(), like.shape, like.stride())


class Recorder(TorchDispatchMode):
    """Notes the operators that one call of a torch function comes down to."""

    def __init__(self, capture: Capture):
        super().__init__()
        self.capture = capture

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, operator.overloadpacket
        with on_the_host():
            if packet in READ_BY_THE_HOST and index_of(args[0]) is not None:
                raise self.capture.invalidated(f"{packet} makes the host wait during a capture")
            if packet is aten.copy_ and index_of(args[1]) is None:
                raise self.capture.invalidated("a copy from the host during a capture")
            if packet in ALLOCATIONS:
                return self.capture.lend(poison(operator(*args, **kwargs)))
            if torch.Tag.inplace_view in operator.tags:
                return operator(*args, **kwargs)
            parameters = operator._schema.arguments
            given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
            writes = [each for each in parameters if each.alias_info and each.alias_info.is_write]
            written = tensors_in([given.get(each.name) for each in writes])
            return self.capture.record(packet.__name__, operator, args, kwargs, written)


class LaunchCounter(TorchDispatchMode):
    """Counts those operators of one call that write or compute something."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with on_the_host():
            result, packet = operator(*args, **kwargs or {}), operator.overloadpacket
            given = {id(storage_of(each)) for each in tensors_in((args, kwargs))}
            is_new = any(id(storage_of(each)) not in given for each in tensors_in(result))
            writes = operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags
            if (writes or is_new) and packet not in ALLOCATIONS:
                machine().count_launch(packet.__name__)
            return result


def launch(name: str, index: int, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a function as one kernel: a graph notes it whole, and its temporaries take no memory."""
    with on_the_host():
        if capture := machine().queue(index).capture:
            written = [each for each in tensors_in((args, kwargs)) if index_of(each) is not None]
            return capture.record(name, function, args, kwargs, written)
        machine().count_launch(name, KERNELS_OF.get(name, 1))
        result = function(*args, **kwargs)
        for tensor in tensors_in(result):
            place(tensor, machine().memories[index])
        return result


class CUDAGraph:
    """`launches` lists what a replay runs, each with the Python calls that led to it."""

    def __init__(self) -> None:
        self.capture: Capture | None = None
        self.is_ready = False

    @property
    def launches(self) -> list[Launch]:
        return self.capture.launches if self.capture else []

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        queue = streams.current_stream().queue
        if queue.handle == 0:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self.capture is not None or queue.capture is not None:
            raise RuntimeError("CUDA error: this graph or stream already has a capture")
        self.handle = pool or graph_pool_handle()
        fresh = Pool(machine().memories[queue.index])
        shared = machine().pools.setdefault((queue.index, self.handle), fresh)
        self.capture = queue.capture = Capture(queue, shared, capture_error_mode)
        machine().open_captures.append(self.capture)
        machine().unended_captures.add(queue.index)

    def capture_end(self) -> None:
        if self.capture is None or streams.current_stream().queue is not self.capture.queues[0]:
            raise RuntimeError("Capture must end on the same stream it began on.")
        with on_the_host():
            self.capture.end()
        machine().unended_captures.discard(self.capture.pool.index)
        self.destroyed_before = self.capture.queues[0].destroyed_graphs
        self.is_ready = True
        machine().captures += 1

    def replay(self) -> None:
        if self.capture is None or not self.is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if self.capture.queues[0].destroyed_graphs != self.destroyed_before:
            raise AssertionError(
                "another graph that was captured on this one's stream has been destroyed, which "
                "frees the cuBLAS workspace that they share (pytorch#193402)"
            )
        if other := machine().queue(self.capture.pool.index).capture:
            raise other.invalidated("a graph was replayed on a capturing stream")
        if self.capture.pool.index in machine().unended_captures:  # as torch 2.4 does
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        held = {address: storage() for address, storage in self.capture.borrowed.items()}
        if any(each is None or each.data_ptr() != address for address, each in held.items()):
            raise AssertionError("a graph was replayed after a tensor that it uses was freed")
        machine().replays += 1
        with on_the_host(), torch.inference_mode():
            for each in self.launches:
                each.run()

    def pool(self) -> Any:
        return self.handle

    def reset(self) -> None:
        if self.capture is not None and self.is_ready:
            self.capture.queues[0].destroyed_graphs += 1
        self.capture, self.is_ready = None, False

    __del__ = reset


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(machine().serial_numbers)


@contextlib.contextmanager
def graph(
    cuda_graph: CUDAGraph,
    pool: Any = None,
    stream: streams.Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    streams.synchronize()  # as torch's does
    with streams.stream_guard(stream or streams.Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
