"""Metrics. Each keeps running sums, and gives a figure for the log, the report and a sweep."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from fairseq import scoring, tokenizer
from sacrebleu.metrics import BLEU, CHRF, TER
from sacrebleu.metrics.ter import TERScore

from fairseq_plugin.errors import as_usage_error
from fairseq_plugin.extras import require
from fairseq_plugin.formats import accents
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Detokenizer

SCORED_AT_ONCE = 200  # a reference's n-grams take far more memory than its text
ADDED = ("sacrebleu", "chrf", "chrf_plus_plus", "ter")  # Each adds a metric.
LANGUAGES = {"zho": "zh", "jpn": "ja", "kor": "ko"}  # NLLB's names, and sacreBLEU's


class Pair(NamedTuple):
    """An output and its references."""

    references: Sequence[str]
    output: str
    reference_tokens: list[int] | None = None  # only a binarised reference has them
    output_tokens: list[int] | None = None
    likelihood: Sequence[float] | None = None  # a scored reference's log-probability and length


class Metric:
    """`score` and `result_string` are named as in fairseq, whose `main` returns a scorer."""

    name: str

    def add(self, pairs: list[Pair]) -> None:
        raise NotImplementedError

    def score(self) -> float | None:
        raise NotImplementedError

    def result_string(self) -> str:
        raise NotImplementedError

    def as_json(self) -> dict[str, Any]:
        score = None if (exact := self.score()) is None else round(exact, 4)
        return {"name": self.name, "score": score, "text": self.result_string()}


class SacrebleuMetric(Metric):
    """One of sacreBLEU's, whose `corpus_score` would hold every reference's n-grams at once."""

    def __init__(self, metric: Any):
        self.metric, self.sums = metric, list[Any]()

    def add(self, pairs: list[Pair]) -> None:
        for start in range(0, len(pairs), SCORED_AT_ONCE):
            some = pairs[start : start + SCORED_AT_ONCE]
            references = list(zip(*(pair.references for pair in some), strict=True))
            rows = self._statistics([pair.output for pair in some], references)
            self.sums = list(map(sum, zip(*filter(None, [self.sums]), *rows, strict=True)))

    def score(self) -> float:
        return self._result().score

    def result_string(self) -> str:
        return self._result().format()

    def with_signature(self, **how: Any) -> str:
        return self._result().format(signature=self.metric.get_signature().format(), **how)

    def as_json(self) -> dict[str, Any]:
        return json.loads(self.with_signature(width=4, is_json=True))

    def _statistics(self, outputs: list[str], references: list[Any]) -> list[list[Any]]:
        raise NotImplementedError

    def _result(self) -> Any:
        raise NotImplementedError


class Bleu(SacrebleuMetric):
    def _statistics(self, outputs: list[str], references: list[Any]) -> list[list[Any]]:
        part = self.metric.corpus_score(outputs, references)
        return [[*part.counts, *part.totals, part.sys_len, part.ref_len]]

    def _result(self) -> Any:
        matches, totals, (length, wanted) = self.sums[:4], self.sums[4:8], self.sums[8:]
        return BLEU.compute_bleu(matches, totals, length, wanted, smooth_method="exp")


class Ter(SacrebleuMetric):
    def _statistics(self, outputs: list[str], references: list[Any]) -> list[list[Any]]:
        part = self.metric.corpus_score(outputs, references)
        return [[part.num_edits, part.ref_length]]

    def _result(self) -> Any:
        edits, length = self.sums
        return TERScore(100 * (edits / length if length else float(edits > 0)), edits, length)


class Chrf(SacrebleuMetric):
    """sacreBLEU's chrF. Its public result has no counts to add up, so private methods are used."""

    def _statistics(self, outputs: list[str], references: list[Any]) -> list[list[Any]]:
        return self.metric._extract_corpus_statistics(outputs, references)

    def _result(self) -> Any:
        return self.metric._aggregate_and_compute([self.sums])


