"""Nothing finishes before the last step."""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.endings import Ending, Finished, Ranking
from fairseq_plugin.search.state import Batch, Beam, Candidates, Capacity, fill
from fairseq_plugin.search.trellis import Lattice, Trellis


class FixedSteps(Ending):
    """Caffe2's ending: nothing finishes, and a hypothesis is a path from any EOS or the last step.

    With `stops_at_eos` and one row, it is the greedy decoder's.
    """

    def __init__(
        self, capacity: Capacity, eos: int, ranking: Ranking, stops_at_eos: bool, reports: bool
    ):
        super().__init__(capacity, eos, ranking)
        self.stops_at_eos = stops_at_eos
        self.reports = reports
        self.limits = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        self.steps = torch.zeros_like(self.limits)

    def load(self, batch: Batch) -> None:
        super().load(batch)
        fill(self.limits, batch.limits)
        self.steps.zero_()

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        survivors = self._feedable(candidates)
        self.steps.index_copy_(0, beam.slots, beam.steps + ~beam.done)
        stopped = survivors.tokens == self.eos if self.stops_at_eos else survivors.scores.isneginf()
        return survivors, stopped.all(1) | (beam.steps >= self.limits[beam.slots])

    def finished(self, trellis: Trellis, sentences: int) -> Finished:
        steps = self.steps[:sentences].cpu().numpy()[:, None, None]
        count = int(steps.max())
        # [cells] -> [B, T, K], without the initial row
        tokens, parent_cells, totals = (
            table.reshape(count + 1, -1, self.beam_size)[1:, :sentences].swapaxes(0, 1)
            for table in trellis.on_host(count + 1)
        )
        lengths = np.arange(1, count + 1)[:, None]
        ends = (lengths == steps) | ((tokens == self.eos) & (lengths < steps))
        totals = np.where(ends, totals, -np.inf).reshape(sentences, -1).astype(np.float32)
        best = np.argsort(-totals, kind="stable")[:, : self.beam_size]
        owners, ranks = np.isfinite(np.take_along_axis(totals, best, 1)).nonzero()
        places = best[owners, ranks]
        cells = (owners, places // self.beam_size, places % self.beam_size)
        return Finished(owners, parent_cells[cells], tokens[cells], totals[owners, places])

    def lattices(self, trellis: Trellis, sentences: int) -> list[Lattice | None]:
        if not self.reports:
            return super().lattices(trellis, sentences)
        return [trellis.lattice(*each) for each in enumerate(self.steps[:sentences].tolist())]
