"""A hypothesis as fairseq's `H-`, `D-`, `P-`, `A-`, `I-` and `E-` lines. Scores are in base 2."""

import math
from collections.abc import Iterator
from typing import Any

from fairseq_plugin.host.text import Source, Text
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions


def hypothesis_lines(
    number: int,
    hypotheses: list[dict[str, Any]],
    source: Source,
    text: Text,
    options: GenerationOptions,
) -> Iterator[str]:
    for hypothesis in hypotheses[: options.nbest]:
        words = text.hypothesis(hypothesis, source)
        score = float(hypothesis["score"] / math.log(2))
        token_scores = (hypothesis["positional_scores"] / math.log(2)).tolist()
        yield f"H-{number}\t{score}\t{text.with_factors(words, hypothesis, source)}\n"
        yield f"D-{number}\t{score}\t{text.decode(words)}\n"
        yield f"P-{number}\t{' '.join(f'{each:.4f}' for each in token_scores)}\n"
        if options.print_alignment:
            yield f"A-{number}\t{_alignment(hypothesis['alignment'], options.print_alignment)}\n"
        if options.print_step:
            yield f"I-{number}\t{hypothesis.get('steps', len(hypothesis['tokens']))}\n"
        if options.retain_iter_history:
            for step, earlier in enumerate(hypothesis.get("history", ())):
                yield f"E-{number}_{step}\t{text.target_dictionary.string(earlier['tokens'])}\n"


def _alignment(alignment: Any, kind: str) -> str:
    if alignment is None:
        warn("--print-alignment: this generator gives none, so the A- lines are empty")
        return ""
    if kind == "soft":
        return " ".join(",".join(weights) for weights in alignment)
    return " ".join(f"{source}-{target}" for source, target in alignment)
