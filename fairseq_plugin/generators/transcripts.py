"""Turns CTC transcripts into the hypotheses that fairseq's callers expect, with timed words."""

from typing import Any

import numpy as np
import torch

from fairseq_plugin.generators import failures
from fairseq_plugin.generators.frame_scores import FrameScorer
from fairseq_plugin.generators.registry import GeneratorRequest
from fairseq_plugin.speech.ctc.paths import Alphabet, Tokens, Transcript


class CtcResults:
    def __init__(self, request: GeneratorRequest, scorer: FrameScorer):
        self.scorer = scorer
        self.aligns = request.options.print_alignment == "hard"
        dictionary = request.task.target_dictionary
        # The blank is the one that fairseq's CTC criterion uses.
        symbol = getattr(request.task, "blank_symbol", None)
        blank = 0 if symbol is None else dictionary.index(symbol)
        self.alphabet = Alphabet(dictionary.symbols, blank)

    def hypothesis(self, transcript: Transcript, inputs_a_second: int | None) -> dict[str, Any]:
        """Build fairseq's hypothesis for a transcript.

        It has `words` if the rate is known, and a token's score is that of its first frame.
        """
        tokens = transcript.tokens
        pairs = [(frame, position) for position, frame in enumerate(tokens.starts.tolist())]
        result: dict[str, Any] = {
            "tokens": torch.tensor(tokens.symbols),
            "score": torch.tensor(transcript.score),
            "positional_scores": torch.tensor(tokens.scores),
            "attention": None,
            "alignment": pairs if self.aligns else None,
        }
        if inputs_a_second:
            seconds = self.scorer.inputs_a_frame / inputs_a_second
            result["words"] = [
                {
                    "word": word.text,
                    "start": round(word.start * seconds, 3),
                    "end": round(word.end * seconds, 3),
                    "confidence": round(word.confidence, 4),
                }
                for word in transcript.words
            ]
        return result

    def placeholder(self, sample: dict[str, Any], row: int) -> dict[str, Any]:
        """Report an utterance whose scores hold NaN, and return an empty hypothesis for it."""
        failures.report(sample, row, failures.GAVE_NAN, has_hypotheses=False)
        blank = self.alphabet.blank
        nothing = Transcript(-np.inf, Tokens.of(np.array([blank]), np.zeros(1, "f"), blank), [])
        empty = self.hypothesis(nothing, sample.get("inputs_a_second"))
        return {**empty, "error": failures.GAVE_NAN}
