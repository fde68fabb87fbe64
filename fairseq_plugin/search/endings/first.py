"""The first hypotheses to finish are kept."""

import torch
from torch import Tensor

from fairseq_plugin.search.endings import Ending, Finished, Ranking
from fairseq_plugin.search.state import Batch, Beam, Candidates, Capacity
from fairseq_plugin.search.trellis import Trellis


class FirstToFinish(Ending):
    """fairseq's ending: a sentence keeps the first K hypotheses to finish. Takes 2K candidates."""

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking, wanted: int | None):
        super().__init__(capacity, eos, ranking, wanted)
        self.cells_per_position = capacity.cells_per_position
        self.counts = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        # [slots, 1 + 2K] in order of finishing. Column 0 takes the writes of those that go on.
        self.last_cells = self.counts.new_zeros(capacity.slots, 1 + 2 * self.beam_size)
        self.totals = torch.zeros_like(self.last_cells, dtype=torch.float32)

    def load(self, batch: Batch) -> None:
        super().load(batch)
        self.counts.zero_()
        self.totals.fill_(-torch.inf)

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        size = self.beam_size
        is_eos = candidates.tokens == self.eos
        leading_scores = candidates.scores[:, :size]
        finishing = is_eos[:, :size] & (leading_scores > -torch.inf)
        slots = beam.slots.unsqueeze(1)
        counts = finishing.cumsum(1).add_(self.counts[slots])
        places = (slots, counts * finishing)
        self.last_cells[places] = beam.cells.gather(1, candidates.parents[:, :size])
        self.totals[places] = leading_scores
        self.counts.index_copy_(0, beam.slots, counts[:, -1])

        going_on = candidates._replace(scores=candidates.scores.masked_fill(is_eos, -torch.inf))
        survivors = going_on.chosen(is_eos.byte().argsort(dim=1, stable=True)[:, :size])
        done = survivors.scores[:, 0].isneginf() | (counts[:, -1] >= size)
        if self.wanted:
            steps = self.last_cells[beam.slots, 1:] // self.cells_per_position
            finished = self._ranked(self.totals[beam.slots, 1:], steps, beam)
            done |= self._unbeatable(finished, survivors.scores, beam) >= self.wanted
        return self._feedable(survivors), done

    def finished(self, trellis: Trellis, sentences: int) -> Finished:
        part = (slice(sentences), slice(1, 1 + self.beam_size))
        kept = torch.arange(self.beam_size) < self.counts[:sentences, None].cpu()
        return self._ending_in_eos(self.last_cells[part], self.totals[part], kept)
