"""fairseq's `S-`, `T-`, `H-`, `D-`, `P-` and other lines. Their scores are in base 2."""

import math
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from fairseq_plugin.formats.atomic import writing
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers import Writer

LOG_2 = np.float32(math.log(2))  # fairseq divides in fp32, which shows in the last digits.


class LogWriter(Writer):
    """The lines of fairseq-generate."""

    name = "log"

    def __init__(self, options: GenerationOptions, log: TextIO):
        self.options, self.log = options, log

    def render(self, answer: Answer) -> str | None:
        item, detokenizer = answer.item, answer.detokenizer
        if not (answer.hypotheses or (answer.has_failed and item.inputs is not None)):
            return None
        label, source = item.label or item.number, item.text or self._source(answer)
        lines = [] if source is None else [f"S-{label}\t{detokenizer.decode(source)}\n"]
        lines += [f"T-{label}\t{reference}\n" for reference in item.references[:1]]
        return "".join([*lines, *self._hypotheses(answer, label)])

    def write(self, parts: list[str]) -> None:
        write_log(self.log, "".join(parts))

    def _source(self, answer: Answer) -> str | None:
        if answer.item.source is None or answer.detokenizer.source_dictionary is None:
            return None
        return answer.detokenizer.source(answer.item.source)

    def _hypotheses(self, answer: Answer, label: int | str) -> Iterator[str]:
        options, detokenizer = self.options, answer.detokenizer
        if not answer.hypotheses:  # Scripts count the lines, and clients wait for them.
            score = -math.inf if answer.item.error else 0.0
            empty = f"H-{label}\t{score}\t\nD-{label}\t{score}\t\nP-{label}\t{score:.4f}\n"
            empty += f"A-{label}\t\n" * bool(options.print_alignment)
            yield empty * min(options.nbest, options.beam)
        for hypothesis in answer.hypotheses[: options.nbest]:
            words = answer.words(hypothesis)
            score = float(np.float32(hypothesis.score) / LOG_2)
            token_scores = (hypothesis.token_scores / LOG_2).tolist()
            yield f"H-{label}\t{score}\t{answer.with_factors(words, hypothesis)}\n"
            yield f"D-{label}\t{score}\t{hypothesis.output or detokenizer.subwords.decode(words)}\n"
            yield f"P-{label}\t{' '.join([f'{each:.4f}' for each in token_scores])}\n"
            if options.print_alignment:
                yield f"A-{label}\t{_alignment(hypothesis.alignment, options.print_alignment)}\n"
            if options.print_step:
                yield f"I-{label}\t{hypothesis.step_count}\n"
            if options.retain_iter_history:
                for step, draft in enumerate(hypothesis.history):
                    yield f"E-{label}_{step}\t{detokenizer.target_dictionary.string(draft)}\n"


class InteractiveWriter(LogWriter):
    """The lines of fairseq-interactive. A blank or bad line gets them too."""

    def render(self, answer: Answer) -> str | None:
        item, number, lines = answer.item, answer.item.number, []
        if item.is_skipped:
            return None
        if answer.detokenizer.source_dictionary is not None:
            lines.append(f"S-{number}\t{self._source(answer) or ''}\n")
            lines.append(f"W-{number}\t{item.seconds:.3f}\tseconds\n")
        lines += (f"C-{number}\t{answer.detokenizer.target(each)}\n" for each in item.phrases)
        return "".join([*lines, *self._hypotheses(answer, number)])


def write_log(log: TextIO, text: str) -> None:
    with writing("the log"):
        log.write(text)
        log.flush()


def _alignment(alignment: Any, kind: str) -> str:
    if alignment is None:
        warn("--print-alignment: this generator gives none, so the A- lines are empty")
        return ""
    if kind == "soft":
        return " ".join(",".join(weights) for weights in alignment)
    return " ".join(f"{source}-{target}" for source, target in alignment)
