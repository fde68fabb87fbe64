"""Copies between the host and a device that do not make the host wait for a GPU."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return the values as a tensor on the device. On a CPU it may share an array's memory."""
    host = torch.from_numpy(np.asarray(values))
    host = host if dtype is None else host.to(dtype)
    if device.type == "cuda":  # a copy from ordinary memory would wait for all the queued work
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


class Download:
    """Tensors on their way to the host. On a CPU nothing is copied, so they must not change."""

    def __init__(
        self, tensors: Sequence[Tensor], unpack: Callable[..., list[np.ndarray]] | None = None
    ):
        self._unpack = unpack
        on_gpu = tensors[0].is_cuda
        self._copies = [each.to("cpu", non_blocking=on_gpu) for each in tensors]
        self._event = torch.cuda.current_stream().record_event() if on_gpu else None

    def has_arrived(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> list[np.ndarray]:
        if self._event is not None:
            self._event.synchronize()
        arrays = [each.numpy() for each in self._copies]
        return self._unpack(*arrays) if self._unpack else arrays