class FairseqMetric(Metric):
    """The scorer that `--scoring` names."""

    def __init__(self, cfg: Any, options: GenerationOptions, detokenizer: Detokenizer):
        known, name = detokenizer.target_dictionary, scoring_name(cfg)
        self.name = "BLEU4" if name == "bleu" else name  # as fairseq's line calls it
        if name == "sacrebleu" and cfg.scoring.sacrebleu_tokenizer is None:
            cfg.scoring.sacrebleu_tokenizer = "13a"
        self.scorer = scoring.build_scorer(cfg.scoring, known)
        self.scores_words = detokenizer.subwords.post_process is not None
        self.scores_words |= detokenizer.replacements is not None
        self.scores_words |= bool(options.input_file or options.reference_files)
        self.needs_advice, self.eos = bool(cfg.bpe), known.eos()
        # A copy, since fairseq would number new words by adding them to the models' dictionary.
        self.word_numbers, self.next_number = dict(known.indices), len(known)

    def add(self, pairs: list[Pair]) -> None:
        for pair in pairs:
            if hasattr(self.scorer, "add_string"):
                self.scorer.add_string(pair.references[0], pair.output)
                continue
            if self.needs_advice:
                unit = "space-separated words" if self.scores_words else "tokens"
                warn(f"BLEU is computed on {unit}: pass --sacrebleu for sacreBLEU's")
            reference, output = pair.reference_tokens, pair.output_tokens
            if self.scores_words:
                reference, output = self._numbered(pair.references[0]), self._numbered(pair.output)
            self.scorer.add(torch.IntTensor(reference), torch.IntTensor(output or [self.eos]))

    def score(self) -> float | None:
        try:
            return float(self.scorer.score())
        except (ZeroDivisionError, AttributeError):  # fairseq's chrF has only its text
            return None

    def result_string(self) -> str:
        try:
            return self.scorer.result_string()
        except ZeroDivisionError:
            return "no score, since every output or every reference is empty"

    def _numbered(self, line: str) -> list[int]:
        words = tokenizer.tokenize_line(line)
        for word in words:
            if word not in self.word_numbers:
                self.word_numbers[word] = self.next_number
                self.next_number += 1
        return [*map(self.word_numbers.__getitem__, words), self.eos]


class ErrorRate(Metric):
    """The edit distance over the references' length, in the units that `split` gives."""

    def __init__(self, name: str, split: Callable[[str], Sequence[str]]):
        self.name, self.split = name, split
        self.distance = require("rapidfuzz.distance", "speech").Levenshtein.distance
        self.errors = self.total = 0

    def add(self, pairs: list[Pair]) -> None:
        for pair in pairs:
            reference = self.split(pair.references[0])
            self.errors += self.distance(reference, self.split(pair.output))
            self.total += len(reference)

    def score(self) -> float | None:
        return 100 * self.errors / self.total if self.total else None

    def result_string(self) -> str:
        rate = f"{self.score():.2f}" if self.total else "undefined"
        return f"{self.name} {rate} ({self.errors}/{self.total})"


class Perplexity(Metric):
    name = "perplexity"

    def __init__(self) -> None:
        self.log_probability, self.tokens = 0.0, 0

    def add(self, pairs: list[Pair]) -> None:
        for log_probability, length in filter(None, (pair.likelihood for pair in pairs)):
            self.log_probability += log_probability
            self.tokens += int(length)

    def score(self) -> float | None:
        loss = -self.log_probability / self.tokens if self.tokens else math.nan
        return math.exp(loss) if loss < 700 else None

    def result_string(self) -> str:
        score = "undefined" if self.score() is None else f"{self.score():.2f}"
        return f"Perplexity of the references: {score} ({self.tokens:,} tokens)"


