"""The record of every step, from which hypotheses are read at the end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.state import Batch, Beam, Candidates, Capacity


class Path(NamedTuple):
    tokens: np.ndarray  # [T], the last one included
    token_scores: np.ndarray  # [T]
    attention: np.ndarray | None  # [S, T]
    factors: np.ndarray | None = None  # [T - 1, F] of each token but the last


class Lattice(NamedTuple):
    """One sentence's beam at every step, after its initial row."""

    tokens: np.ndarray  # [T + 1, K]
    parents: np.ndarray  # [T + 1, K] slots of the row before
    scores: np.ndarray  # [T + 1, K]
    attention: np.ndarray | None  # [T + 1, K, S] paid while choosing the token


class Trellis:
    def __init__(self, capacity: Capacity, factor_starts: Sequence[int]):
        self.beam_size = capacity.beam_size
        self.cells_per_position = capacity.cells_per_position
        self.tokens = torch.zeros(capacity.cells, dtype=torch.long, device=capacity.device)
        self.parent_cells = torch.zeros_like(self.tokens)
        self.scores = torch.zeros_like(self.tokens, dtype=torch.float32)
        self.attention: Tensor | None = None  # [cells, S] paid while choosing the next token
        self.source_width = 0
        # [cells, F] chosen along with the next token, and so the factors of the cell's own
        self.factor_starts = self.tokens.new_tensor(factor_starts)
        self.factors = self.factor_starts.repeat(capacity.cells, 1)

    def load(self, batch: Batch) -> None:
        self.tokens[: self.cells_per_position] = batch.start_token
        self.source_width = batch.source_width

    def history(self, beam: Beam, positions: int) -> Tensor:
        """`[B, K, positions]` tokens, from the start token on; arbitrary past a sentence's step."""
        return self.tokens.take(beam.lineage[:, :, :positions])

    def input_factors(self, cells: Tensor) -> Tensor:
        """`[..., F]` fed to the decoder with these cells' tokens. They lag one position behind."""
        return self.factors[self.parent_cells[cells]]

    def record_factors(self, beam: Beam, log_probs: Sequence[Tensor]) -> None:
        best = torch.stack([each.argmax(2) for each in log_probs], 2)
        best = torch.where(beam.steps.view(-1, 1, 1) == 0, self.factor_starts, best)
        self.factors.index_copy_(0, beam.cells.reshape(-1), best.flatten(0, 1))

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

    def on_host(self, positions: int) -> list[np.ndarray]:
        """Tokens, parent cells and scores of the first positions."""
        tables = (self.tokens, self.parent_cells, self.scores)
        return [table[: positions * self.cells_per_position].cpu().numpy() for table in tables]

    def trace(self, last_cells: np.ndarray, ends: np.ndarray, totals: np.ndarray) -> list[Path]:
        """The N paths that go through `last_cells` to the tokens `ends`, scoring `totals`."""
        lengths = last_cells // self.cells_per_position + 1
        longest = int(lengths.max(initial=1))
        tokens, parent_cells, scores = self.on_host(longest)
        # [N, T], backwards from each path's end
        cells = np.empty((len(last_cells), longest), dtype=np.int64)
        cells[:, 0] = last_cells
        for back in range(1, longest):
            cells[:, back] = parent_cells[cells[:, back - 1]]
        path_tokens = np.column_stack([ends, tokens[cells]])
        sums = np.column_stack([totals, scores[cells]])
        token_scores = sums[:, :-1] - sums[:, 1:]
        attention = self._attention_at(cells)
        factors = None
        if self.factors.size(1):
            factors = self.factors[torch.from_numpy(cells)].cpu().numpy()
        return [
            Path(
                path_tokens[index, last::-1],
                token_scores[index, last::-1],
                None if attention is None else attention[index, last::-1].T.copy(),
                None if factors is None else factors[index, :last][::-1],
            )
            for index, last in enumerate(lengths - 1)
        ]

    def lattice(self, slot: int, steps: int) -> Lattice:
        positions = torch.arange(steps + 1).unsqueeze(1) * self.cells_per_position
        cells = positions + slot * self.beam_size + torch.arange(self.beam_size)
        tables = (self.tokens, self.parent_cells, self.scores)
        tokens, parent_cells, scores = (table[cells].cpu().numpy() for table in tables)
        scores[0, 1:] = -np.inf
        attention = self._attention_at(parent_cells)
        if attention is not None:
            attention[0] = attention[np.isneginf(scores)] = 0
        return Lattice(tokens, parent_cells % self.beam_size, scores, attention)

    def _attention_at(self, cells: np.ndarray) -> np.ndarray | None:
        if self.attention is None:
            return None
        # A graph records its whole capacity, which is wider than the batch.
        table = self.attention[:, : self.source_width or None]
        return table[torch.from_numpy(cells)].cpu().numpy()
