"""The record of every step, from which hypotheses are read at the end."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.state import Batch, Beam, Candidates, Capacity


class Path(NamedTuple):
    tokens: np.ndarray  # [T], the last one included
    token_scores: np.ndarray  # [T]
    attention: np.ndarray | None  # [S, T]


class Trellis:
    def __init__(self, capacity: Capacity):
        self.cells_per_position = capacity.cells_per_position
        self.tokens = torch.zeros(capacity.cells, dtype=torch.long, device=capacity.device)
        self.parent_cells = torch.zeros_like(self.tokens)
        self.scores = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.attention: Tensor | None = None  # [cells, S] paid while choosing the next token
        self.source_width = 0

    def load(self, batch: Batch) -> None:
        self.tokens[: self.cells_per_position] = batch.start_token
        self.source_width = batch.source_width

    def history(self, beam: Beam, positions: int) -> Tensor:
        """`[B, K, positions]` tokens, from the start token on; arbitrary past a sentence's step."""
        return self.tokens.take(beam.lineage[:, :, :positions])

    def extend(self, beam: Beam, survivors: Candidates) -> Tensor:
        """Write the survivors after the beam's position, and return their `[B, K]` cells."""
        cells = beam.cells + self.cells_per_position
        flat = cells.view(-1)
        self.tokens.index_copy_(0, flat, survivors.tokens.view(-1))
        self.parent_cells.index_copy_(0, flat, beam.cells.gather(1, survivors.parents).view(-1))
        self.scores.index_copy_(0, flat, survivors.scores.view(-1))
        return cells

    def record_attention(self, beam: Beam, attention: Tensor) -> None:
        # Only a step can tell how wide a generic decoder's attention is. The width holds for a
        # batch, and for a graph's whole life, so this never allocates during a capture.
        if self.attention is None or self.attention.size(1) != attention.size(2):
            self.attention = attention.new_empty(len(self.tokens), attention.size(2))
        self.attention.index_copy_(0, beam.cells.reshape(-1), attention.flatten(0, 1))

    def trace(self, last_cells: np.ndarray, token: int, totals: np.ndarray) -> list[Path]:
        """The N paths that go through `last_cells` and then end in `token`, scoring `totals`."""
        lengths = last_cells // self.cells_per_position + 1
        longest = int(lengths.max(initial=1))
        tokens, parent_cells, scores = (
            table[: longest * self.cells_per_position].cpu().numpy()
            for table in (self.tokens, self.parent_cells, self.scores)
        )
        # [N, T], backwards from each path's end
        cells = np.empty((len(last_cells), longest), dtype=np.int64)
        cells[:, 0] = last_cells
        for back in range(1, longest):
            cells[:, back] = parent_cells[cells[:, back - 1]]
        path_tokens = np.column_stack([np.full_like(last_cells, token), tokens[cells]])
        sums = np.column_stack([totals, scores[cells]])
        token_scores = sums[:, :-1] - sums[:, 1:]
        attention = None
        if self.attention is not None:
            # A graph records its whole capacity, which is wider than the batch.
            table = self.attention[:, : self.source_width or None]
            attention = table[torch.from_numpy(cells)].cpu().numpy()
        return [
            Path(
                path_tokens[index, last::-1],
                token_scores[index, last::-1],
                None if attention is None else attention[index, last::-1].T.copy(),
            )
            for index, last in enumerate(lengths - 1)
        ]
