"""What the files of a guided search say, in the numbers of a task's dictionaries."""

import array
import copy
import itertools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal, Protocol

import numpy as np
from fairseq.tasks.language_modeling import LanguageModelingTask

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.accents import spelt_as_in
from fairseq_plugin.formats.lexicons import read_lexicon
from fairseq_plugin.formats.lines import place
from fairseq_plugin.formats.versions import version_of
from fairseq_plugin.formats.word_lists import read_phrases, read_rewards
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.search.output_trie import OutputTrie
from fairseq_plugin.search.phrase_index import END, START, PhraseIndex, Speller, Words
from fairseq_plugin.search.request import Phrase

logger = logging.getLogger(__name__)

LONGEST_PHRASE = 1000  # characters
MOST_WORDS_IN_PHRASE = 50
LONGEST_ALLOWED_OUTPUT = 10_000  # characters
NAMED_FILE = re.compile(r"([\w.-]+)=(.+)")


class Encoding(Protocol):
    """How a caller's text becomes the target's subwords."""

    @property
    def space(self) -> str:
        """The text to put before a phrase so that it is encoded as in the middle of a line."""

    def encode_target(self, line: str) -> str: ...


def constraints_of(
    task: Any, options: GenerationOptions, eos: int, stripped: Iterable[int], encoding: Encoding
) -> "Constraints":
    """Read the files of a guided search.

    The result is kept on the task while the files stay the same, since the hub asks on every call.
    """
    lexicons = lexicon_paths(options.shortlist)
    paths = [options.avoid_list, options.allowed_outputs, options.word_rewards, *lexicons.values()]
    versions = [version_of(path) for path in paths if path]
    size = len(task.target_dictionary)
    key = (paths, versions, lexicons, options.shortlist_topk, eos, sorted(stripped), size, encoding)
    kept_key, constraints = vars(task).get("_constraints", (None, None))
    if kept_key != key:
        constraints = Constraints(task, options, eos, stripped, encoding)
        task._constraints = key, constraints
    return constraints


def lexicon_paths(given: Any) -> dict[str | None, str]:
    """Return the files of `--shortlist` by name. An unnamed one serves lines that name none."""
    if isinstance(given, str | os.PathLike):
        given = [str(given)] if os.path.exists(given) else str(given).split(",")
    elif hasattr(given, "items"):
        return {name: str(path) for name, path in given.items()}
    paths: dict[str | None, str] = {}
    for entry in map(str, given or ()):
        named = None if os.path.exists(entry) else NAMED_FILE.fullmatch(entry.strip())
        name, path = named.groups() if named else (None, entry.strip())
        if paths.setdefault(name, path) != path:
            raise UsageError(f"--shortlist has two files {f'named {name}' if name else 'unnamed'}")
    return paths


