"""What a search remembers.

A cell is one hypothesis at one position, numbered `(position * slots + slot) * K + row`. The
trellis and the scorers' caches are all indexed by cell and written once, so reordering a beam or
dropping a sentence moves only the small tensors of `Beam`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.phrase_index import PhraseIndex

# Beyond the limit: the start token, the token after the last step, and a position that
# finished sentences scribble on while a graph replays for the others.
SPARE_POSITIONS = 3


Phrase = tuple[int, ...]


@dataclass(frozen=True)
class Goal:
    """What is asked of one sentence."""

    limit: int  # the last step, and so the most tokens before EOS
    prefix: Phrase = ()  # tokens to force; pad leaves its step free
    required: Sequence[Phrase] = ()
    exempt: Sequence[int] = ()  # the numbers of phrases in the avoid list that it may use
    shortlist: np.ndarray | None = None  # the tokens that it may use
    expected_length: float = 0  # for the brevity penalty
    seed: int = 0


@dataclass(frozen=True)
class Batch:
    encodings: Sequence[Any]  # each model's encoder output, which only its scorer reads
    source_width: int  # S of the encodings that scorers keep in buffers
    goals: Sequence[Goal]
    start_token: int
    avoided: PhraseIndex | None = None  # a list for each sentence
    left_padding: Sequence[int] = ()  # of each source in the encodings
    first: int = 0  # where these sentences start in the encodings, and among the lists

    def __len__(self) -> int:
        return len(self.goals)

    @property
    def limits(self) -> list[int]:
        return [goal.limit for goal in self.goals]

    def shortlisted(self) -> np.ndarray:
        """The tokens that any of the sentences may use."""
        lists = [goal.shortlist for goal in self.goals if goal.shortlist is not None]
        return np.unique(np.concatenate(lists)) if lists else np.empty(0, dtype=np.int64)

    def parts(self, size: int) -> Iterator["Batch"]:
        for first in range(0, len(self), size):
            yield replace(self, goals=self.goals[first : first + size], first=first)


@dataclass(frozen=True)
class Capacity:
    """The sizes that a search's buffers are allocated for."""

    slots: int
    beam_size: int
    positions: int
    source_width: int
    prefix_width: int
    device: torch.device
    required_width: int = 0  # a sentence's required tokens
    shortlist_width: int = 0  # all the sentences' tokens
    # The sentences' own avoided phrases: see PhraseIndex.
    avoided_entries: int = 0
    avoided_words: int = 0
    avoided_bans: int = 0

    @property
    def cells_per_position(self) -> int:
        return self.slots * self.beam_size

    @property
    def cells(self) -> int:
        return self.positions * self.cells_per_position

    def joined(self, other: "Capacity") -> "Capacity":
        """The least that holds whatever either does."""
        sizes = vars(self).keys() - {"device"}
        larger: Any = {size: max(getattr(self, size), getattr(other, size)) for size in sizes}
        return replace(self, **larger)


class Window(NamedTuple):
    """What the host knows of a step: exact when it runs eagerly, the capacity in a graph."""

    first_step: int
    last_step: int
    source_width: int


class Candidates(NamedTuple):
    scores: Tensor  # [B, N] summed log-probabilities, in order of preference; -inf for none
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N] rows of the beam

    def chosen(self, places: Tensor) -> "Candidates":
        return Candidates(*(field.gather(1, places) for field in self))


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

    def after(self, token: int) -> Tensor:
        """`[B, K]`: whether a hypothesis has just chosen the token, and not started from it."""
        return (self.tokens == token) & (self.steps > 0).unsqueeze(1)

    def advance(
        self, survivors: Candidates, done: Tensor, next_cells: Tensor, window: Window
    ) -> None:
        """Become the K survivors, or none of them where a sentence is now done."""
        past = self.lineage[:, :, : window.last_step + 1]
        past.copy_(past.gather(1, survivors.parents.unsqueeze(2).expand_as(past)))
        next_position = (self.steps + 1).view(-1, 1, 1).expand(*next_cells.shape, 1)
        self.lineage.scatter_(2, next_position, next_cells.unsqueeze(2))
        torch.where(self.done.unsqueeze(1), self.cells, next_cells, out=self.cells)
        self.steps.add_(~self.done)
        self.tokens.copy_(survivors.tokens)
        self.scores.copy_(survivors.scores).masked_fill_(done.unsqueeze(1), -torch.inf)
        self.parents.copy_(survivors.parents)
        self.done.logical_or_(done)


class Inherited:
    """A part's own state of each hypothesis, which the next step reads through the parents."""

    def __init__(self, capacity: Capacity, width: int, dtype: torch.dtype):
        shape = (capacity.slots, capacity.beam_size, width)
        self.table = torch.zeros(shape, dtype=dtype, device=capacity.device)

    def of(self, beam: Beam, parents: Tensor) -> Tensor:
        """`[B, N, width]` for `[B, N]` rows of the beam that last stored."""
        rows = parents.add(beam.slots.unsqueeze(1), alpha=self.table.size(1)).flatten()
        return self.table.flatten(0, 1).index_select(0, rows).view(*parents.shape, -1)

    def store(self, beam: Beam, state: Tensor) -> None:
        self.table[:, : state.size(1)].index_copy_(0, beam.slots, state)


def fill(buffer: Tensor, values: Sequence[Any]) -> None:
    """Copy in a value for each of the first slots."""
    buffer[: len(values)] = torch.tensor(values, dtype=buffer.dtype)
