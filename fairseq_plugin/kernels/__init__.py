"""The step's operations, in PyTorch, in Triton and in C++, behind one signature."""

import functools
import logging
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# Logits come in whole blocks, filled up with -inf, so that top-k can look at block maxima first.
BLOCK = 128


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class Kernels(Protocol):
    def plan_attention(
        self, cells: Tensor, lengths: Tensor, heads: int, memory: Tensor, bias: Tensor | None = None
    ) -> Any:
        """Prepare, once for all layers, which rows of a memory each hypothesis attends to.

        Hypothesis (b, k) sees the rows `cells[b, k, :lengths[b]]`. The later entries must be
        valid row numbers too. `memory` stands for any tensor of its shape and type. A
        `[distances, heads]` bias in fp32 is added to a score by its distance from the last row.
        """

    def attend(self, queries: Tensor, memory: Tensor, plan: Any) -> Tensor:
        """Attention of `[B * K, D]` queries over a `[rows, 2 * D]` memory of keys, then values."""

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The sum of two `[rows, D]` tensors, which may overwrite `update`, and its layer norm."""

    def normalise(self, logits: Tensor) -> Tensor:
        """What to subtract from each row of `[rows, V]` logits to get log-probabilities, in fp32.

        It may shift the logits in place. It is NaN for a row with a NaN or an overflow.
        """

    def top_k(
        self, logits: Tensor, offsets: Tensor, count: int, bounds: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The best `[B, count]` sums of a `[B, K, V]` logit and its row's offset, best first.

        With them come their entries in the flattened `[K, V]`. NaN counts as -inf. `bounds` are
        those of `Scores`, and may save reading most blocks.
        """


@functools.cache
def for_device(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Triton's where they agree with PyTorch's, the native ones where they load, or PyTorch's."""
    from fairseq_plugin.kernels import in_native, in_pytorch, native

    if device.type == "cpu" and native.is_available():
        return in_native
    triton = _tried_triton(device, dtype) if device.type == "cuda" else None
    return triton or in_pytorch


def _tried_triton(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    try:
        from fairseq_plugin.kernels import in_pytorch, in_triton

        found, expected = (_trial(each, device, dtype) for each in (in_triton, in_pytorch))
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02)
    # Triton may be absent, lack a C compiler, or reject the card or the precision.
    except Exception as error:
        logger.warning("decoding without Triton kernels or CUDA graphs: %r", error)
        return None
    return in_triton


def _trial(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Each operation once, on small inputs."""
    memory = torch.arange(80 * 128, device=device).sin().view(80, 128).to(dtype)
    cells = torch.arange(80, device=device).view(1, 2, 40)
    plan = kernels.plan_attention(cells, torch.tensor([37], device=device), 2, memory)
    queries, residual = (half.contiguous() for half in memory[:2].chunk(2, 1))
    mixed = kernels.attend(queries, memory, plan)
    normed = kernels.add_norm(queries, residual, Norm(residual[0], residual[1], 1e-5))
    logits = memory[:2].clone()
    normaliser = kernels.normalise(logits)
    return [mixed, *normed, logits - normaliser.unsqueeze(1)]
