"""Hands each output and its references to the metrics."""

from typing import Any

from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.metrics import Metrics, Pair
from fairseq_plugin.pipeline.writers import Writer


class ScoreWriter(Writer):
    name = "scores"

    def __init__(self, options: GenerationOptions, metrics: Metrics):
        self.options, self.metrics = options, metrics

    def render(self, answer: Answer) -> Pair | None:
        item, best = answer.item, answer.hypotheses[0] if answer.hypotheses else None
        if not item.references:
            return None
        known = None if self.options.input_file else item.reference_tokens
        tokens = best.tokens.tolist() if best and known is not None else None
        likelihood = None
        if best and self.options.score_reference:
            scores = best.token_scores
            likelihood = float(scores.sum(dtype="f8")), len(scores)
        return Pair(item.references, answer.line, known, tokens, likelihood)

    def write(self, parts: list[Any]) -> None:
        self.metrics.add([Pair(*part) for part in parts])
