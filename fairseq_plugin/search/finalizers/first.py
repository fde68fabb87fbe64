"""fairseq's finalizer: a sentence keeps the first K hypotheses to finish."""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates, Endings, Kernels, in_pytorch
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.finalizers import Finalizer, Ranking
from fairseq_plugin.search.state import Beam


class FirstToFinish(Finalizer):
    """Keeps the first K to finish. Of the 2K candidates, only the best K may finish with EOS."""

    def __init__(
        self,
        capacity: Capacity,
        eos: int,
        ranking: Ranking,
        wanted: int,
        gives_up: bool,
        kernels: Kernels = in_pytorch,
    ):
        super().__init__(capacity, eos, ranking, wanted, gives_up)
        self.kernels = kernels
        counts = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        places = counts.new_zeros(capacity.slots, 1 + 2 * self.beam_size)
        self.endings = Endings(counts, places, torch.zeros_like(places, dtype=torch.float32))
        self.tables = [table[:, 1 : 1 + self.beam_size] for table in self.endings[1:]]

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        admission.put(self.endings.counts, 0)
        admission.put(self.endings.totals, np.float32(-np.inf))

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        survivors, done = self.kernels.keep_first_finished(candidates, beam, self.endings, self.eos)
        if self.gives_up:
            steps = self.endings.places[beam.slots, 1:] // self.beam_size
            finished = self._ranked(self.endings.totals[beam.slots, 1:], steps, beam)
            done |= self._unbeatable(finished, survivors.scores, beam) >= self.wanted
        return survivors, done
