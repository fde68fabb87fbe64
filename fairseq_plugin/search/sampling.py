"""Sampling. The noise is a hash of a sentence's seed, the row and the step: no batch changes it."""

import torch
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, Candidates, Kernels
from fairseq_plugin.kernels.in_pytorch import without_nan
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.selectors import NO_TOKEN, TopK
from fairseq_plugin.search.state import Beam

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Sampler(TopK):
    """Draws one token for each row: first a block of the vocabulary, and then a token within it.

    A draw uses the Gumbel-max trick. Unlike a search of the cumulative sum, that does not depend on
    the rounding of thousands of other probabilities, which varies with the batch.
    """

    def __init__(
        self, capacity: Capacity, kernels: Kernels, top_k: int, top_p: float, epsilon: float
    ):
        super().__init__(capacity.beam_size, kernels)
        self.top_k = top_k
        self.top_p = top_p
        self.epsilon = epsilon
        self.rows = torch.arange(capacity.beam_size, device=capacity.device)
        self.seeds = self.rows.new_zeros(capacity.slots)

    def admit(self, admission: Admission) -> None:
        admission.put(self.seeds, [request.seed for request in admission.requests])

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        # At step 0, every row draws from the first.
        parents = self.rows * (beam.steps > 0).unsqueeze(1)
        own = (torch.arange(len(parents), device=parents.device).unsqueeze(1), parents)
        weights = self._weights(scores).unflatten(2, (-1, BLOCK))
        noise = self._noise(beam, BLOCK + weights.size(2))
        blocks = (weights.sum(3)[own] / noise[:, :, BLOCK:]).argmax(2)
        tokens = (weights[(*own, blocks)] / noise[:, :, :BLOCK]).argmax(2) + blocks * BLOCK
        logits = scores.logits[(*own, tokens)]
        if (forced := scores.forced) is not None:
            logits = torch.where(forced.rows[own], forced.logits[own], logits)
            tokens = torch.where(forced.rows[own], forced.tokens[own], tokens)
        sums = logits + (beam.scores - scores.normaliser)[own]
        return Candidates(without_nan(sums), tokens, parents)

    def _weights(self, scores: Scores) -> Tensor:
        """Return `[B, K, V]` probabilities, with zeros for the tokens that may not be drawn."""
        weights = scores.logits.softmax(2, dtype=torch.float32)
        if self.epsilon:  # epsilon sampling (Hewitt et al., 2022) always keeps the likeliest token
            weights.mul_(weights >= weights.amax(2, keepdim=True).clamp_(max=self.epsilon))
        if self.top_k > 0:
            tokens = self.best_of_rows(scores, self.top_k)
            best = weights.gather(2, tokens.clamp(min=0)).masked_fill_(tokens == NO_TOKEN, 0)
        elif self.top_p > 0:
            best = weights.sort(2, descending=True).values
        else:
            return weights
        if self.top_p > 0:
            best = best.masked_fill(best.cumsum(2) - best >= self.top_p, torch.inf)
        return weights.masked_fill_(weights < best.amin(2, keepdim=True), 0)

    def _noise(self, beam: Beam, count: int) -> Tensor:
        """Return `[B, K, count]` exponential variates."""
        keys = _hashed(_hashed(self.seeds[beam.slots], beam.steps).unsqueeze(1), self.rows)
        bits = _hashed(keys.unsqueeze(2), torch.arange(count, device=keys.device))
        return ((bits >> 41) + (2**22 + 0.5)).div_(2**23).log_().neg_()


def _hashed(keys: Tensor, counters: Tensor) -> Tensor:
    bits = keys + (counters + 1) * INCREMENT
    for shift, factor in ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits ^ ((bits >> 31) & (2**33 - 1))
