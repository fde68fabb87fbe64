"""A matrix product whose weights are laid out once for the backend that will read them."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.kernels import (
    Activation,
    SplitWeight,
    for_device,
    native,
    on_device,
    tensor_cores,
)

# "best" is exact. "int16" rounds about as fp16 does, and is "best" where there is no such kernel.
Backend = Literal["best", "int16", "int8", "portable"]
ROUNDING_BACKENDS = ("int16", "int8")


class Linear:
    """A linear layer with its activation. It keeps `weight` and `bias` unless it `is_packed`.

    A bias that is longer than the weight adds outputs whose weights are zero.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
        backend: Backend = "best",
    ):
        self.native: native.Matrix | None = None
        self.split: SplitWeight | None = None
        is_tuned = backend != "portable" and weight.is_cpu and weight.dtype == torch.float32
        if backend == "int8":
            _check_int8(is_tuned)
        self.activation = activation  # what is left to apply after the product
        self.is_packed = is_tuned and native.is_available()
        if self.is_packed:
            fused = activation if activation in native.ACTIVATIONS else None
            precision = backend if backend in ROUNDING_BACKENDS else "fp32"
            self.native = native.Matrix(weight, bias, fused, precision)
            self.activation = None if fused else activation
        else:
            is_tuned = backend != "portable" and weight.is_cuda
            if (
                is_tuned
                and weight.dtype == torch.float32
                and tensor_cores.are_better(weight.device)
            ):
                self.split, self.is_packed = tensor_cores.split(weight.detach(), bias), True
            else:
                if bias is not None and len(bias) > len(weight):
                    weight = functional.pad(weight, (0, 0, 0, len(bias) - len(weight)))
                self.weight, self.bias = weight, bias
                # cuBLAS can apply a ReLU as it writes. Its GELU is only an approximation.
                self.fuses_relu = is_tuned and activation is functional.relu

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """Map `[rows, in]` to `[rows, out]`, in the memory of `out` if the backend can use it."""
        if self.native is not None:
            outputs = self.native(inputs, out)
        elif self.split is not None:
            kernels = for_device(inputs.device, torch.float32)
            with on_device(inputs.device):
                return kernels.split_linear(inputs, self.split, self.activation, out)
        elif self.fuses_relu and self.bias is not None:
            return torch._addmm_activation(self.bias, inputs, self.weight.T)
        elif out is not None and self.bias is not None:
            outputs = torch.addmm(self.bias, inputs, self.weight.T, out=out)
        else:
            outputs = functional.linear(inputs, self.weight, self.bias)
        return outputs if self.activation is None else self.activation(outputs)


def _check_int8(is_tuned: bool) -> None:
    if not is_tuned:
        raise UsageError("--quantize int8 is for models in fp32 on a CPU: add --cpu")
    if not native.is_available():
        raise UsageError(
            "--quantize int8 needs the native CPU kernels: Linux, a processor with AVX2, "
            "and a C++ compiler when fairseq-plugin is installed"
        )
