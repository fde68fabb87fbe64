"""How a line of text and its keys become tokens. The commands, `load` and the hub all share it."""

import unicodedata
from collections.abc import Callable
from typing import Any

from fairseq.data import Dictionary

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.records import Record
from fairseq_plugin.text.subwords import Subwords

PHRASE_KEYS = ("constraints", "avoid", "target_prefix")
# A BPE's time grows with the square of a word's length. A Chinese sentence is one such word.
LONGEST_WORD = 5000


class LineEncoder:
    def __init__(self, task: Any, subwords: Subwords):
        self.subwords, self.known = subwords, task.source_dictionary
        self.unk, self.target_unk = self.known.unk(), task.target_dictionary.unk()
        self.source_ids = _lookup(task.source_dictionary)
        is_shared = task.target_dictionary is task.source_dictionary
        self.target_ids = self.source_ids if is_shared else _lookup(task.target_dictionary)

    def source(self, line: str, words: str | None = None) -> tuple[str, list[int]]:
        """Return the line's subwords, unless they are given, and their tokens without EOS."""
        if words is None:
            words = line and self.subwords.encode(self._checked(line))
        tokens = self.source_ids(words)
        # Some systems save an accent apart from its letter (NFD), and some models were trained so.
        if self.unk in tokens and not unicodedata.is_normalized("NFC", line):
            composed = self.source(unicodedata.normalize("NFC", line))
            if composed[1].count(self.unk) < tokens.count(self.unk):
                return composed
        return words, tokens

    def source_prefix(self, record: Record) -> tuple[str, list[int]]:
        """Encode Sockeye's `source_prefix`. Tags that the dictionary holds are not split."""
        prefix = record.get("source_prefix") or ""
        if not isinstance(prefix, str):
            raise UsageError(f"source_prefix must be a string, not {prefix!r:.60}")
        if not self.subwords.space and self.unk not in (tags := self.source_ids(prefix)):
            return prefix, tags
        return self.source(prefix.strip())

    def target(self, line: str) -> list[int]:
        return self.target_ids(self.subwords.encode_target(self._spelt(line.strip())))

    def with_phrases_spelt(self, record: Record) -> Record:
        """Return the record for the search, with its phrases' accents as in the dictionary."""
        phrases = {key: self._spelt(record[key]) for key in PHRASE_KEYS if key in record}
        return record | phrases if phrases else record

    def hidden_prefix(self, record: Record) -> list[int]:
        """Return the tokens of a `target_prefix` that `keep_target_prefix` leaves out."""
        keeps, prefix = record.get("keep_target_prefix"), record.get("target_prefix")
        if not isinstance(keeps, bool | None):
            raise UsageError(f"keep_target_prefix must be true or false, not {keeps!r:.60}")
        if keeps is not False or not prefix:
            return []
        return self.target(" ".join(map(str, prefix)) if isinstance(prefix, list) else str(prefix))

    def _checked(self, line: str) -> str:
        if has_overlong_word(line) and (self.subwords.tokenizer or self.subwords.bpe):
            raise UsageError(f"a word is longer than {LONGEST_WORD:,} characters")
        return line

    def _spelt(self, phrase: Any) -> Any:
        if isinstance(phrase, list):
            return [self._spelt(each) if isinstance(each, str) else each for each in phrase]
        if not isinstance(phrase, str) or self._checked(phrase).isascii():
            return phrase
        forms = dict.fromkeys([phrase, *(unicodedata.normalize(f, phrase) for f in ("NFC", "NFD"))])
        return min(forms, key=self._unknowns)

    def _unknowns(self, phrase: str) -> int:
        return self.target_ids(self.subwords.encode_target(phrase)).count(self.target_unk)


def has_overlong_word(line: str) -> bool:
    # subword-nmt takes no other white space than this for the end of a word.
    return len(line) > LONGEST_WORD and max(map(len, line.split(" "))) > LONGEST_WORD


def split_phrases(line: str) -> tuple[str, list[str]]:
    """Split a line of `--constraints` into its source and the required phrase after each tab."""
    source, *phrases = line.split("\t")
    return source, [phrase for phrase in phrases if phrase.strip()]


def find_prefix(tokens: list[int], prefix: list[int]) -> range:
    """Return the positions of a forced prefix, which may follow a language tag."""
    starts = range(len(tokens) if prefix else 0)
    start = next((each for each in starts if tokens[each : each + len(prefix)] == prefix), None)
    return range(0) if start is None else range(start, start + len(prefix))


def _lookup(dictionary: Any) -> Callable[[str], list[int]]:
    """Look subwords up. A literal `</s>`, `<s>` or `<pad>` is an unknown word."""
    unk, special = dictionary.unk(), {dictionary.bos(), dictionary.pad(), dictionary.eos()}
    kind = type(dictionary)

    def quickly(line: str) -> list[int]:
        find = dictionary.indices.get
        return [find(word, unk) for word in line.split()]

    def by_its_own_method(line: str) -> list[int]:
        return dictionary.encode_line(line, add_if_not_exist=False, append_eos=False).tolist()

    is_plain = kind.encode_line is Dictionary.encode_line and kind.index is Dictionary.index
    look_up = quickly if is_plain else by_its_own_method

    def tokens_of(line: str) -> list[int]:
        tokens = look_up(line)
        is_ordinary = special.isdisjoint(tokens)
        return tokens if is_ordinary else [unk if each in special else each for each in tokens]

    return tokens_of
