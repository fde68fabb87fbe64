"""PyTorch's operations, with the native library's passes over fp32 logits on a CPU."""

import torch
from torch import Tensor

from fairseq_plugin.kernels import in_pytorch, native

plan_attention, attend, add_norm = in_pytorch.plan_attention, in_pytorch.attend, in_pytorch.add_norm


def normalise(logits: Tensor) -> Tensor:
    if logits.dtype != torch.float32:
        return in_pytorch.normalise(logits)
    return native.normalise_and_maxima(logits)[0]


def top_k(
    logits: Tensor, offsets: Tensor, count: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if logits.dtype != torch.float32:
        return in_pytorch.top_k(logits, offsets, count)
    return native.top_k(logits, offsets, min(count, logits[0].numel()), bounds)
