"""`--generator ctc` takes the best path through frame scores, or searches them for words."""

from typing import Any

import torch

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UnsupportedError
from fairseq_plugin.generators.base import note_nan
from fairseq_plugin.generators.ctc_beam import CtcBeamGenerator
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.generators.transcripts import CtcGenerator
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.search.request import Request
from fairseq_plugin.speech.acoustic import acoustic
from fairseq_plugin.speech.ctc.paths import Tokens, Transcript


def is_ctc(model: Any) -> bool:
    """Say whether the model has frame scores, and no decoder to prefer to them."""
    return not hasattr(model, "decoder") and acoustic.unsupported_reason(model) is None


@register_generator("ctc", auto=True)
def build_ctc(request: GeneratorRequest) -> CtcGenerator:
    options = request.options
    if options.generator == "auto" and not any(map(is_ctc, request.models)):
        raise UnsupportedError("--generator ctc is for acoustic models with no decoder")
    knows_words = options.lexicon or (options.lm_path and options.lm_weight)
    if knows_words and options.generator != "greedy":
        return CtcBeamGenerator(request)
    return BestPathGenerator(request)


class BestPathGenerator(CtcGenerator):
    """Takes the likeliest symbol of each frame. The score is the mean over frames."""

    kind = Where.BEST_PATH
    beam_size = 1

    def submit(self, submission: Submission[Request]) -> None:
        sample = submission.sample or {}
        for request, blocks in zip(submission.requests, self.scorer.in_blocks(sample), strict=True):
            best, path = map(torch.cat, zip(*(block.max(1) for block in blocks), strict=True))
            if best.isnan().any():
                note_nan(request)
                continue
            tokens = Tokens.of(path.numpy(), best.numpy(), self.alphabet.blank)
            transcript = Transcript(float(best.mean()), tokens, list(self.alphabet.words(tokens)))
            request.hypotheses = [self.hypothesis(transcript, sample.get("inputs_a_second"))]
        submission.finish()
