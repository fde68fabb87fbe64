"""From the keys of a JSON line to what its request asks of the search."""

import difflib
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.records import Record
from fairseq_plugin.search.output_trie import OutputTrie
from fairseq_plugin.search.phrase_index import PhraseIndex, Words
from fairseq_plugin.search.request import Phrase, Request
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.search.trellis import ANY_FACTOR
from fairseq_plugin.text.constraints import MOST_WORDS_IN_PHRASE, Constraints, Encoding

logger = logging.getLogger(__name__)

# These limits are for one sentence.
MOST_AVOIDED, MOST_REQUIRED = 1000, 200

# These keys of a JSON line guide its search.
GUIDING_KEYS = (
    "constraints",
    "avoid",
    "target_prefix",
    "target_prefix_factors",
    "restrict_lexicon",
    "max_output_length",
)
LANGUAGE_KEYS = ("source_lang", "target_lang")
PREFIX_KEYS = ("keep_target_prefix", "source_prefix", "source_prefix_factors")
KNOWN_KEYS = (*GUIDING_KEYS, *LANGUAGE_KEYS, *PREFIX_KEYS)
NEARLY_EQUAL = 0.88  # `contraints` is this like `constraints`, and `constraint_id` is not.


def check_keys(record: Record) -> None:
    """Refuse a misspelt key, which would otherwise pass through with no effect."""
    for key in record:
        if (meant := _key_like(key)) and meant not in record:
            raise UsageError(f'"{key}" is not a key that guides decoding: did you mean "{meant}"?')


@functools.lru_cache(maxsize=1024)
def _key_like(key: object) -> str | None:
    if key in KNOWN_KEYS or not isinstance(key, str) or len(key) > 40:
        return None
    letters = "".join(filter(str.isalnum, key.lower()))
    spellings = {known.replace("_", ""): known for known in KNOWN_KEYS}
    close = difflib.get_close_matches(letters, spellings, 1, NEARLY_EQUAL)
    close += (each for each in spellings if sorted(each) == sorted(letters))
    return spellings[close[0]] if close else None


