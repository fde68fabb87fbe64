"""What a search remembers from one step to the next.

Only the small tensors of `Beam` move when hypotheses are reordered or sentences leave. Everything
else is indexed by a sentence's slot or by a cache slot, and stays where it is.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fairseq_plugin.kernels import PAGES_AHEAD, BeamState
from fairseq_plugin.search.capacity import Admission, Capacity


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
            next_pages=zeros(*sentences, PAGES_AHEAD),
            tokens=zeros(*rows),
            scores=zeros(*rows, dtype=torch.float32).fill_(-torch.inf),
            parents=zeros(*rows),
            cache_slots=zeros(*rows),
            indirection=zeros(*rows, capacity.positions),
        )

    def start(self, admission: Admission, places: np.ndarray, cache_slots: np.ndarray) -> None:
        """Begin the requests at these places, each with one empty hypothesis."""
        scores = np.full(cache_slots.shape, -np.inf, dtype=np.float32)
        scores[:, 0] = 0
        for field in (self.steps, self.done, self.parents):
            admission.put(field, 0, places)
        admission.put(self.tokens, [each.start_token for each in admission.requests], places)
        admission.put(self.scores, scores, places)
        admission.put(self.cache_slots, cache_slots, places)
        admission.put(self.indirection, cache_slots[:, 0], places)

    def clear(self) -> None:
        """Leave these sentences done and on page 0, where later steps do no harm."""
        for field in (self.steps, self.cache_slots, self.indirection):
            field.zero_()
        self.done.fill_(True)
        self.scores.fill_(-torch.inf)

    def select(self, sentences: slice) -> "Beam":
        return Beam(*(field[sentences] for field in self))

    def first_row(self) -> "Beam":
        first = Beam(*(field if field.dim() == 1 else field[:, :1] for field in self))
        return first._replace(next_pages=self.next_pages)

    def after(self, token: int) -> Tensor:
        """Return, as `[B, K]`, whether each hypothesis has just chosen the token."""
        return (self.tokens == token) & (self.steps > 0).unsqueeze(1)


class Inherited:
    """A part's own state for each hypothesis, which the next step reads through the parents."""

    def __init__(self, capacity: Capacity, width: int, dtype: torch.dtype):
        shape = (capacity.slots, capacity.beam_size, width)
        self.table = torch.zeros(shape, dtype=dtype, device=capacity.device)

    def start(self, admission: Admission, states: ArrayLike) -> None:
        """Give every hypothesis its request's first state, from `[N, width]` or `[width]`."""
        shape = (len(admission.slots), *self.table.shape[1:])
        admission.put(self.table, np.broadcast_to(np.expand_dims(states, -2), shape).copy())

    def of(self, beam: Beam, parents: Tensor) -> Tensor:
        """Return the `[B, N, width]` states of `[B, N]` rows of the beam that last stored."""
        rows = parents.add(beam.slots.unsqueeze(1), alpha=self.table.size(1)).flatten()
        return self.table.flatten(0, 1).index_select(0, rows).view(*parents.shape, -1)

    def store(self, beam: Beam, state: Tensor) -> None:
        self.table[:, : state.size(1)].index_copy_(0, beam.slots, state)
