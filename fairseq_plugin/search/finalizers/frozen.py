"""Sockeye's finalizer: finished hypotheses stay in the beam."""

import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.finalizers import Finalizer, Ranking
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis


class FreezeInBeam(Finalizer):
    """A hypothesis that ends is ranked once, and goes on competing for a row with that score."""

    def __init__(
        self,
        capacity: Capacity,
        eos: int,
        ranking: Ranking,
        wanted: int,
        gives_up: bool,
        stops_at_first: bool,
    ):
        super().__init__(capacity, eos, ranking, wanted, gives_up)
        self.stops_at_first = stops_at_first
        # [slots, K] by row of the beam. The total of a row that has not ended is -inf.
        self.totals = torch.zeros(capacity.slots, self.beam_size, device=capacity.device)
        self.places = torch.zeros_like(self.totals, dtype=torch.long)
        self.tables = [self.places, self.totals]

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        scores.force(beam.tokens, beam.after(self.eos), free=True)

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        (sums, tokens, parents), is_empty = self._feedable(candidates)
        slots, has_ended = beam.slots.unsqueeze(1), tokens == self.eos
        was_frozen = beam.after(self.eos).gather(1, parents)
        is_finished = has_ended & ~is_empty
        for table, new, otherwise in (
            (self.totals, sums, -torch.inf),
            (self.places, self._places(beam, parents), 0),
        ):
            rows = torch.where(was_frozen, table[slots, parents], new)
            rows.masked_fill_(~is_finished, otherwise)
            table[beam.slots] = torch.where(beam.done.unsqueeze(1), table[beam.slots], rows)
        ranked = self._ranked(sums, beam.steps.unsqueeze(1), beam)
        sums = torch.where(is_finished & ~was_frozen, ranked, sums)
        done = has_ended.all(1) | is_finished.any(1) if self.stops_at_first else has_ended.all(1)
        if self.gives_up:
            finished, live = (
                sums.masked_fill(rows, -torch.inf) for rows in (~has_ended, has_ended)
            )
            # The other banks keep their rows, so as many as are wanted may never finish.
            enough = is_finished.sum(1).clamp_(1, self.wanted)
            done |= self._unbeatable(finished, live, beam) >= enough
        return Candidates(sums, tokens, parents), done
