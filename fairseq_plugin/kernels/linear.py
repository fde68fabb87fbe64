"""A matrix product whose weights are laid out once for the route that will read them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]

# Below this many weights, oneDNN's cost per call eats its gain.
SMALLEST_PACKED = 2**17
# oneDNN picks a layout for a number of rows, and uses it for any other.
TYPICAL_ROWS = 160
# An activation's name in oneDNN, and its variant.
FUSED: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    functional.relu: ("relu", ""),
    functional.gelu: ("gelu", "none"),
}


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation | None = None):
        self.bias = bias
        self.activation = activation
        self.is_packed = _can_pack(weight)
        if self.is_packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
            self.fused = FUSED.get(activation, FUSED[None])
            self.activation = None if activation in FUSED else activation
        else:
            self.weight = weight

    def __call__(self, inputs: Tensor) -> Tensor:
        """`[rows, in]` to `[rows, out]`."""
        if self.is_packed:
            name, variant = self.fused
            outputs = torch.ops.mkldnn._linear_pointwise.default(
                inputs, self.weight, self.bias, name, [], variant
            )
        else:
            outputs = functional.linear(inputs, self.weight, self.bias)
        return outputs if self.activation is None else self.activation(outputs)


def _can_pack(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= SMALLEST_PACKED
        and torch.backends.mkldnn.is_available()
        # These operators are private, so a later torch may lack them.
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
