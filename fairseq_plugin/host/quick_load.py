"""Loads a model with no random weights drawn first, and no second copy of the real ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

RANDOM_FILLS = {
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.kaiming_uniform_,
}


class QuickLoad(TorchFunctionMode):
    """A parameter skips its random fill, and then takes over the checkpoint's own tensor.

    fairseq's strict loading makes sure that the checkpoint has one for it.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if isinstance(target, nn.Parameter):
            if function in RANDOM_FILLS:
                return target
            if function is Tensor.copy_ and _can_take(target, args[1]):
                target.data = args[1]
                return target
        return function(*args, **kwargs)


def _can_take(parameter: Tensor, value: Any) -> bool:
    def kind(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    return type(value) is torch.Tensor and kind(value) == kind(parameter)
