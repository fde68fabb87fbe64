"""What a search remembers.

A cell is one hypothesis at one position, numbered `(position * slots + slot) * K + row`. The
trellis and the scorers' caches are all indexed by cell and written once, so reordering a beam or
dropping a sentence moves only the small tensors of `Beam`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Beyond the limit: the start token, the token after the last step, and a position that
# finished sentences scribble on while a graph replays for the others.
SPARE_POSITIONS = 3


@dataclass(frozen=True)
class Batch:
    encodings: Sequence[Any]  # each model's encoder output, which only its scorer reads
    source_width: int  # S of the encodings that scorers keep in buffers
    limits: Sequence[int]  # [B] the most tokens before EOS
    start_token: int
    prefix: Tensor  # [B, P] tokens to force, or pad; P may be 0
    first: int = 0  # where these sentences start in the encodings

    def __len__(self) -> int:
        return len(self.limits)

    def parts(self, size: int) -> Iterator["Batch"]:
        for first in range(0, len(self), size):
            part = slice(first, first + size)
            yield replace(self, limits=self.limits[part], prefix=self.prefix[part], first=first)


@dataclass(frozen=True)
class Capacity:
    """The sizes that a search's buffers are allocated for."""

    slots: int
    beam_size: int
    positions: int
    source_width: int
    prefix_width: int
    device: torch.device

    @property
    def cells_per_position(self) -> int:
        return self.slots * self.beam_size

    @property
    def cells(self) -> int:
        return self.positions * self.cells_per_position

    def joined(self, other: "Capacity") -> "Capacity":
        """The least that holds whatever either does."""
        sizes = ("slots", "positions", "source_width", "prefix_width")
        larger: Any = {size: max(getattr(self, size), getattr(other, size)) for size in sizes}
        return replace(self, **larger)


class Window(NamedTuple):
    """What the host knows of a step: exact when it runs eagerly, the capacity in a graph."""

    first_step: int
    last_step: int
    source_width: int


class Candidates(NamedTuple):
    scores: Tensor  # [B, N] summed log-probabilities, best first; -inf stands for none
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N] rows of the beam


class Beam(NamedTuple):
    """The live hypotheses."""

    slots: Tensor  # [B] each sentence's place in the buffers
    steps: Tensor  # [B] tokens produced so far
    done: Tensor  # [B]
    tokens: Tensor  # [B, K] the latest
    scores: Tensor  # [B, K] summed log-probabilities; -inf for an empty row
    parents: Tensor  # [B, K] the row that each one extends
    cells: Tensor  # [B, K] of the latest token
    lineage: Tensor  # [B, K, T] the cell of each position so far

    @classmethod
    def allocate(cls, capacity: Capacity) -> "Beam":
        sentences, rows = (capacity.slots,), (capacity.slots, capacity.beam_size)
        with capacity.device:
            return cls(
                slots=torch.arange(capacity.slots),
                steps=torch.zeros(sentences, dtype=torch.long),
                done=torch.zeros(sentences, dtype=torch.bool),
                tokens=torch.zeros(rows, dtype=torch.long),
                scores=torch.zeros(rows, dtype=torch.float32),
                parents=torch.zeros(rows, dtype=torch.long),
                cells=torch.zeros(rows, dtype=torch.long),
                lineage=torch.zeros((*rows, capacity.positions), dtype=torch.long),
            )

    def load(self, batch: Batch) -> None:
        self.steps.zero_()
        torch.ge(self.slots, len(batch), out=self.done)
        self.tokens.fill_(batch.start_token)
        self.scores.fill_(-torch.inf)
        self.scores[: len(batch), 0] = 0
        self.parents.zero_()
        torch.arange(self.cells.numel(), out=self.cells.view(-1))
        self.lineage.copy_(self.cells[:, :1, None])

    def select(self, sentences: slice | Tensor) -> "Beam":
        return Beam(*(field[sentences] for field in self))

    def first_row(self) -> "Beam":
        return Beam(*(field if field.dim() == 1 else field[:, :1] for field in self))

    def advance(self, survivors: Candidates, next_cells: Tensor, window: Window) -> None:
        """Become the K survivors. A sentence is done when none of them is real."""
        past = self.lineage[:, :, : window.last_step + 1]
        past.copy_(past.gather(1, survivors.parents.unsqueeze(2).expand_as(past)))
        next_position = (self.steps + 1).view(-1, 1, 1).expand(*next_cells.shape, 1)
        self.lineage.scatter_(2, next_position, next_cells.unsqueeze(2))
        torch.where(self.done.unsqueeze(1), self.cells, next_cells, out=self.cells)
        self.steps.add_(~self.done)
        self.tokens.copy_(survivors.tokens)
        self.scores.copy_(survivors.scores)
        self.parents.copy_(survivors.parents)
        torch.isneginf(survivors.scores[:, 0], out=self.done)
