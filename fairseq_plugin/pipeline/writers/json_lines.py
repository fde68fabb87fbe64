"""JSON Lines. The Python API's results have the same keys."""

import math
from typing import Any

from fairseq_plugin.formats.records import Record, as_line
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.writers.text import OutputFile
from fairseq_plugin.search.hypothesis import Hypothesis

SIGNALS = ("error", "finish_reason")  # These keys mean something by being there at all.


class JsonWriter(OutputFile):
    def render(self, answer: Answer) -> str:
        return as_line(record_of(answer, self.options))


def record_of(answer: Answer, options: GenerationOptions) -> Record:
    return with_given_keys(answer.item, own_keys(answer, options))


def own_keys(answer: Answer, options: GenerationOptions) -> Record:
    """Return the keys that decoding gives a line."""
    hypotheses = answer.hypotheses
    ours: Record = {"translation": answer.output, "score": None}
    if hypotheses:
        ours = _described(answer, hypotheses[0], answer.output, options)
    elif answer.item.error:
        ours["error"] = answer.item.error
    if options.nbest > 1:
        best = hypotheses[: options.nbest]
        ours["nbest"] = [_described(answer, each, answer.text(each), options) for each in best]
    return ours


def with_given_keys(item: Item, ours: Record) -> Record:
    """Add the input's keys. One that has a name of ours gets `input_` before it."""
    record, given = {"id": item.number, **ours}, item.given_keys or item.record
    for key, value in given.items():
        if key in ours or key in SIGNALS:
            while key in given:
                key = f"input_{key}"
        record[key] = value
    return record


def _described(
    answer: Answer, hypothesis: Hypothesis, output: str, options: GenerationOptions
) -> Record:
    known = answer.detokenizer.target_dictionary
    record = {"translation": output, "score": _base_two(float(hypothesis.score))}
    if hypothesis.is_cut:
        record["finish_reason"] = "length"
    for number, factors in enumerate(answer.factors(hypothesis, decoded=True), 1):
        record[f"factor{number}"] = " ".join(factors)
    if options.token_scores:
        record["tokens"] = [known[token] for token in hypothesis.tokens.tolist()]
        record["token_scores"] = list(map(_base_two, hypothesis.token_scores.tolist()))
    if options.print_alignment:
        record["alignment"] = _alignment(hypothesis.alignment, options.print_alignment)
    if options.print_step:
        record["steps"] = hypothesis.step_count
    if options.retain_iter_history:
        record["history"] = [known.string(each) for each in hypothesis.history]
    return record


def _base_two(score: float) -> Any:
    """Convert a score as fairseq's lines do. JSON has no infinity."""
    return round(score / math.log(2), 6) if math.isfinite(score) else None


def _alignment(alignment: Any, kind: str) -> Any:
    if alignment is None:
        warn("--print-alignment: this generator gives none")
        return None
    return [list(map(float if kind == "soft" else int, each)) for each in alignment]
