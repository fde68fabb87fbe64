"""The step's operations, each in PyTorch and in Triton behind one signature."""

import functools
import logging
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class Kernels(Protocol):
    def plan_attention(self, cells: Tensor, lengths: Tensor, heads: int, memory: Tensor) -> Any:
        """Prepare, once for all layers, which rows of a memory each hypothesis attends to.

        Hypothesis (b, k) sees the rows `cells[b, k, :lengths[b]]`. The later entries must be
        valid row numbers too. `memory` stands for any tensor of its shape and type.
        """

    def attend(self, queries: Tensor, memory: Tensor, plan: Any) -> Tensor:
        """Attention of `[B * K, D]` queries over a `[rows, 2 * D]` memory of keys, then values."""

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum of two `[rows, D]` tensors, which may overwrite `update`, and its layer norm."""

    def normalise(self, logits: Tensor) -> Tensor:
        """What to subtract from each row of `[rows, V]` logits to get log-probabilities, in fp32.

        It may shift the logits in place. It is NaN for a row with a NaN or an overflow.
        """


@functools.cache
def for_device(device: torch.device) -> Kernels:
    """Triton's kernels on a GPU where they run, and otherwise PyTorch's."""
    from fairseq_plugin.kernels import in_pytorch

    if device.type == "cuda":
        try:
            from fairseq_plugin.kernels import in_triton

            in_triton.normalise(torch.zeros(1, 128, device=device))
            return in_triton
        # Triton may be absent, lack a C compiler or reject the card, each with its own error.
        except Exception as error:
            logger.warning("decoding without Triton kernels or CUDA graphs: %r", error)
    return in_pytorch
