"""What a search remembers from one step to the next.

Only the small tensors of `Beam` move when hypotheses are reordered or sentences leave. Everything
else is indexed by a sentence's slot or by a cache slot, and stays where it is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_plugin.kernels import BeamState
from fairseq_plugin.search.capacity import Capacity


class Extent(NamedTuple):
    """What the host knows of a step's sentences. Parts use it only to skip work."""

    first_step: int  # the fewest tokens that any has produced
    last_step: int  # the most
    source_width: int
    steps_left: int  # the fewest until any reaches its length limit
    in_prefix: bool  # whether any may still be within its prefix

    @classmethod
    def widest(cls, capacity: Capacity) -> "Extent":
        """Assume nothing, as a graph that serves every step must."""
        return cls(0, capacity.positions - 1, capacity.source_width, 0, True)


class Beam(BeamState):
    """The live hypotheses of all the sentences, or a view of some sentences' hypotheses."""

    @classmethod
    def allocate(cls, capacity: Capacity) -> "Beam":
        """Allocate a beam in which every sentence is done, and on page 0."""
        sentences, rows = (capacity.slots,), (capacity.slots, capacity.beam_size)

        def zeros(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=capacity.device)

        return cls(
            slots=torch.arange(capacity.slots, device=capacity.device),
            steps=zeros(*sentences),
            done=zeros(*sentences, dtype=torch.bool).fill_(True),
            next_pages=zeros(*sentences),
            tokens=zeros(*rows),
            scores=zeros(*rows, dtype=torch.float32).fill_(-torch.inf),
            parents=zeros(*rows),
            cache_slots=zeros(*rows),
            indirection=zeros(*rows, capacity.positions),
        )

    def start(self, start_tokens: Tensor, pages: Tensor) -> None:
        """Begin each of these sentences with one empty hypothesis."""
        size = self.tokens.size(1)
        rows = torch.arange(size, device=pages.device)
        self.steps.zero_()
        self.done.zero_()
        self.tokens.copy_(start_tokens.unsqueeze(1))
        self.scores.fill_(-torch.inf)[:, 0].zero_()
        self.parents.zero_()
        torch.add(rows, pages.unsqueeze(1), alpha=size, out=self.cache_slots)
        self.indirection.copy_(self.cache_slots[:, :1, None])

    def clear(self) -> None:
        """Leave these sentences done and on page 0, where later steps do no harm."""
        for field in (self.steps, self.cache_slots, self.indirection):
            field.zero_()
        self.done.fill_(True)
        self.scores.fill_(-torch.inf)

    def select(self, sentences: slice) -> "Beam":
        return Beam(*(field[sentences] for field in self))

    def permute(self, order: Tensor) -> None:
        """Move the sentences among their places, so that place i gets the one from `order[i]`."""
        for field in self:
            field.copy_(field.index_select(0, order))

    def first_row(self) -> "Beam":
        return Beam(*(field if field.dim() == 1 else field[:, :1] for field in self))

    def after(self, token: int) -> Tensor:
        """Return, as `[B, K]`, whether each hypothesis has just chosen the token."""
        return (self.tokens == token) & (self.steps > 0).unsqueeze(1)


class Inherited:
    """A part's own state for each hypothesis, which the next step reads through the parents."""

    def __init__(self, capacity: Capacity, width: int, dtype: torch.dtype):
        shape = (capacity.slots, capacity.beam_size, width)
        self.table = torch.zeros(shape, dtype=dtype, device=capacity.device)

    def start(self, slots: Tensor, states: Tensor) -> None:
        """Give every hypothesis of these `[N]` slots its sentence's `[N, width]` first state."""
        self.table.index_copy_(0, slots, states.unsqueeze(1).expand(-1, self.table.size(1), -1))

    def of(self, beam: Beam, parents: Tensor) -> Tensor:
        """Return the `[B, N, width]` states of `[B, N]` rows of the beam that last stored."""
        rows = parents.add(beam.slots.unsqueeze(1), alpha=self.table.size(1)).flatten()
        return self.table.flatten(0, 1).index_select(0, rows).view(*parents.shape, -1)

    def store(self, beam: Beam, state: Tensor) -> None:
        self.table[:, : state.size(1)].index_copy_(0, beam.slots, state)
