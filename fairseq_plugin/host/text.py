"""From tokens to the strings that fairseq prints and scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq import tokenizer
from fairseq.data import Dictionary, data_utils

from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import alignment
from fairseq_plugin.generators.reranking import BayesRiskReranker

# What argparse stores for a bare --replace-unk.
NO_REPLACEMENT_FILE = ("", "@@ ")


@dataclass(frozen=True)
class Source:
    tokens: np.ndarray | None  # as in the batch, padding included; None for speech
    words: str | None = None  # the text that the tokens were looked up from, where it is known


class Text:
    def __init__(self, cfg: Any, task: Any, generator: Any):
        try:
            self.source_dictionary: Any = getattr(task, "source_dictionary", None)
        except NotImplementedError:
            self.source_dictionary = None
        self.target_dictionary = task.target_dictionary
        self.pad = self.target_dictionary.pad()
        self.post_process = cfg.common_eval.post_process
        self.tokenizer = task.build_tokenizer(cfg.tokenizer)
        self.bpe = task.build_bpe(cfg.bpe)
        stripped = getattr(generator, "symbols_to_strip_from_output", None)
        self.stripped = {generator.eos} if stripped is None else stripped
        self.replacements = _read_replacements(cfg.generation.replace_unk)
        # Only these know how to undo an encoding such as GPT-2's, whose tokens are numbers.
        reranker = getattr(generator, "reranker", None)
        if isinstance(reranker, BayesRiskReranker) and (self.bpe or self.post_process):
            reranker.as_text = lambda tokens: self.decode(self.target(tokens))

    def encode(self, line: str) -> str:
        for step in (self.tokenizer, self.bpe):
            line = line if step is None else step.encode(line)
        return line

    def decode(self, line: str) -> str:
        for step in (self.bpe, self.tokenizer):
            line = line if step is None else step.decode(line)
        return line

    def source(self, source: Source) -> str | None:
        if self.source_dictionary is None or source.tokens is None:
            return None
        tokens = source.tokens[source.tokens != self.pad].tolist()
        return _string(self.source_dictionary, tokens, self.post_process)

    def target(self, tokens: list[int], escape_unk: bool = False) -> str:
        return _string(
            self.target_dictionary,
            tokens,
            self.post_process,
            escape_unk=escape_unk,
            extra_symbols_to_ignore=self.stripped,
        )

    def hypothesis(self, hypothesis: dict[str, Any], source: Source) -> str:
        tokens = hypothesis["tokens"].tolist()
        if self.replacements is None or self.target_dictionary.unk() not in tokens:
            return self.target(tokens)
        return data_utils.post_process(self._without_unks(hypothesis, source), self.post_process)

    def _without_unks(self, hypothesis: dict[str, Any], source: Source) -> str:
        """Each `<unk>` becomes the source word that it attends to most, or that word's entry."""
        attention, known = hypothesis.get("attention"), self.source_dictionary
        if source.tokens is None or attention is None or not attention.numel():
            raise UsageError("--replace-unk needs a text model that reports its attention")
        assert self.replacements is not None
        unknown = (
            word
            for word in tokenizer.tokenize_line(source.words or "")
            if known.index(word) == known.unk()
        )
        unprinted = (known.bos(), self.pad, known.eos())
        source_words = [
            next(unknown, known.unk_word) if token == known.unk() else known[token]
            for token in source.tokens.tolist()
            if token not in unprinted
        ]
        tokens = hypothesis["tokens"].cpu().numpy()
        pairs = alignment.hard(attention.float().cpu().numpy(), source.tokens, tokens, unprinted)
        aligned = {position: source_words[index] for index, position in pairs}
        words = []
        for position, token in enumerate(tokens[~np.isin(tokens, unprinted)].tolist()):
            if token == self.target_dictionary.unk() and position in aligned:
                words.append(self.replacements.get(aligned[position], aligned[position]))
            elif token not in self.stripped:
                words.append(self.target_dictionary[token])
        return " ".join(words)


def _string(dictionary: Any, tokens: list[int], *args: Any, **kwargs: Any) -> str:
    # fairseq's own method is faster on a list, but a subclass's may need a tensor.
    is_plain = type(dictionary).string is Dictionary.string
    return dictionary.string(tokens if is_plain else torch.IntTensor(tokens), *args, **kwargs)


def _read_replacements(path: str | None) -> dict[str, str] | None:
    if path is None:
        return None
    if path in NO_REPLACEMENT_FILE:
        return {}
    replacements = {}
    with open(path, encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            columns = line.split()
            if len(columns) == 1:
                raise UsageError(f"{path}, line {number}: expected a word and its replacement")
            if columns:
                replacements[columns[0]] = columns[1]
    return replacements
