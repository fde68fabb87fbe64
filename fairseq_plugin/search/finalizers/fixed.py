"""Caffe2's finalizer: nothing finishes before the last step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.finalizers import Finalizer, Finished, Ranking
from fairseq_plugin.search.state import Beam
from fairseq_plugin.search.trellis import HostTrellis, Lattice


class FixedSteps(Finalizer):
    """A hypothesis is a path back from any EOS, or from the last step.

    With `stops_at_eos` and one row, this is greedy decoding.
    """

    def __init__(
        self,
        capacity: Capacity,
        eos: int,
        ranking: Ranking,
        wanted: int,
        stops_at_eos: bool,
        wants_lattice: bool,
    ):
        super().__init__(capacity, eos, ranking, wanted)
        self.stops_at_eos = stops_at_eos
        self.wants_lattice = wants_lattice
        self.limits = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        self.steps = torch.zeros_like(self.limits)
        self.tables = [self.steps]

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        admission.put(self.limits, [each.limit for each in admission.requests])

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        survivors, is_empty = self._feedable(candidates)
        self.steps.index_copy_(0, beam.slots, beam.steps + ~beam.done)
        stopped = survivors.tokens == self.eos if self.stops_at_eos else is_empty
        return survivors, stopped.all(1) | (beam.steps >= self.limits[beam.slots])

    def finished(self, tables: Sequence[np.ndarray], trellis: HostTrellis) -> Finished:
        steps, size = tables[0][:, None], self.beam_size
        lengths = np.arange(1, steps.max() + 1)
        pages = trellis.starts[:, None] + np.minimum(lengths, steps)  # [N, T]
        tokens = trellis.tokens[pages]
        is_last, is_earlier = (lengths == steps)[:, :, None], (lengths < steps)[:, :, None]
        ends = is_last | ((tokens == self.eos) & is_earlier)
        totals = np.where(ends, trellis.scores[pages], np.float32(-np.inf))
        places = (lengths[:, None] - 1) * size + trellis.parents[pages]
        # [N, T, K] -> [N, K], by total
        fields = [each.reshape(len(steps), -1) for each in (places, tokens, totals)]
        best = np.argsort(-fields[2], kind="stable")[:, :size]
        return Finished(*(np.take_along_axis(each, best, 1) for each in fields))

    def lattices(self, tables: Sequence[np.ndarray], trellis: HostTrellis) -> list[Lattice | None]:
        if not self.wants_lattice:
            return super().lattices(tables, trellis)
        return [trellis.lattice(*each) for each in enumerate(tables[0].tolist())]
