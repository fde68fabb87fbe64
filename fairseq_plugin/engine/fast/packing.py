"""Sequences that lie end to end with no padding, and attention between them."""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.lazy import lazy


class Packing:
    """Says where each of B sequences lies in `[N, ...]` rows. It never waits for a GPU."""

    def __init__(self, lengths: np.ndarray, device: torch.device):
        self.lengths = lengths
        self.device = device
        self.width = int(lengths.max())
        self.is_real = np.arange(self.width) < lengths[:, None]  # [B, width]
        self.is_ragged = not self.is_real.all()

    @lazy
    def offsets(self) -> Tensor:
        """The `[B + 1]` rows at which the sequences start and end."""
        return upload(np.concatenate([[0], self.lengths.cumsum()]), self.device)

    @lazy
    def positions(self) -> Tensor:
        """Each row's position in its sequence."""
        return upload(self.is_real.nonzero()[1], self.device)

    @lazy
    def visible(self) -> Tensor | None:
        """The `[B, 1, 1, width]` mask that hides padded keys, if there are any."""
        return upload(self.is_real[:, None, None], self.device) if self.is_ragged else None

    @lazy
    def _places(self) -> Tensor:
        return upload(np.flatnonzero(self.is_real), self.device)

    def pad(self, rows: Tensor) -> Tensor:
        """Turn `[N, D]` into `[B, width, D]`, with zeros after each sequence."""
        if self.is_ragged:
            rows = rows.new_zeros(self.is_real.size, rows.size(1)).index_copy_(
                0, self._places, rows
            )
        return rows.unflatten(0, self.is_real.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        """Turn `[B, width, ...]` into `[N, D]`."""
        rows = padded.reshape(self.is_real.size, -1)
        return rows.index_select(0, self._places) if self.is_ragged else rows

    def by_head(self, rows: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
        """Split `[N, parts * D]` into that many tensors of `[B, heads, width, D / heads]`."""
        return self.pad(rows).unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False
    ) -> Tensor:
        """Return the `[N, D]` result for this packing's queries. Only attention sees padding."""
        return self.unpad(in_pytorch.attention(query, key, value, mask, causal).transpose(1, 2))
