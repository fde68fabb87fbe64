"""Where a tensor lies, and how much of a device's memory is taken.

A device tensor is a CPU tensor whose storage carries a `Block`, so its views lie where it does.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

GRAIN = 512  # torch's allocator rounds every size up to this


class Memory:
    """One device's memory, in bytes. Set `limit` to make it run out."""

    def __init__(self, index: int, limit: int):
        self.index = index
        self.limit = limit
        self.live = self.peak = 0

    def take(self, size: int) -> None:
        if size and self.live + size > self.limit:
            raise torch.cuda.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes on the imitated GPU "
                f"{self.index}, where {self.live} of {self.limit} are in use."
            )
        self.live += size
        self.peak = max(self.peak, self.live)

    def give_back(self, size: int) -> None:
        self.live -= size

    def reset_peak(self) -> None:
        self.peak = self.live


class Pool:
    """The private memory of some graphs. It keeps the most that they ever held at once."""

    def __init__(self, memory: Memory):
        self.memory = memory
        self.index = memory.index
        self.live = self.reserved = 0

    def take(self, size: int) -> None:
        growth = max(0, self.live + size - self.reserved)
        self.memory.take(growth)
        self.reserved += growth
        self.live += size

    def give_back(self, size: int) -> None:
        self.live -= size

    def __del__(self) -> None:
        self.memory.give_back(self.reserved)


class Block:
    """An allocation, which lasts as long as the storage that carries it."""

    size = 0

    def __init__(self, source: Memory | Pool, size: int):
        self.source = source
        rounded = -(-size // GRAIN) * GRAIN
        source.take(rounded)
        self.size = rounded

    def __del__(self) -> None:
        self.source.give_back(self.size)


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def index_of(tensor: Tensor) -> int | None:
    """The number of the device that holds the tensor, or None on the host."""
    block = getattr(storage_of(tensor), "block", None)
    return None if block is None else block.source.index


def place(tensor: Tensor, source: Memory | Pool) -> Tensor:
    storage = storage_of(tensor)
    if storage is not None and not hasattr(storage, "block"):
        storage.block = Block(source, storage.nbytes())
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(storage_of(tensor), "pinned")


def pin(tensor: Tensor) -> Tensor:
    storage_of(tensor).pinned = True
    return tensor


def poison(tensor: Tensor) -> Tensor:
    """Fill it with what no right answer can come from: NaN, or an index far out of range."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.data.fill_(torch.nan)
    else:
        tensor.data.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)
    return tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    holders = (each for each in value if isinstance(each, Tensor | list | tuple | dict))
    return [tensor for each in holders for tensor in tensors_in(each)]


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """Suspend this thread's torch modes, so that every tensor is seen as the CPU tensor it is."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
