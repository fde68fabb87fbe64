"""Feeds fairseq's `--scoring` metric."""

from typing import Any

import torch
from fairseq import scoring, tokenizer

from fairseq_plugin.host.text import Text
from fairseq_plugin.notices import warn


class Quality:
    def __init__(self, cfg: Any, text: Text):
        self.scorer = scoring.build_scorer(cfg.scoring, text.target_dictionary)
        self.sentences = 0
        self.scores_words = text.post_process is not None or text.replacements is not None
        self.eos = text.target_dictionary.eos()
        # A copy: fairseq numbers new words by adding them to the models' own dictionary.
        self.word_numbers = dict(text.target_dictionary.indices)
        self.next_number = len(text.target_dictionary)
        if not hasattr(self.scorer, "add_string") and (cfg.generation.sacrebleu or cfg.bpe):
            unit = "space-separated words" if self.scores_words else "tokens"
            warn(f"BLEU is computed on {unit}: pass --scoring sacrebleu for sacreBLEU's")

    def add(
        self, reference: str, reference_tokens: list[int], output: str, output_tokens: list[int]
    ) -> None:
        self.sentences += 1
        if hasattr(self.scorer, "add_string"):
            self.scorer.add_string(reference, output)
            return
        if self.scores_words:
            reference_tokens, output_tokens = self._numbered(reference), self._numbered(output)
        self.scorer.add(torch.IntTensor(reference_tokens), torch.IntTensor(output_tokens))

    def summary(self) -> str:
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
