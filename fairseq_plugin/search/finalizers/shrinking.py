"""fairseq's finalizer under `prefix_allowed_tokens_fn`, where it gets K candidates and not 2K."""

import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates
from fairseq_plugin.kernels.in_pytorch import note_endings
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.finalizers import Ranking
from fairseq_plugin.search.finalizers.first import FirstToFinish
from fairseq_plugin.search.state import Beam


class ShrinkingBeam(FirstToFinish):
    """Once n hypotheses have finished, an EOS finishes only among the first K - n candidates.

    As in fairseq, every candidate keeps a row, so one goes on past EOS if the function allows it.
    """

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking, wanted: int):
        super().__init__(capacity, eos, ranking, wanted, gives_up=False)
        self.limits = torch.zeros_like(self.endings.counts)
        self.ranks = torch.arange(self.beam_size, device=capacity.device)

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        admission.put(self.limits, [each.limit for each in admission.requests])

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        is_open = self.ranks + self.endings.counts[beam.slots, None] < self.beam_size
        is_ending = is_open & (candidates.tokens == self.eos)
        counts = note_endings(candidates, is_ending, beam, self.endings)
        survivors, is_empty = self._feedable(candidates)
        is_at_limit = beam.steps >= self.limits[beam.slots]
        return survivors, is_empty[:, 0] | (counts >= self.beam_size) | is_at_limit
