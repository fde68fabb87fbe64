"""Decodes a batch, and puts each sentence's result in the forms that are written and scored."""

import math
from typing import Any, NamedTuple

import torch

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.records import Record, as_line
from fairseq_plugin.host.job.batches import Batch, Row
from fairseq_plugin.host.job.plots import AttentionPlots
from fairseq_plugin.host.log_lines import hypothesis_lines
from fairseq_plugin.host.quality import Pair
from fairseq_plugin.host.text import Source, Text
from fairseq_plugin.host.translator import Translator
from fairseq_plugin.notices import warn

Hypothesis = dict[str, Any]


class Answer(NamedTuple):
    number: int
    line: str  # of the output
    pair: Pair | None
    tokens: int = 0
    log: str = ""  # fairseq's lines


class Answerer:
    def __init__(self, translator: Translator, text: Text, *, from_text: bool, logs: bool):
        self.translator, self.text, self.from_text, self.logs = translator, text, from_text, logs
        self.options = options = translator.options
        self.writes_json = options.writes_lines and options.writes_json
        self.writes_text = (from_text or options.writes_lines) and not self.writes_json
        folder = options.plot_attention
        self.plots = None if folder is None else AttentionPlots(folder, text)

    def answer(self, batch: Batch) -> list[Answer]:
        rows, sample = batch
        if sample is None:
            return [self._answer(row, [], Source(None)) for row in rows]
        if self.options.constraints and not self.from_text and sample.get("constraints") is None:
            raise UsageError(
                "--constraints reads phrases from fairseq-interactive's input, or --input-file"
            )
        sources: Any = sample["net_input"].get("src_tokens")
        has_tokens = sources is not None and not sources.is_floating_point()
        sources = sources.numpy() if has_tokens else [None] * len(rows)
        results = self.translator.translate(sample, _prefix(sample, self.options.prefix_size))
        return [
            self._answer(row, hypotheses, Source(tokens, row.words, self.from_text))
            for row, hypotheses, tokens in zip(rows, results, sources, strict=True)
        ]

    def _answer(self, row: Row, hypotheses: list[Hypothesis], source: Source) -> Answer:
        text, output, tokens, line = self.text, "", [], ""
        if hypotheses:
            best = hypotheses[0]
            output, tokens = text.decode(text.hypothesis(best, source)), best["tokens"].tolist()
            if self.writes_text and ("\n" in output or "\r" in output):
                output = " ".join(output.splitlines())  # a byte-level BPE can write them
            line = text.with_factors(output, best, source, decoded=True)
            if self.plots is not None:
                self.plots.draw(row, best, source)
        if self.writes_json:
            line = as_line(self._record(row, hypotheses, source, output))
        pair = None
        if row.reference is not None:
            known = None if self.from_text else row.reference_tokens
            pair = Pair(row.reference, output, known, None if known is None else tokens)
        log = self._log(row, hypotheses, source) if self.logs else ""
        return Answer(row.number, line, pair, len(tokens), log)

    def _log(self, row: Row, hypotheses: list[Hypothesis], source: Source) -> str:
        words = self.text.source(source) if row.words is None else row.words
        lines = [] if words is None else [f"S-{row.number}\t{self.text.decode(words)}\n"]
        if row.reference is not None:
            lines.append(f"T-{row.number}\t{row.reference}\n")
        lines += hypothesis_lines(row.number, hypotheses, source, self.text, self.options)
        return "".join(lines) if hypotheses else ""

    def _record(
        self, row: Row, hypotheses: list[Hypothesis], source: Source, output: str
    ) -> Record:
        ours: Record = {"translation": "", "score": None}
        if hypotheses:
            ours = self._described(hypotheses[0], source, output)
        elif row.error:
            ours["error"] = row.error
        if self.options.nbest > 1:
            ours["nbest"] = [
                self._described(each, source, self.text.decode(self.text.hypothesis(each, source)))
                for each in hypotheses[: self.options.nbest]
                if "error" not in each
            ]
        for key in ours.keys() & row.record.keys():
            warn(f"the output's \"{key}\" takes the place of the input's")
        return {"id": row.number, **ours, **row.record, **ours}

    def _described(self, hypothesis: Hypothesis, source: Source, output: str) -> Record:
        if "error" in hypothesis:
            return {"translation": "", "score": None, "error": hypothesis["error"]}
        options, text = self.options, self.text
        record = {"translation": output, "score": _base_two(float(hypothesis["score"]))}
        for number, factors in enumerate(text.factors(hypothesis, source, decoded=True), 1):
            record[f"factor{number}"] = " ".join(factors)
        if options.token_scores:
            record["tokens"] = [text.target_dictionary[n] for n in hypothesis["tokens"].tolist()]
            record["token_scores"] = list(map(_base_two, hypothesis["positional_scores"].tolist()))
        if options.print_alignment:
            record["alignment"] = _alignment(hypothesis["alignment"], options.print_alignment)
        if options.print_step:
            record["steps"] = int(hypothesis.get("steps", len(hypothesis["tokens"])))
        if options.retain_iter_history:
            drafts = hypothesis.get("history", ())
            record["history"] = [text.target_dictionary.string(each["tokens"]) for each in drafts]
        return record


def _prefix(sample: dict[str, Any], size: int) -> torch.Tensor | None:
    if size and sample.get("target") is None:
        raise UsageError("--prefix-size takes its tokens from the references, and there are none")
    return sample["target"][:, :size] if size else None


def _base_two(score: float) -> Any:
    """As fairseq prints it. JSON has no infinity."""
    return round(score / math.log(2), 6) if math.isfinite(score) else None


def _alignment(alignment: Any, kind: str) -> Any:
    if alignment is None:
        warn("--print-alignment: this generator gives none")
        return None
    return [list(map(float if kind == "soft" else int, each)) for each in alignment]