class RecordReader:
    def __init__(
        self,
        constraints: Constraints,
        settings: SearchSettings,
        longest: int,  # the most tokens before EOS that the models have positions for
        factor_dictionaries: Sequence[Any],
    ):
        self.constraints, self.settings, self.longest = constraints, settings, longest
        self.factor_dictionaries = factor_dictionaries
        self.guides_every_request = bool(constraints.shortlists or constraints.allowed_outputs)

    def with_encoding(self, encoding: Encoding | None) -> "RecordReader":
        constraints = self.constraints.with_encoding(encoding)
        return RecordReader(constraints, self.settings, self.longest, self.factor_dictionaries)

    def constrain(self, request: Request) -> None:
        """Add to what the flags and the task ask. Raise `UsageError` if that is impossible."""
        constraints, record, name = self.constraints, request.record, request.name
        request.required = required = self._required(request, record, name)
        request.prefix_factors = self._prefix_factors(record, after=len(request.prefix))
        text = " ".join(_strings(record, "target_prefix"))
        own_prefix = constraints.tokens(text, "target_prefix", within_line=False)
        request.prefix += own_prefix
        request.limit = self._limit(record, request.limit)
        needed = len(request.prefix) + sum(map(len, required))
        room = request.limit + (not self.settings.forces_end)
        if (required or own_prefix) and needed > room:
            parts = {"the prefix": request.prefix, "the required phrases": required}
            what = " and ".join(label for label, part in parts.items() if part)
            raise UsageError(f"{what}: {needed} tokens do not fit the length limit of {room}")

        if constraints.allowed_outputs:
            request.trie_node = _start_in(constraints.allowed_outputs, request, own_prefix)
        if shortlister := constraints.shortlister(record.get("restrict_lexicon")):
            wanted = (token for phrase in (request.prefix, *required) for token in phrase)
            request.shortlist = shortlister.tokens(request.source or (), wanted)
        self._avoid(request, _strings(record, "avoid"), name)

    def _required(self, request: Request, record: Record, name: str) -> list[Phrase]:
        texts = _strings(record, "constraints")
        if len(texts or request.required) > MOST_REQUIRED:
            raise UsageError(f"more than {MOST_REQUIRED} phrases are required")
        phrases = [self.constraints.tokens(text, "the required phrase", True) for text in texts]
        phrases = [phrase for phrase in phrases or request.required if phrase]
        if phrases and self.settings.is_diverse:
            raise UsageError("required phrases cannot be combined with a diverse beam search")
        if any(self.constraints.dictionary.unk() in phrase for phrase in phrases):
            logger.warning("%s: a phrase requires <unk>, for an unknown word", name)
        return phrases

    def _prefix_factors(self, record: Record, after: int) -> np.ndarray | None:
        """Read Sockeye's key, for the tokens that follow the task's own prefix."""
        streams = [each.split() for each in _strings(record, "target_prefix_factors")]
        if not streams:
            return None
        if len(streams) != len(self.factor_dictionaries):
            counts = f"{len(streams)} factors, and the model has {len(self.factor_dictionaries)}"
            raise UsageError(f"target_prefix_factors has {counts}")
        table = np.full((after + max(map(len, streams)), len(streams)), ANY_FACTOR)
        for column, symbols, known in zip(table.T, streams, self.factor_dictionaries, strict=True):
            for unknown in (symbol for symbol in symbols if symbol not in known):
                raise UsageError(f"target_prefix_factors has the unknown value {unknown[:80]!r}")
            column[after : after + len(symbols)] = list(map(known.index, symbols))
        return table[: self.longest + 1]

    def _limit(self, record: Record, usual: int) -> int:
        length = record.get("max_output_length")
        if length is None:
            return usual
        if type(length) is not int or length < 1:
            raise UsageError(f"max_output_length {length!r:.40} is not a whole number above 0")
        longest = usual if self.settings.exact_length else self.longest
        return min(length - (not self.settings.forces_end), longest)

    def _avoid(self, request: Request, texts: list[str], name: str) -> None:
        """Give the request its phrases to avoid, except any that lie within a required one."""
        if len(texts) > MOST_AVOIDED:
            raise UsageError(f"avoid has more than {MOST_AVOIDED} phrases: use --avoid-list")
        own = dict.fromkeys(words for text in texts for words in self.constraints.forms(text))
        listed = self.settings.avoid_list.numbers if self.settings.avoid_list else {}
        if request.required and (own or listed):
            inside = {part for phrase in request.required for part in self._parts(phrase)}
            clashes = sorted(part for part in inside if part in listed or part in own)
            for part in clashes:
                problem = "is both required and avoided, and stays required"
                logger.warning("%s: %r %s", name, " ".join(part), problem)
                own.pop(part, None)
            request.exempt = [listed[part] for part in clashes if part in listed]
        if own:
            request.avoided = PhraseIndex(own, self.constraints.speller)
            for phrase in request.avoided.unspelt:
                problem = "has an unknown word, so it cannot appear anyway"
                logger.warning("%s: %r %s", name, " ".join(phrase), problem)

    def _parts(self, phrase: Phrase) -> list[Words]:
        """Return every run of a phrase's words that is short enough to be on an avoid list."""
        dictionary = self.constraints.dictionary
        words = self.constraints.speller.words([dictionary[token] for token in phrase])
        lengths = range(1, min(len(words), MOST_WORDS_IN_PHRASE) + 1)
        return [words[start : start + n] for n in lengths for start in range(len(words) - n + 1)]


def _start_in(trie: OutputTrie, request: Request, own_prefix: Phrase) -> int:
    """Return the node after `target_prefix`. The task's prefix comes before the allowed output."""
    node = trie.find(own_prefix)
    if node is None:
        raise UsageError("no line of --allowed-outputs starts with the tokens of target_prefix")
    if len(request.prefix) + trie.tokens_left[node] > request.limit + 1:
        raise UsageError("no line of --allowed-outputs fits the length limit")
    return node


def _strings(record: Record, key: str) -> list[str]:
    given = record.get(key)
    strings = [] if given is None else [given] if isinstance(given, str) else given
    if not (isinstance(strings, list) and all(isinstance(each, str) for each in strings)):
        raise UsageError(f"{key} must be a string or a list of strings, not {given!r:.60}")
    return strings