class Metrics:
    """All of a job's metrics: the source's own, the main one of `--scoring`, and those added."""

    def __init__(
        self,
        cfg: Any,
        options: GenerationOptions,
        detokenizer: Detokenizer,
        own: Sequence[Metric] = (),
        has_main: bool = True,
        references: int = 0,  # for each line, from files
    ):
        name = scoring_name(cfg)
        self.sacrebleus: list[SacrebleuMetric] = []
        self.summarised: list[Metric] = list(own)
        self.last: list[Metric] = []
        if options.score_reference:  # the outputs are the references, so there is no BLEU
            self.last.append(Perplexity())
            if unused := options.changed(*ADDED) + ["--scoring"] * (name != "bleu"):
                warn(f"{', '.join(unused)}: no effect with --score-reference")
        else:
            # Characters in fairseq's own manner are no setting of sacreBLEU's.
            is_sacrebleu = name == "sacrebleu" and not cfg.scoring.sacrebleu_char_level
            if is_sacrebleu or options.sacrebleu or (references > 1 and name == "bleu"):
                self.sacrebleus.append(Bleu(_bleu(cfg, is_sacrebleu)))
            if is_sacrebleu or (self.sacrebleus and name == "bleu"):
                self.summarised.append(self.sacrebleus[0])
                if not (is_sacrebleu or options.sacrebleu):
                    notice("there are several references, so BLEU is sacreBLEU's")
            elif has_main:
                self.summarised.append(FairseqMetric(cfg, options, detokenizer))
                if references > 1:
                    warn(f"--scoring {name} reads only the first reference of each line")
            if options.chrf:
                self.sacrebleus.append(Chrf(CHRF()))
            if options.chrf_plus_plus:
                self.sacrebleus.append(Chrf(CHRF(word_order=2)))
            if options.ter:
                self.sacrebleus.append(Ter(TER()))
        self.all = list(dict.fromkeys([*self.summarised, *self.sacrebleus, *self.last]))
        self.sentences = self.tokenised = 0

    @property
    def scorer(self) -> Any:
        """The scorer that fairseq-generate's `main` returns."""
        main = next(reversed([*self.summarised, *self.last]), None)
        return getattr(main, "scorer", main)

    def add(self, pairs: list[Pair]) -> None:
        self.sentences += len(pairs)
        pairs = list(map(_composed, pairs))
        for metric in self.all:
            metric.add(pairs)
        if not self.sacrebleus:
            return
        if any("@@ " in pair.output or "\u2581" in pair.output for pair in pairs):
            warn("sacreBLEU is scoring subwords: pass --bpe or --remove-bpe")
        self.tokenised += sum(pair.output.endswith(" .") for pair in pairs)
        if self.tokenised >= 100:  # sacreBLEU's own test, which would see a part at a time
            warn("sacreBLEU is scoring tokenised text: --tokenizer would detokenise it")

    def lines(self, around_summary: Callable[[str], str]) -> list[str]:
        """Return the lines that end the log."""
        summary = ", ".join(metric.result_string() for metric in self.summarised)
        signed = [metric.with_signature() for metric in self.sacrebleus]
        around = [around_summary(summary)] if summary else []
        return [*signed, *around, *(each.result_string() for each in self.last)]

    def as_json(self) -> list[dict[str, Any]]:
        """Return the report's scores.

        sacreBLEU's are as its command prints them with `--width 4`.
        """
        return [metric.as_json() for metric in self.all] if self.sentences else []


def scoring_name(cfg: Any) -> str:
    return getattr(cfg.scoring, "_name", cfg.scoring) or "bleu"


def _bleu(cfg: Any, has_flags: bool) -> BLEU:
    """Build BLEU with the tokenizer that was asked for, or sacreBLEU's for the target language."""
    language = re.split("[-_]", getattr(cfg.task, "target_lang", None) or "")[0]
    tokenize = cfg.scoring.sacrebleu_tokenizer if has_flags else None  # None unless it was given
    lowercase = has_flags and cfg.scoring.sacrebleu_lowercase
    with as_usage_error("cannot set up sacreBLEU"):
        return BLEU(
            lowercase, True, tokenize and str(tokenize), trg_lang=LANGUAGES.get(language, language)
        )


def _composed(pair: Pair) -> Pair:
    references = list(map(accents.composed, pair.references))
    return pair._replace(references=references, output=accents.composed(pair.output))