class Constraints:
    def __init__(
        self,
        task: Any,
        options: GenerationOptions,
        eos: int,
        stripped: Iterable[int],
        encoding: Encoding,
    ):
        self.dictionary = dictionary = task.target_dictionary
        self.ends = list(dict.fromkeys([eos, dictionary.eos()]))
        self.unprinted = {dictionary.bos(), *stripped} - {*self.ends}
        self.encoding = encoding
        self.speller = Speller(dictionary.indices, self.ends, self.unprinted)
        self.continuing_tokens = tuple(self.speller.inner.values())
        self._form = _unicode_form(dictionary.symbols)
        self.avoid_list = self._avoid_list(options.avoid_list) if options.avoid_list else None
        self.rewards = self._rewards(options.word_rewards) if options.word_rewards else ()
        self.allowed_outputs = None
        if path := options.allowed_outputs:  # a language model's output goes on from its prompt
            self.allowed_outputs = self._output_trie(path, isinstance(task, LanguageModelingTask))
        special = [dictionary.pad(), dictionary.unk(), *self.ends, *self.unprinted]
        self.shortlists = {
            name: Shortlister(path, options.shortlist_topk, task, special)
            for name, path in lexicon_paths(options.shortlist).items()
        }

    def with_encoding(self, encoding: Encoding | None) -> "Constraints":
        """Return these, for a sample whose phrases are encoded unlike the files' lines."""
        if encoding is None:
            return self
        changed = copy.copy(self)
        changed.encoding = encoding
        return changed

    def _avoid_list(self, path: str) -> PhraseIndex | None:
        lines: dict[Words, int] = {}
        for number, text in read_phrases(path):
            try:
                for words in self.forms(text):
                    lines.setdefault(words, number)
            except UsageError as error:
                raise UsageError(f"{place(path, number)}: {error}") from None
        index = PhraseIndex(lines, self.speller)
        if unspelt := index.unspelt:
            warn(
                f"{place(path, lines[unspelt[0]])}: {' '.join(unspelt[0])!r} has an "
                f"unknown word, so it cannot appear anyway ({len(unspelt)} such phrases)"
            )
        return index or None

    def _output_trie(self, path: str, within_line: bool) -> OutputTrie:
        """Read `--allowed-outputs`. Were a line left out, another would win in its place."""
        known, unk = self.dictionary.indices, itertools.repeat(self.dictionary.unk())
        tokens, lengths, ending = array.array("i"), array.array("q"), self.ends[::-1]
        space, unspelt, problem = self.encoding.space * within_line, 0, ""
        for number, text in read_phrases(path):
            if len(text) > LONGEST_ALLOWED_OUTPUT:
                limit = f"{LONGEST_ALLOWED_OUTPUT:,} characters"
                raise UsageError(f"{place(path, number)}: an output is longer than {limit}")
            line = list(map(known.get, self._encode(space + text), unk))
            if min(line, default=0) < self.dictionary.nspecial:
                logger.debug(cause := f"{place(path, number)}: {text[:80]!r} has an unknown word")
                problem, unspelt = problem or cause, unspelt + 1
            else:
                tokens.extend(line + ending)
                lengths.append(len(line) + len(ending))
        if unspelt:
            others = f" (LOGLEVEL=DEBUG lists all {unspelt:,} such lines)" * (unspelt > 1)
            raise UsageError(f"{problem}, so it cannot be an output{others}")
        if not lengths:
            raise UsageError(f"{path} is empty")
        return OutputTrie(np.asarray(tokens), np.asarray(lengths), len(self.dictionary))

    def forms(self, text: str) -> list[Words]:
        """Return a phrase to avoid, with its anchors. GPT-2 spells it apart at a line's start."""
        given = text.split()
        first, last = given[:1] == [START], given[-1:] == [END]
        if len(text) > LONGEST_PHRASE or len(given) > MOST_WORDS_IN_PHRASE:
            limits = f"{MOST_WORDS_IN_PHRASE} words or {LONGEST_PHRASE} characters"
            raise UsageError(f"a phrase to avoid is longer than {limits}")
        middle = " ".join(given[first : len(given) - last])
        encoded = [self._encode(middle)]
        if self.encoding.space and middle and not first:
            encoded.append(self._encode(self.encoding.space + middle))
        forms = (self.speller.words(each) for each in encoded)
        return [
            (*[START] * first, *words, *[END] * last) for words in forms if words or first or last
        ]

    def tokens(self, text: str, role: str, within_line: bool) -> Phrase:
        pieces = (
            self._encode(self.encoding.space * within_line + text.strip()) if text.strip() else []
        )
        tokens = tuple(map(self.dictionary.index, pieces))
        for piece, token in zip(pieces, tokens, strict=True):
            if token < self.dictionary.nspecial:
                raise UsageError(f"{role} {text[:80]!r} has the unknown word {piece[:80]!r}")
        return tokens

    def _encode(self, text: str) -> list[str]:
        """Return the text's subwords, with its accents composed as the dictionary's are."""
        return self.encoding.encode_target(self._in_dictionary_form(text)).split()

    def _in_dictionary_form(self, text: str) -> str:
        return (
            text
            if text.isascii() or text in self.dictionary
            else unicodedata.normalize(self._form, text)
        )

    def shortlister(self, name: Any) -> "Shortlister | None":
        if name is None and len(self.shortlists) <= 1:
            return next(iter(self.shortlists.values()), None)
        if isinstance(name, str | None) and name in self.shortlists:
            return self.shortlists[name]
        problem = "names no lexicon" if name is None else f"{name!r:.80} is unknown"
        names = ", ".join(filter(None, self.shortlists)) or "none"
        raise UsageError(f"restrict_lexicon {problem} (--shortlist names {names})")

    def _rewards(self, path: str) -> tuple[tuple[int, float], ...]:
        known = self.dictionary.indices
        entries = {
            self._in_dictionary_form(token): each for token, each in read_rewards(path).items()
        }
        if unknown := [token for token in entries if token not in known]:
            where = place(path, entries[unknown[0]][0])
            warn(f"{where}: {unknown[0]!r} is not in the dictionary ({len(unknown)} such tokens)")
        return tuple((known[token], each[1]) for token, each in entries.items() if token in known)


def _unicode_form(symbols: list[str]) -> Literal["NFC", "NFD"]:
    """Tell whether most of a dictionary's accents are part of their letters, or apart."""
    sample = [each for each in symbols[:20_000] if not each.isascii()]
    composed = sum(unicodedata.is_normalized("NFC", each) for each in sample)
    apart = sum(unicodedata.is_normalized("NFD", each) for each in sample)
    return "NFD" if apart > composed else "NFC"


class Shortlister:
    def __init__(self, path: str, top_k: int, task: Any, special: list[int]):
        lexicon, known = read_lexicon(path, top_k or None), task.target_dictionary.indices
        if lexicon.translations and getattr(task, "source_dictionary", None) is None:
            raise UsageError(f"{path} is a lexicon, which needs a source of tokens")

        def numbered(tokens: list[str]) -> np.ndarray:
            spelt = (spelt_as_in(known, token) for token in tokens)
            return np.array([known[token] for token in spelt if token in known], dtype=np.int64)

        self.always = np.concatenate([numbered(lexicon.always), special])
        self.translations: dict[int, np.ndarray] = {}
        for source, targets in lexicon.translations.items():
            sources = task.source_dictionary.indices
            if (number := sources.get(spelt_as_in(sources, source))) is not None:
                earlier = self.translations.get(number, numbered([]))  # in the other form
                self.translations[number] = np.concatenate([earlier, numbered(targets)])
        if len(self.always) == len(special) and not any(map(len, self.translations.values())):
            raise UsageError(f"{path} has none of the dictionaries' tokens")

    def tokens(self, source: Iterable[int], more: Iterable[int]) -> np.ndarray:
        """Return the tokens that a sentence may use. Some may come twice."""
        lists = [self.translations[token] for token in set(source) & self.translations.keys()]
        return np.concatenate([self.always, np.fromiter(more, np.int64), *lists])
