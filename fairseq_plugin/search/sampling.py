"""Sampling. The noise is a hash of a sentence's seed, the row and the step: no batch changes it."""

import torch

from fairseq_plugin.kernels import Candidates, Kernels, Truncation
from fairseq_plugin.kernels.in_pytorch import without_nan
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.selectors import TopK
from fairseq_plugin.search.state import Beam


class Sampler(TopK):
    """Draws one token for each row."""

    def __init__(self, capacity: Capacity, kernels: Kernels, truncation: Truncation):
        super().__init__(capacity.beam_size, kernels)
        self.truncation = truncation
        self.rows = torch.arange(capacity.beam_size, device=capacity.device)
        self.seeds = self.rows.new_zeros(capacity.slots)

    def admit(self, admission: Admission) -> None:
        admission.put(self.seeds, [request.seed for request in admission.requests])

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        # At step 0, every row draws from the first.
        parents = self.rows * (beam.steps > 0).unsqueeze(1)
        own = (torch.arange(len(parents), device=parents.device).unsqueeze(1), parents)
        tokens = self.kernels.draw(
            scores.logits,
            parents,
            self.seeds[beam.slots],
            beam.steps,
            self.truncation,
            scores.ceilings,
        )
        logits = scores.logits[(*own, tokens)]
        if (forced := scores.forced) is not None:
            logits = torch.where(forced.rows[own], forced.logits[own], logits)
            tokens = torch.where(forced.rows[own], forced.tokens[own], tokens)
        sums = logits + (beam.scores - scores.normaliser)[own]
        return Candidates(without_nan(sums), tokens, parents)
