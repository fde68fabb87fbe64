"""Selectors: from a step's scores to its candidates."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.search.scores import BLOCK, Scores
from fairseq_plugin.search.state import Batch, Beam, Candidates


class Selector(Protocol):
    def load(self, batch: Batch) -> None: ...

    def select(self, scores: Scores, beam: Beam) -> Candidates: ...


class TopK:
    """A sentence's best continuations. The best n lie in the n blocks with the largest maxima."""

    def __init__(self, count: int):
        self.count = count

    def load(self, batch: Batch) -> None:
        pass

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        _, rows, vocabulary = scores.logits.shape
        forced = scores.forced
        offsets = beam.scores - scores.normaliser
        free = offsets if forced is None else offsets.masked_fill(forced.rows, -torch.inf)
        sums, entries = _best(scores.blocks, scores.block_maxima(), free, self.count)
        if forced is not None:
            forced_sums = (forced.logits + offsets).masked_fill(~forced.rows, -torch.inf)
            row_starts = torch.arange(0, rows * vocabulary, vocabulary, device=sums.device)
            sums, chosen = _without_nan(torch.cat([sums, forced_sums], 1)).topk(sums.size(1))
            entries = torch.cat([entries, row_starts + forced.tokens], 1).gather(1, chosen)
        return Candidates(sums, entries % vocabulary, entries // vocabulary)

    def offer(self, scores: Scores, beam: Beam, tokens: Tensor) -> Candidates:
        """Each row's `[B, K, n]` tokens as `[B, K * n]` candidates, or its forced token alone."""
        logits = scores.logits.gather(2, tokens)
        if (forced := scores.forced) is not None:
            alone = functional.pad(
                forced.logits.unsqueeze(2), (0, tokens.size(2) - 1), value=-torch.inf
            )
            logits = torch.where(forced.rows.unsqueeze(2), alone, logits)
            tokens = torch.where(forced.rows.unsqueeze(2), forced.tokens.unsqueeze(2), tokens)
        sums = _without_nan(logits + (beam.scores - scores.normaliser).unsqueeze(2))
        rows = torch.arange(tokens.size(1), device=tokens.device).unsqueeze(1).expand_as(tokens)
        return Candidates(sums.flatten(1), tokens.flatten(1), rows.flatten(1))


class RewardedTopK(TopK):
    """Caffe2's order: each row offers its best, and only then are the rewards added."""

    def __init__(self, count: int, rewards: Tensor):
        self.count = count
        self.rewards = rewards  # [padded V]

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        offers = self.offer(scores, beam, best_of_rows(scores, self.count)[1])
        return offers.chosen(offers.scores.topk(self.count).indices)

    def offer(self, scores: Scores, beam: Beam, tokens: Tensor) -> Candidates:
        offers = super().offer(scores, beam, tokens)
        return offers._replace(scores=offers.scores + self.rewards[offers.tokens])


def best_of_rows(scores: Scores, count: int) -> tuple[Tensor, Tensor]:
    """The `[B, K, count]` largest logits of each row, and their tokens, with no regard to force."""
    # [B, K, ...] -> [B * K, 1, ...], as if each row were a sentence
    blocks, maxima = (x.flatten(0, 1).unsqueeze(1) for x in (scores.blocks, scores.block_maxima()))
    offsets = scores.normaliser.new_zeros(blocks.size(0), 1)
    logits, tokens = _best(blocks, maxima, offsets, count)
    return logits.view(*scores.normaliser.shape, -1), tokens.view(*scores.normaliser.shape, -1)


def _best(blocks: Tensor, maxima: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest sums of a logit and its row's offset, and their entries in a flat `[K, V]`."""
    maxima = _without_nan(maxima + offsets.unsqueeze(2)).flatten(1)
    best_blocks = maxima.topk(min(count, maxima.size(1)), sorted=False).indices
    # [B, n, BLOCK] -> [B, n * BLOCK]
    logits = blocks.flatten(1, 2).gather(1, best_blocks.unsqueeze(2).expand(-1, -1, BLOCK))
    sums = (logits + offsets.gather(1, best_blocks // blocks.size(2)).unsqueeze(2)).flatten(1)
    best, places = _without_nan(sums).topk(min(count, sums.size(1)))
    return best, (places % BLOCK).add_(best_blocks.gather(1, places // BLOCK), alpha=BLOCK)


def _without_nan(sums: Tensor) -> Tensor:
    return sums.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
