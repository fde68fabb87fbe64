"""Runs the logits processors that users register, behind a simpler call than our own parts have."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fairseq_plugin.search.processors import StatelessProcessor
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis

# It is given [N, T] tokens, their [N] lengths and [N, V] log-probabilities: see docs/api.md.
Processor = Callable[[Tensor, Tensor, Tensor], Tensor | None]


class CustomProcessors(StatelessProcessor):
    """Applies users' processors to an fp32 copy of the scores, so that no edit outlasts a step."""

    def __init__(self, processors: Sequence[Processor], vocabulary: int, pad: int):
        self.processors = processors
        self.vocabulary = vocabulary
        self.pad = pad

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        tokens = trellis.history(beam, extent.last_step + 1)
        lengths = (beam.steps + 1).view(-1, 1, 1).expand(*beam.tokens.shape, 1)
        tokens.masked_fill_(torch.arange(tokens.size(2), device=tokens.device) >= lengths, self.pad)
        scores.logits = scores.logits - scores.normaliser.unsqueeze(2)
        scores.normaliser = scores.normaliser * 0  # a NaN stays, for the rules to note
        log_probs = scores.logits.flatten(0, 1)[:, : self.vocabulary]
        for processor in self.processors:
            edited = processor(tokens.flatten(0, 1), lengths.flatten(), log_probs)
            if edited is not None:
                log_probs.copy_(edited)
        log_probs.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
