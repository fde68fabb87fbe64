"""Loads a model with no random weights drawn first, and no second copy of the real ones."""

import contextlib
import gc
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fairseq.models import MODEL_REGISTRY
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fairseq_plugin.heap import trim_heap

RANDOM_FILLS = (
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
)


@contextlib.contextmanager
def quick_load(wanted: bool) -> Iterator[None]:
    """Skip random initialisation. This suits only strict loading, which sets every parameter."""
    # Someone else's model might keep a view of a parameter's first memory.
    own = ("fairseq.", "fairseq_plugin.")
    is_safe = all(model.__module__.startswith(own) for model in MODEL_REGISTRY.values())
    mode = _QuickLoad()
    with mode if wanted and is_safe else contextlib.nullcontext():
        yield
    mode.unfilled.clear()
    gc.collect()  # fairseq leaves the whole checkpoint in a reference cycle
    for parameter, dtype in mode.taken.items():  # one by one, as each frees its narrower original
        if parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
            if parameter.dim() > 1:
                trim_heap()


class _QuickLoad(TorchFunctionMode):
    """A parameter's own pages are never touched: it takes over the checkpoint's tensor."""

    def __init__(self) -> None:
        self.unfilled: dict[int, Tensor] = {}  # held, so that nothing else gets their addresses
        self.taken: dict[Tensor, torch.dtype] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if function in RANDOM_FILLS:
            if isinstance(first, nn.Parameter):
                self.unfilled[first.data_ptr()] = first.data
            if first.data_ptr() in self.unfilled:  # BART fills each one again, through `.data`
                return first
        elif function is Tensor.copy_ and isinstance(first, nn.Parameter):
            if type(args[1]) is Tensor and _layout(args[1]) == _layout(first):
                self.taken.setdefault(first, first.dtype)
                first.data = args[1]
                return first
        elif function is torch.zeros and not kwargs and (empty := torch.empty(*args)).dim() == 2:
            # An encoder layer has a spare copy of each matrix. Untouched pages take no memory.
            pages = mmap.mmap(-1, empty.nbytes or empty.itemsize, access=mmap.ACCESS_COPY)
            return torch.frombuffer(pages, dtype=empty.dtype)[: empty.numel()].view_as(empty)
        return function(*args, **kwargs)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.is_floating_point(), tensor.device
