"""`--generator stock`: the task's own generator, with no flag left silently unused."""

from typing import Any

import torch
from fairseq.iterative_refinement_generator import IterativeRefinementGenerator
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor, nn

from fairseq_plugin.engine import samples
from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.notices import warn
from fairseq_plugin.search.processors import repeating_tokens


@register_generator("stock")
def build_stock(request: GeneratorRequest) -> Any:
    if ours := request.options.beyond_stock():
        raise UnsupportedError(f"fairseq's own generator has no {ours[0]}")
    if len(searches := request.options.changed("sampling", "match_source_len", "constraints")) > 1:
        raise UnsupportedError(f"fairseq's own generator cannot join {' and '.join(searches)}")
    generator = request.build_stock()
    refines = isinstance(generator, IterativeRefinementGenerator)
    if refines and request.options.reranks:
        raise UnsupportedError("fairseq's own refinement cannot be reranked")
    if isinstance(generator, SequenceGenerator | IterativeRefinementGenerator):
        for number, model in enumerate(request.models, 1):
            if samples.is_refined(model) != refines:
                task = "another --task" if refines else "--task translation_lev"
                raise UsageError(f"model {number} is a {type(model).__name__}, which needs {task}")
    if refines:
        request.options.check_length_beam(request.models[0])
        if request.options.nbest > 1:
            warn("--nbest: no effect on fairseq's own refinement, which gives one hypothesis")
    if isinstance(generator, SequenceGenerator):
        if generator.lm_model is not None and not generator.lm_model._forward_pre_hooks:
            generator.lm_model.register_forward_pre_hook(_follow_input)
        names = ("sampling", "diverse_beam_groups", "diversity_rate", "constraints")
        if type(generator.search) is BeamSearch and (flags := request.options.changed(*names)):
            raise UnsupportedError(f"this task's generator has no {flags[0]}")
        if request.options.sampling_topk > generator.vocab_size:
            raise UsageError(f"--sampling-topk is more than the {generator.vocab_size} tokens")
    return generator


def _follow_input(language_model: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Move the language model to the device of its input.

    --eval-bleu builds its generator first, and moves only the model to the GPU after that.
    """
    if next(language_model.parameters(), inputs[0]).device != inputs[0].device:
        language_model.to(inputs[0].device)


def mend_ngram_blocking(generator: Any) -> None:
    if getattr(generator, "repeat_ngram_blocker", None) is not None:
        size = generator.repeat_ngram_blocker.no_repeat_ngram_size
        generator.repeat_ngram_blocker = NgramBlocker(size, generator.pad)


class NgramBlocker(nn.Module):
    """Stands in for fairseq's, which blocks nothing without a CUDA extension."""

    def __init__(self, size: int, pad: int):
        super().__init__()
        self.no_repeat_ngram_size = size
        self.pad = pad

    def forward(
        self, tokens: Tensor, log_probs: Tensor, sentences: int, beam_size: int, step: int
    ) -> Tensor:
        if step < self.no_repeat_ngram_size:
            return log_probs
        output = tokens[:, None, 1 : step + 1]
        lengths = tokens.new_full((len(tokens),), step)
        banned = repeating_tokens(output, lengths, self.no_repeat_ngram_size, self.pad)
        blocked = log_probs.scatter(1, banned.squeeze(1), -torch.inf)
        # A row is left with nothing when its one token was forced, and forcing comes first.
        return torch.where(blocked.isneginf().all(1, keepdim=True), log_probs, blocked)
