"""Gives the large matrix products in a model's own `forward` to our CPU kernels.

For the length of a step, each large matrix is replaced by an alias of a tensor subclass. torch
hands that class every operation on the matrix, and no other, so the model's code runs unchanged.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from fairseq.modules import LinearizedConvolution
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from fairseq_plugin.kernels import native

# Below this many weights, the detour through Python costs more than a faster product saves.
SMALLEST_PACKED = 2**14


class _Packed(NamedTuple):
    product: native.Matrix
    digest: Tensor


# By parameter. A product is kept between calls, and made again if its weights have changed.
_kept = WeakIdKeyDictionary()


def packed(weight: Tensor, bias: Tensor | None, parameter: Tensor | None = None) -> native.Matrix:
    """Return the product with a parameter, or with a weight that is made from one."""
    key, weight = weight if parameter is None else parameter, weight.detach()
    # Optimisers write through `.data`, which only the values themselves reveal.
    digest = weight @ torch.arange(weight.size(1)).cos()
    digest = digest if bias is None else torch.cat([digest, bias.detach()])
    kept = _kept.get(key)
    if (
        kept is None
        or kept.product.inputs != weight.size(1)
        or not torch.equal(kept.digest, digest)
    ):
        kept = _kept[key] = _Packed(native.Matrix(weight, bias), digest)
    return kept.product


class PackedWeight(Tensor):
    """A matrix that `functional.linear` and `nn.LSTMCell` multiply by in its packed form."""

    parameter: Tensor
    products: dict[int, native.Matrix]  # by the identity of the bias

    @classmethod
    def of(cls, matrix: Tensor, parameter: Tensor) -> "PackedWeight":
        alias = matrix.detach().as_subclass(cls)
        alias.parameter, alias.products = parameter, {}
        return alias

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _REPLACEMENTS.get(func, func)(*args, **kwargs or {})

    def product(self, bias: Tensor | None) -> native.Matrix:
        if id(bias) not in self.products:
            self.products[id(bias)] = packed(self, bias, self.parameter)
        return self.products[id(bias)]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_constant = bias is None or isinstance(bias, nn.Parameter)
    if not (isinstance(weight, PackedWeight) and is_constant and input.numel()):
        return functional.linear(input, weight, bias)
    outputs = weight.product(bias)(input.reshape(-1, input.size(-1)))
    return outputs.view(*input.shape[:-1], -1)


def _lstm_cell(
    inputs: Tensor,
    state: tuple[Tensor, Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    hidden, cell = state
    gates = _linear(inputs, input_weight, input_bias)
    gates += _linear(hidden, hidden_weight, hidden_bias)
    input_gate, forget_gate, update, output_gate = gates.chunk(4, 1)
    cell = (forget_gate.sigmoid() * cell).addcmul_(input_gate.sigmoid(), update.tanh())
    return output_gate.sigmoid().mul_(cell.tanh()), cell


_REPLACEMENTS: dict[Any, Any] = {functional.linear: _linear, torch.lstm_cell: _lstm_cell}


class Swap(NamedTuple):
    """An entry of a module's attributes or parameters, and the value that a step gives it."""

    table: dict[str, Any]
    name: str
    value: Any


# By their identity, the lists that undo the swaps of the steps that are being taken.
_undoings: dict[int, list[Swap]] = {}


@contextlib.contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    """Change a model for the length of a step. The caller must hold the model's lock."""
    undoing = [Swap(table, name, table[name]) for table, name, _ in swaps]
    try:
        _undoings[id(undoing)] = undoing
        _assign(swaps)
        yield
    finally:
        _assign(undoing)
        _undoings.pop(id(undoing), None)


def _assign(swaps: Sequence[Swap]) -> None:
    for table, name, value in swaps:
        table[name] = value


def _undo_in_child() -> None:
    """A forked child lacks the threads that would have ended their steps."""
    while _undoings:
        _assign(_undoings.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_undo_in_child)


def packed_weights(decoder: nn.Module) -> Iterator[Swap]:
    """Yield the replacements for a decoder's large matrices."""
    module: Any
    for module in decoder.modules():
        # An embedding with a `max_norm` edits its weights as it runs.
        if isinstance(module, torch.jit.ScriptModule) or vars(module).get("max_norm"):
            continue
        for name, parameter in module._parameters.items():
            if parameter is not None and _is_worth_packing(parameter):
                yield Swap(module._parameters, name, PackedWeight.of(parameter, parameter))
        # fairseq would transpose and copy a convolution's weights again at every step.
        if type(module) is LinearizedConvolution and "weight" in module._parameters:
            matrix = module._get_linearized_weight().detach()
            if _is_worth_packing(matrix):
                matrix = PackedWeight.of(matrix, module.weight)
            yield Swap(vars(module), "_linearized_weight", matrix)


def _is_worth_packing(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    is_large = weight.dim() == 2 and weight.numel() >= SMALLEST_PACKED
    is_cpu_fp32 = weight.is_cpu and weight.dtype == torch.float32
    is_exact = not torch.is_autocast_enabled("cpu")
    return is_plain and is_large and is_cpu_fp32 and is_exact and native.is_available()
