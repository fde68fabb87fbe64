"""What the two CTC generators share: a transcript becomes a hypothesis with timed words."""

import numpy as np

from fairseq_plugin.generators.base import Generator
from fairseq_plugin.generators.frame_scores import FrameScorer
from fairseq_plugin.generators.registry import GeneratorRequest
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.speech.ctc.paths import Alphabet, Transcript


class CtcGenerator(Generator):
    def __init__(self, request: GeneratorRequest):
        self.scorer = FrameScorer(request)
        self.is_fast = self.scorer.is_fast
        self.aligns = request.options.print_alignment == "hard"
        dictionary = request.task.target_dictionary
        self.eos = dictionary.eos()
        # The blank is the one that fairseq's CTC criterion uses.
        symbol = getattr(request.task, "blank_symbol", None)
        blank = 0 if symbol is None else dictionary.index(symbol)
        self.alphabet = Alphabet(dictionary.symbols, blank)

    def hypothesis(self, transcript: Transcript, inputs_a_second: int | None) -> Hypothesis:
        """A token's score is that of its first frame. Words need the rate of the input."""
        tokens = transcript.tokens
        symbols, scores = np.array(tokens.symbols, np.int64), np.array(tokens.scores, np.float32)
        hypothesis = Hypothesis(symbols, scores, transcript.score)
        if self.aligns:
            hypothesis.alignment = [(frame, n) for n, frame in enumerate(tokens.starts.tolist())]
        if inputs_a_second:
            seconds = self.scorer.inputs_a_frame / inputs_a_second
            hypothesis.words = [
                {
                    "word": word.text,
                    "start": round(word.start * seconds, 3),
                    "end": round(word.end * seconds, 3),
                    "confidence": round(word.confidence, 4),
                }
                for word in transcript.words
            ]
        return hypothesis

    def placeholder(self) -> Hypothesis:
        return Hypothesis(np.empty(0, np.int64), np.empty(0, np.float32), -np.inf)
