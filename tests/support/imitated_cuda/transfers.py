"""Copies between the host and a device. A non-blocking one is unfinished until it is waited for."""

from typing import Any

import torch
from torch import Tensor

from imitated_cuda.machine import machine
from imitated_cuda.memory import index_of, is_pinned, on_the_host, pin, place, poison


def moved(tensor: Tensor, index: int | None, non_blocking: bool, **conversion: Any) -> Tensor:
    """A copy of the tensor on another device, or on the host if `index` is None."""
    result = tensor.to(**conversion, copy=True)
    if index is not None:
        place(result, machine().memories[index])
    elif non_blocking:
        pin(result)
    copied(result, tensor, non_blocking)
    return result


def copied(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    """Account for a copy between two places, which has just been made."""
    leaves, reaches = index_of(source), index_of(target)
    index = reaches if leaves is None else leaves
    assert index is not None
    queue = machine().queue(index)
    if queue.capture is not None:
        raise queue.capture.invalidated("a copy to or from another device during a capture")
    machine().count_launch("a transfer")
    if leaves is not None and reaches is not None:
        return
    if not non_blocking or (reaches is None and not is_pinned(target)):
        machine().wait_for_stream("a blocking copy", queue)
    elif reaches is None:
        _download(target, index)
    elif is_pinned(source):
        _upload(source, index)


def _download(target: Tensor, index: int) -> None:
    values = target.detach().clone()
    poison(target)

    def finish() -> None:
        with on_the_host(), torch.inference_mode():
            target.data.copy_(values)

    machine().start_transfer(index, finish)


def _upload(source: Tensor, index: int) -> None:
    sent = _bytes(source).clone()

    def finish() -> None:
        with on_the_host():
            if not torch.equal(_bytes(source), sent):
                raise AssertionError("pinned memory was changed before its upload was waited for")

    machine().start_transfer(index, finish)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
