"""Selectors: from a step's scores to its candidates."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import Kernels, in_pytorch
from fairseq_plugin.kernels.in_pytorch import without_nan
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Batch, Beam, Candidates

NO_TOKEN = -1


class Selector(Protocol):
    def load(self, batch: Batch) -> None: ...

    def select(self, scores: Scores, beam: Beam) -> Candidates: ...


class TopK:
    """A sentence's best continuations."""

    def __init__(self, count: int, kernels: Kernels = in_pytorch):
        self.count = count
        self.kernels = kernels

    def load(self, batch: Batch) -> None:
        pass

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        _, rows, vocabulary = scores.logits.shape
        forced = scores.forced
        offsets = beam.scores - scores.normaliser
        free = offsets if forced is None else offsets.masked_fill(forced.rows, -torch.inf)
        sums, entries = self.kernels.top_k(scores.logits, free, self.count, scores.bounds)
        if forced is not None:
            forced_sums = (forced.logits + offsets).masked_fill(~forced.rows, -torch.inf)
            row_starts = torch.arange(0, rows * vocabulary, vocabulary, device=sums.device)
            sums, chosen = without_nan(torch.cat([sums, forced_sums], 1)).topk(sums.size(1))
            entries = torch.cat([entries, row_starts + forced.tokens], 1).gather(1, chosen)
        return Candidates(sums, entries % vocabulary, entries // vocabulary)

    def best_of_rows(self, scores: Scores, count: int) -> Tensor:
        """Each row's `[B, K, count]` best tokens, with no regard to force."""
        sentences, rows, vocabulary = scores.logits.shape
        # [B, K, V] -> [B * K, 1, V], as if each row were a sentence
        logits = scores.logits.view(-1, 1, vocabulary)
        bounds = None if scores.bounds is None else scores.bounds.view(len(logits), 1, -1)
        offsets = scores.normaliser.new_zeros(len(logits), 1)
        best, tokens = self.kernels.top_k(logits, offsets, count, bounds)
        return tokens.masked_fill_(best.isneginf(), NO_TOKEN).view(sentences, rows, -1)

    def offer(self, scores: Scores, beam: Beam, tokens: Tensor) -> Candidates:
        """Each row's `[B, K, n]` tokens as `[B, K * n]` candidates, or its forced token alone."""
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
