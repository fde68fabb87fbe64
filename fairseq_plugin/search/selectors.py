"""Selectors turn a step's scores into the candidates for the next beam."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import Candidates, Kernels, in_pytorch
from fairseq_plugin.kernels.in_pytorch import best_of_rows, without_nan
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam

NO_TOKEN = -1


class Selector(Protocol):
    """One that keeps something for each request has an `admit` too, as a processor has."""

    def select(self, scores: Scores, beam: Beam) -> Candidates: ...


class TopK:
    """Selects each sentence's best continuations."""

    def __init__(self, count: int, kernels: Kernels = in_pytorch):
        self.count = count
        self.kernels = kernels

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        offsets = beam.scores - scores.normaliser
        return self.kernels.top_k(
            scores.logits, offsets, self.count, scores.ceilings, scores.forced
        )

    def best_of_rows(self, scores: Scores, count: int) -> Tensor:
        """Return each row's `[B, K, count]` best tokens, whether or not the row is forced."""
        best, tokens = best_of_rows(self.kernels.top_k, scores.logits, count, scores.ceilings)
        return tokens.masked_fill_(best.isneginf(), NO_TOKEN)

    def offer(self, scores: Scores, beam: Beam, tokens: Tensor) -> Candidates:
        """Make `[B, K * n]` candidates of `[B, K, n]` tokens. A forced row offers only its own."""
        is_none, tokens = tokens == NO_TOKEN, tokens.clamp(min=0)
        logits = scores.logits.gather(2, tokens).masked_fill_(is_none, -torch.inf)
        if (forced := scores.forced) is not None:
            alone = functional.pad(
                forced.logits.unsqueeze(2), (0, tokens.size(2) - 1), value=-torch.inf
            )
            logits = torch.where(forced.rows.unsqueeze(2), alone, logits)
            tokens = torch.where(forced.rows.unsqueeze(2), forced.tokens.unsqueeze(2), tokens)
        sums = without_nan(logits + (beam.scores - scores.normaliser).unsqueeze(2))
        rows = torch.arange(tokens.size(1), device=tokens.device).unsqueeze(1).expand_as(tokens)
        return Candidates(sums.flatten(1), tokens.flatten(1), rows.flatten(1))


class RewardedTopK(TopK):
    """Caffe2's order: each row offers its best, and only then are the rewards added."""

    def __init__(self, count: int, kernels: Kernels, rewards: Tensor):
        super().__init__(count, kernels)
        self.rewards = rewards  # [padded V]

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        offers = self.offer(scores, beam, self.best_of_rows(scores, self.count))
        return offers.chosen(offers.scores.topk(self.count).indices)

    def offer(self, scores: Scores, beam: Beam, tokens: Tensor) -> Candidates:
        offers = super().offer(scores, beam, tokens)
        return offers._replace(scores=offers.scores + self.rewards[offers.tokens])
