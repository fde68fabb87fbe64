"""Next-token scores, and the sparse edits that rules make to them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Logits come in whole blocks, filled up with -inf, so that top-k can look at block maxima first.
BLOCK = 128


def padded_size(vocabulary: int) -> int:
    return -(-vocabulary // BLOCK) * BLOCK


class Forced(NamedTuple):
    rows: Tensor  # [B, K] whether the row has no other choice
    tokens: Tensor  # [B, K]
    logits: Tensor  # [B, K] as they were when forced


@dataclass
class Scores:
    """`logits - normaliser` are log-probabilities. Nothing is renormalised after an edit."""

    logits: Tensor  # [B, K, padded V], contiguous, in the model's precision
    normaliser: Tensor  # [B, K] fp32; NaN if the model gave NaN
    attention: Tensor | None = None  # [B, K, S] fp32
    forced: Forced | None = None

    def force(self, tokens: Tensor, sentences: Tensor) -> None:
        """Leave only `[B]` tokens to the chosen `[B]` sentences, in spite of any later ban."""
        rows = sentences.unsqueeze(1).expand_as(self.normaliser)
        tokens = tokens.unsqueeze(1).expand_as(rows)
        logits = self.logits.gather(2, tokens.unsqueeze(2)).squeeze(2)
        if self.forced is not None:
            tokens = torch.where(rows, tokens, self.forced.tokens)
            logits = torch.where(rows, logits, self.forced.logits)
            rows = rows | self.forced.rows
        self.forced = Forced(rows, tokens, logits)
