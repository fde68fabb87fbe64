"""fairseq's finalizer: a sentence keeps the first K hypotheses to finish."""

import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.finalizers import Finalizer, Ranking
from fairseq_plugin.search.state import Beam


class FirstToFinish(Finalizer):
    """Keeps the first K to finish. Of the 2K candidates, only the best K may finish with EOS."""

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking, wanted: int, gives_up: bool):
        super().__init__(capacity, eos, ranking, wanted, gives_up)
        self.counts = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        # [slots, 1 + 2K] in order of finishing. Column 0 takes the writes of those that go on.
        self.places = self.counts.new_zeros(capacity.slots, 1 + 2 * self.beam_size)
        self.totals = torch.zeros_like(self.places, dtype=torch.float32)
        self.tables = [table[:, 1 : 1 + self.beam_size] for table in (self.places, self.totals)]

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        self.counts.index_fill_(0, admission.slots, 0)
        self.totals.index_fill_(0, admission.slots, -torch.inf)

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        size = self.beam_size
        is_eos = candidates.tokens == self.eos
        counts = self._finish(candidates, is_eos[:, :size], beam)
        going_on = candidates._replace(scores=candidates.scores.masked_fill(is_eos, -torch.inf))
        order = is_eos.view(torch.uint8).argsort(dim=1, stable=True)
        survivors, is_empty = self._feedable(going_on.chosen(order[:, :size]))
        done = is_empty.all(1) | (counts >= size)
        if self.gives_up:
            steps = self.places[beam.slots, 1:] // size
            finished = self._ranked(self.totals[beam.slots, 1:], steps, beam)
            done |= self._unbeatable(finished, survivors.scores, beam) >= self.wanted
        return survivors, done

    def _finish(self, candidates: Candidates, is_ending: Tensor, beam: Beam) -> Tensor:
        """Record those of the first K candidates that end. Return each sentence's count so far."""
        totals, slots = candidates.scores[:, : self.beam_size], beam.slots.unsqueeze(1)
        finishing = is_ending & (totals > -torch.inf)
        counts = finishing.cumsum(1).add_(self.counts[slots])
        columns = (slots, counts * finishing)
        self.places[columns] = self._places(beam, candidates.parents[:, : self.beam_size])
        self.totals[columns] = totals
        self.counts.index_copy_(0, beam.slots, counts[:, -1])
        return counts[:, -1]
