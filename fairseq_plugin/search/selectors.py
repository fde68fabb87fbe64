"""Selectors: from a step's scores to its candidates."""

from typing import Protocol

import torch
from torch import Tensor

from fairseq_plugin.search.scores import BLOCK, Scores
from fairseq_plugin.search.state import Beam, Candidates


class Selector(Protocol):
    def select(self, scores: Scores, beam: Beam) -> Candidates: ...


class TopK:
    """A sentence's best continuations. The best n lie in the n blocks with the largest maxima."""

    def __init__(self, count: int):
        self.count = count

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        sentences, rows, vocabulary = scores.logits.shape
        device = scores.logits.device
        forced = scores.forced
        offsets = beam.scores - scores.normaliser
        free = offsets if forced is None else offsets.masked_fill(forced.rows, -torch.inf)

        blocks = scores.logits.view(sentences, rows, -1, BLOCK)
        maxima = _without_nan(blocks.amax(3) + free.unsqueeze(2)).flatten(1)
        best_blocks = maxima.topk(min(self.count, maxima.size(1)), sorted=False).indices
        # [B, n, BLOCK] -> [B, n * BLOCK] entries of the flattened [K, V]
        entries = torch.arange(BLOCK, device=device).add(best_blocks.unsqueeze(2), alpha=BLOCK)
        logits = blocks.flatten(1, 2).gather(1, best_blocks.unsqueeze(2).expand_as(entries))
        sums = (logits + free.gather(1, best_blocks // blocks.size(2)).unsqueeze(2)).flatten(1)
        entries = entries.flatten(1)

        if forced is not None:
            forced_sums = (forced.logits + offsets).masked_fill(~forced.rows, -torch.inf)
            row_starts = torch.arange(0, rows * vocabulary, vocabulary, device=device)
            sums = torch.cat([sums, forced_sums], 1)
            entries = torch.cat([entries, row_starts + forced.tokens], 1)

        best = _without_nan(sums.float()).topk(min(self.count, sums.size(1)))
        entries = entries.gather(1, best.indices)
        return Candidates(best.values, entries % vocabulary, entries // vocabulary)


def _without_nan(sums: Tensor) -> Tensor:
    return sums.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
