"""Scores the output: by fairseq's `--scoring` metric, and by sacreBLEU's."""

import json
import unicodedata
from typing import Any, NamedTuple

import torch
from fairseq import scoring, tokenizer
from sacrebleu.metrics import BLEU, CHRF, TER

from fairseq_plugin.host.text import Text
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions

SCORED_AT_ONCE = 200  # a reference's n-grams take far more memory than its text


class Pair(NamedTuple):
    reference: str
    output: str
    reference_tokens: list[int] | None  # only a binarised reference has them
    output_tokens: list[int] | None


class Tally:
    """A sacreBLEU metric as running sums, so that no sentence is kept.

    Its public `corpus_score` holds every reference's n-grams at once, and chrF's results cannot be
    added up. So this calls the two private steps of that method, as its significance tests do.
    """

    def __init__(self, metric: Any):
        self.metric = metric
        self.sums: list[list[float]] = []

    def add(self, pairs: list[Pair]) -> None:
        for start in range(0, len(pairs), SCORED_AT_ONCE):
            references, outputs, _, _ = zip(*pairs[start : start + SCORED_AT_ONCE], strict=True)
            rows = self.metric._extract_corpus_statistics(outputs, [references])
            self.sums = [list(map(sum, zip(*self.sums, *rows, strict=True)))]

    def format(self, **how: Any) -> str:
        return self._result().format(signature=self.metric.get_signature().format(), **how)

    # The methods of fairseq's scorers, since the command's `main` returns one.
    def score(self) -> float:
        return self._result().score

    def result_string(self) -> str:
        return self._result().format()

    def _result(self) -> Any:
        return self.metric._aggregate_and_compute(self.sums)


class Quality:
    def __init__(
        self, cfg: Any, options: GenerationOptions, text: Text, is_binarised: bool = False
    ):
        self.name = getattr(cfg.scoring, "_name", cfg.scoring) or "bleu"
        self.sentences = self.tokenised = 0
        self.tallies: list[Tally] = []
        # Characters in fairseq's own manner are no setting of sacreBLEU's.
        is_signed = self.name == "sacrebleu" and not cfg.scoring.sacrebleu_char_level
        if is_signed:
            tokenize = str(cfg.scoring.sacrebleu_tokenizer)
            self.tallies.append(Tally(BLEU(cfg.scoring.sacrebleu_lowercase, True, tokenize)))
        elif options.sacrebleu:
            self.tallies.append(Tally(BLEU(force=True)))
        self.is_signed = is_signed
        self.scorer: Any
        # For binarised references, `main` returns fairseq's own scorer wherever it has that metric.
        if (is_signed and not is_binarised) or (options.sacrebleu and self.name == "bleu"):
            self.scorer = self.tallies[0]
        else:
            self.scorer = scoring.build_scorer(cfg.scoring, text.target_dictionary)
        self.tallies += [Tally(CHRF())] * options.chrf + [Tally(TER())] * options.ter

        self.scores_words = text.post_process is not None or text.replacements is not None
        self.scores_words |= bool(options.input_file or options.reference_file)
        self.needs_advice = bool(cfg.bpe) and not options.sacrebleu
        self.eos = text.target_dictionary.eos()
        # A copy: fairseq numbers new words by adding them to the models' own dictionary.
        self.word_numbers = dict(text.target_dictionary.indices)
        self.next_number = len(text.target_dictionary)

    def add(self, pairs: list[Pair]) -> None:
        self.sentences += len(pairs)
        for tally in self.tallies:
            tally.add(pairs)
        if any(map(_differs_in_accents, pairs)):
            warn("some references have accents apart from their letters (NFD), which lowers scores")
        if self.tallies:
            self._warn_of_tokens(pairs)
        if not isinstance(self.scorer, Tally):
            for pair in pairs:
                self._add_to_fairseqs(pair)

    def signed_lines(self) -> list[str]:
        return [tally.format() for tally in self.tallies]

    def summary(self) -> str:
        try:
            return self.scorer.result_string()
        except ZeroDivisionError:
            return "no score, since every output or every reference is empty"

    def scores(self) -> list[dict[str, Any]]:
        """sacreBLEU's are as its command prints them with `--width 4`."""
        if not self.sentences:
            return []
        scores = [json.loads(tally.format(width=4, is_json=True)) for tally in self.tallies]
        if self.is_signed or isinstance(self.scorer, Tally):
            return scores
        try:
            score = round(float(self.scorer.score()), 4)
        except (ZeroDivisionError, AttributeError):  # fairseq's chrF has only its text
            score = None
        name = "BLEU4" if self.name == "bleu" else self.name  # as fairseq's line calls it
        return [{"name": name, "score": score, "text": self.summary()}, *scores]

    def _add_to_fairseqs(self, pair: Pair) -> None:
        if hasattr(self.scorer, "add_string"):
            self.scorer.add_string(pair.reference, pair.output)
            return
        if self.needs_advice:
            unit = "space-separated words" if self.scores_words else "tokens"
            warn(f"BLEU is computed on {unit}: pass --sacrebleu for sacreBLEU's")
        reference, output = pair.reference_tokens, pair.output_tokens
        if self.scores_words:
            reference, output = self._numbered(pair.reference), self._numbered(pair.output)
        self.scorer.add(torch.IntTensor(reference), torch.IntTensor(output or [self.eos]))

    def _warn_of_tokens(self, pairs: list[Pair]) -> None:
        if any("@@ " in pair.output or "\u2581" in pair.output for pair in pairs):
            warn("sacreBLEU is scoring subwords: pass --bpe or --remove-bpe")
        self.tokenised += sum(pair.output.endswith(" .") for pair in pairs)
        if self.tokenised >= 100:  # sacreBLEU's own test, which would see a part at a time
            warn("sacreBLEU is scoring tokenised text: --tokenizer would detokenise it")

    def _numbered(self, line: str) -> list[int]:
        words = tokenizer.tokenize_line(line)
        for word in words:
            if word not in self.word_numbers:
                self.word_numbers[word] = self.next_number
                self.next_number += 1
        return [*map(self.word_numbers.__getitem__, words), self.eos]


def _differs_in_accents(pair: Pair) -> bool:
    if unicodedata.is_normalized("NFC", pair.reference):
        return False
    composed = set(unicodedata.normalize("NFC", pair.reference).split())
    return not composed.difference(pair.reference.split()).isdisjoint(pair.output.split())
