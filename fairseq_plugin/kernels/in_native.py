"""PyTorch's operations, with the native library's passes over fp32 logits on a CPU."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates, Forced, Rows, in_pytorch, native
from fairseq_plugin.kernels.transfers import Download

attend_to_past, attend_to_source = in_pytorch.attend_to_past, in_pytorch.attend_to_source
add_norm, split_linear = in_pytorch.add_norm, in_pytorch.split_linear
mix, put_rows = in_pytorch.mix, in_pytorch.put_rows
advance_beam = in_pytorch.advance_beam
embed, apply_rules = in_pytorch.embed, in_pytorch.apply_rules
keep_first_finished = in_pytorch.keep_first_finished


def normalise(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    if logits.dtype != torch.float32:
        return in_pytorch.normalise(logits)
    return native.normalise_and_maxima(logits)


def top_k(
    logits: Tensor,
    offsets: Tensor,
    count: int,
    ceilings: Tensor | None = None,
    forced: Forced | None = None,
) -> Candidates:
    if logits.dtype != torch.float32:
        return in_pytorch.top_k(logits, offsets, count, ceilings, forced)
    count = min(count, logits.size(1) * logits.size(2))
    return in_pytorch.top_k_by(
        lambda free: native.top_k(logits, free, count, ceilings), logits, offsets, forced
    )


draw = functools.partial(in_pytorch.draw, top_k=top_k)


# NumPy moves a few rows several times as fast as torch does.
def write_rows(writes: Sequence[tuple[Rows, np.ndarray]]) -> None:
    for (table, indices), values in writes:
        spare_axes = (1,) * (table.dim() - values.ndim)
        table.numpy()[indices] = values.reshape(values.shape + spare_axes)


def swap_rows(tables: Sequence[Tensor], first: np.ndarray, second: np.ndarray) -> None:
    targets, sources = np.concatenate([first, second]), np.concatenate([second, first])
    for table in map(Tensor.numpy, tables):
        table[targets] = table[sources]


class _Arrived(Download):
    def __init__(self, arrays: list[np.ndarray]):
        self.arrays = arrays

    def has_arrived(self) -> bool:
        return True

    def wait(self) -> list[np.ndarray]:
        return self.arrays


def read_rows(reads: Sequence[Rows]) -> Download:
    return _Arrived([table.numpy().take(rows, 0) for table, rows in reads])
