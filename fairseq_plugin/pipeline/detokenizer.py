"""From a hypothesis's tokens to the strings that are printed and scored."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq import tokenizer
from fairseq.data import Dictionary, data_utils

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.accents import composed
from fairseq_plugin.formats.lines import numbered_lines
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.text import alignment
from fairseq_plugin.text.lines import find_prefix

NO_REPLACEMENT_FILE = ("", "@@ ")  # what argparse stores for a bare --replace-unk


class Detokenizer:
    def __init__(self, inference: Inference):
        task, generator = inference.loaded.task, inference.generator
        try:
            self.source_dictionary: Any = getattr(task, "source_dictionary", None)
        except NotImplementedError:
            self.source_dictionary = None
        self.target_dictionary = task.target_dictionary
        self.pad = self.target_dictionary.pad()
        self.subwords = inference.subwords
        stripped = getattr(generator, "symbols_to_strip_from_output", None)
        self.stripped = {getattr(generator, "eos", None)} if stripped is None else stripped
        self.replacements = _read_replacements(inference.options.replace_unk)
        self.tidies_spaces = False  # letters can spell several spaces in a row

    def source(self, padded: Sequence[int]) -> str:
        tokens = [token for token in padded if token != self.pad]
        return _string(self.source_dictionary, tokens, self.subwords.post_process)

    def target(self, tokens: list[int], escape_unk: bool = False) -> str:
        removal = self.subwords.post_process
        return _string(self.target_dictionary, tokens, removal, escape_unk, self.stripped)

    def decode(self, line: str) -> str:
        line = self.subwords.decode(line)
        return " ".join(line.split()) if self.tidies_spaces else line


class Answer:
    """An item and its hypotheses, best first. It has none if it was blank, skipped or bad."""

    __slots__ = ("_output", "detokenizer", "has_failed", "hypotheses", "item")

    def __init__(self, item: Item, detokenizer: Detokenizer):
        self.item, self.hypotheses, self.detokenizer = item, item.hypotheses, detokenizer
        self.has_failed = item.error is not None and not item.is_skipped
        self._output = item.given_output

    @property
    def output(self) -> str:
        """The best hypothesis, detokenised."""
        if self._output is None:
            self._output = self.text(self.hypotheses[0]) if self.hypotheses else ""
        return self._output

    @property
    def line(self) -> str:
        """The output without the line breaks that a byte-level BPE can write."""
        output = self.output
        return " ".join(output.splitlines()) if "\n" in output or "\r" in output else output

    def text(self, hypothesis: Hypothesis) -> str:
        return hypothesis.output or self.detokenizer.decode(self.words(hypothesis))

    def words(self, hypothesis: Hypothesis) -> str:
        """Return the hypothesis as on an `H-` line, before `--bpe` and `--tokenizer` are undone."""
        if hypothesis.text is not None:
            return hypothesis.text
        detokenizer, tokens = self.detokenizer, hypothesis.tokens.tolist()
        if detokenizer.replacements is None and not self.item.hidden_prefix:
            return detokenizer.target(tokens)
        return self._joined(self._pieces(hypothesis))

    def factors(self, hypothesis: Hypothesis, decoded: bool = False) -> list[list[str]]:
        """Return each factor's value for each word, which is that of the word's first subword."""
        if not (streams := hypothesis.factor_symbols):
            return []
        # A path of Caffe2's search may go on after an EOS, which has no factors.
        is_word = (hypothesis.tokens != self.detokenizer.target_dictionary.eos()).tolist()
        pieces = list(itertools.compress(self._pieces(hypothesis), is_word))
        firsts = list[int]()
        for position in range(len(streams[0])):
            line = self._joined(pieces[: position + 1])
            words = (self.detokenizer.decode(line) if decoded else line).split()
            firsts = (firsts + [position] * len(words))[: len(words)]
        return [[stream[position] for position in firsts] for stream in streams]

    def with_factors(self, line: str, hypothesis: Hypothesis, decoded: bool = False) -> str:
        if not (streams := self.factors(hypothesis, decoded)):
            return line
        return " ".join(map("|".join, zip(line.split(), *streams, strict=True)))

    def _joined(self, pieces: list[str]) -> str:
        removal = self.detokenizer.subwords.post_process
        return data_utils.post_process(" ".join(filter(None, pieces)), removal)

    def _pieces(self, hypothesis: Hypothesis) -> list[str]:
        """Return each token's text. A language tag's is empty."""
        detokenizer, tokens = self.detokenizer, hypothesis.tokens.tolist()
        known, replacements = detokenizer.target_dictionary, detokenizer.replacements
        hidden = {known.bos(), known.pad(), known.eos(), *detokenizer.stripped}
        pieces = ["" if token in hidden else known[token] for token in tokens]
        if replacements is not None and known.unk() in tokens:
            for position, word in self._aligned_words(hypothesis):
                if tokens[position] == known.unk():
                    pieces[position] = replacements.get(composed(word), word)
        for position in find_prefix(tokens, list(self.item.hidden_prefix)):
            pieces[position] = ""
        return pieces

    def _aligned_words(self, hypothesis: Hypothesis) -> list[tuple[int, str]]:
        """Return each target position, with the source word that it attends to most."""
        attention, known = hypothesis.attention, self.detokenizer.source_dictionary
        if (source := self.item.source) is None or attention is None:
            raise UsageError("--replace-unk needs a text model that reports its attention")
        unprinted = (known.bos(), known.pad(), known.eos())
        # In text, though not in a binarised subset, a literal `</s>` became an unknown token.
        is_text = isinstance(self.item.inputs, list)
        lost = (known.unk(), *unprinted) if is_text else (known.unk(),)
        words = tokenizer.tokenize_line(self.item.text or "")
        unknown = (word for word in words if known.index(word) in lost)
        source_words = [
            next(unknown, known.unk_word) if token == known.unk() else known[token]
            for token in source
            if token not in unprinted
        ]
        tokens = hypothesis.tokens
        pairs = alignment.hard(attention, np.asarray(source), tokens, unprinted)
        positions = np.flatnonzero(~np.isin(tokens, unprinted)).tolist()
        return [(positions[word], source_words[index]) for index, word in pairs]


def _string(
    dictionary: Any, tokens: list[int], removal: Any, escape_unk: bool = False, stripped: Any = ()
) -> str:
    if type(dictionary) is Dictionary and not (escape_unk and dictionary.unk_index in tokens):
        symbols = dictionary.symbols
        hidden = {dictionary.bos_index, dictionary.eos_index, *stripped}
        if max(tokens, default=0) < len(symbols):  # the usual case, at a tenth of fairseq's cost
            line = " ".join([symbols[token] for token in tokens if token not in hidden])
            return data_utils.post_process(line, removal)
    return dictionary.string(
        torch.IntTensor(tokens), removal, escape_unk=escape_unk, extra_symbols_to_ignore=stripped
    )


def _read_replacements(path: str | None) -> dict[str, str] | None:
    if path is None:
        return None
    replacements = {}
    for number, line in () if path in NO_REPLACEMENT_FILE else numbered_lines(path):
        columns = line.split()
        if len(columns) == 1:
            raise UsageError(f"{path}, line {number}: expected a word and its replacement")
        if columns:
            replacements[composed(columns[0])] = composed(columns[1])
    return replacements
