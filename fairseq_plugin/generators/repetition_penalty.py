"""`--repetition-penalty`, from CTRL (Keskar et al., 2019), as Hugging Face's beam search has it.

This is also the worked example of a registered logits processor.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fairseq_plugin.generators.processors import register_logits_processor
from fairseq_plugin.generators.registry import GeneratorRequest


# Equal processors share a search and its graphs, so this compares by value.
@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float

    def __call__(self, tokens: Tensor, lengths: Tensor, log_probs: Tensor) -> None:
        """Scale the scores of the tokens so far. Padding is among them, and is banned anyway."""
        seen = log_probs.gather(1, tokens)
        penalised = torch.where(seen < 0, seen * self.penalty, seen / self.penalty)
        log_probs.scatter_(1, tokens, penalised)


@register_logits_processor("repetition_penalty", auto=True)
def build(request: GeneratorRequest) -> RepetitionPenalty | None:
    penalty = request.options.repetition_penalty
    return None if penalty == 1 else RepetitionPenalty(penalty)
