"""`--generator ctc` takes the best path through frame scores, or searches them for words."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_plugin.errors import UnsupportedError
from fairseq_plugin.generators.ctc_beam import CtcBeamGenerator
from fairseq_plugin.generators.frame_scores import FrameScorer
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.generators.transcripts import CtcResults
from fairseq_plugin.speech.acoustic import acoustic
from fairseq_plugin.speech.ctc.paths import Tokens, Transcript


def is_ctc(model: Any) -> bool:
    """Say whether the model has frame scores, and no decoder to prefer to them."""
    return not hasattr(model, "decoder") and acoustic.unsupported_reason(model) is None


@register_generator("ctc", auto=True)
def build_ctc(request: GeneratorRequest) -> "BestPathGenerator | CtcBeamGenerator":
    options = request.options
    if options.generator == "auto" and not any(map(is_ctc, request.models)):
        raise UnsupportedError("--generator ctc is for acoustic models with no decoder")
    knows_words = options.lexicon or (options.lm_path and options.lm_weight)
    if knows_words and options.generator != "greedy":
        return CtcBeamGenerator(request)
    return BestPathGenerator(request)


class BestPathGenerator:
    beam_size = 1

    def __init__(self, request: GeneratorRequest):
        self.scorer = FrameScorer(request, also_heeded=["print_alignment", "sacrebleu"])
        self.results = CtcResults(request, self.scorer)
        self.eos = request.task.target_dictionary.eos()

    def generate(
        self, models: Sequence[Any], sample: dict[str, Any], **unused: Any
    ) -> list[list[dict[str, Any]]]:
        utterances = enumerate(self.scorer.in_blocks(sample))
        return [[self._best_path(sample, row, blocks)] for row, blocks in utterances]

    def _best_path(
        self, sample: dict[str, Any], row: int, blocks: Iterator[Tensor]
    ) -> dict[str, Any]:
        """Take the likeliest symbol of each frame. The score is the mean over frames."""
        best, path = map(torch.cat, zip(*(block.max(1) for block in blocks), strict=True))
        if best.isnan().any():
            return self.results.placeholder(sample, row)
        alphabet = self.results.alphabet
        tokens = Tokens.of(path.numpy(), best.numpy(), alphabet.blank)
        transcript = Transcript(float(best.mean()), tokens, list(alphabet.words(tokens)))
        return self.results.hypothesis(transcript, sample.get("inputs_a_second"))
