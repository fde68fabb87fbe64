"""Spells the words that a CTC beam search may write, in the acoustic model's symbols."""

from collections.abc import Iterable
from typing import NamedTuple

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import accents
from fairseq_plugin.formats.lines import numbered_lines, place
from fairseq_plugin.speech.ctc.paths import Alphabet

LONGEST_SPELLING = 1000  # tokens. flashlight walks its trie by recursion.


class Lexicon(NamedTuple):
    spellings: list[tuple[str, tuple[int, ...]]]  # A word may have several.
    warnings: list[str]


def spelt_with_letters(words: list[str], alphabet: Alphabet, lm_path: str) -> Lexicon:
    """Spell a language model's words as fairseq's recipes do, with the separator after each."""
    if (separator := alphabet.separator) is None:
        raise UsageError("--lm-path needs --lexicon: the model has no letters with | between words")
    letters = {each: number for number, each in enumerate(alphabet.symbols) if len(each) == 1}
    for special in (separator, alphabet.blank):
        letters.pop(alphabet.symbols[special], None)

    def spelling(word: str) -> str:
        return next((form for form in accents.forms(word) if letters.keys() >= set(form)), "")

    def spellable(candidates: Iterable[str]) -> list[str]:
        return [word for word in candidates if 0 < len(spelling(word)) <= LONGEST_SPELLING]

    kept = spellable(words)
    # A model in the other case still shares a few words, such as an apostrophe or "I".
    for case in ("upper", "lower"):
        if len(spellable(map(getattr(str, case), words))) > 2 * len(kept):
            raise UsageError(
                f"--lm-path {lm_path} shares {len(kept) or 'none'} of its {len(words):,} words "
                f"with the model's letters, since the case differs: they are {case} case"
            )
    if not kept:
        raise UsageError(
            f"--lm-path {lm_path} shares no words with the model's letters, "
            f"which are {''.join(letters)[:60]}"
        )
    spellings = [(word, (*map(letters.__getitem__, spelling(word)), separator)) for word in kept]
    return Lexicon(spellings, _missing(words, kept, "of --lm-path cannot be spelt, so are unused"))


def read(path: str, alphabet: Alphabet, lm_words: list[str] | None) -> Lexicon:
    """Read flashlight's format, in which a line is a word and then its tokens."""
    numbers = {symbol: number for number, symbol in enumerate(alphabet.symbols)}
    del numbers[alphabet.symbols[alphabet.blank]]
    in_lm = set(lm_words or ())
    spellings: dict[tuple[str, tuple[int, ...]], None] = {}  # as an ordered set
    for number, line in numbered_lines(path):
        if not line.strip():
            continue
        word, *tokens = line.split()
        word = accents.spelt_as_in(in_lm, word)
        tokens = [accents.spelt_as_in(numbers, token) for token in tokens]
        if not 0 < len(tokens) <= LONGEST_SPELLING:
            expected = f"from 1 to {LONGEST_SPELLING:,} tokens"
            raise UsageError(f"{place(path, number)}: {word[:60]} needs {expected} after it")
        if unknown := [token for token in tokens if token not in numbers]:
            raise UsageError(f"{place(path, number)}: the model has no token {unknown[0][:60]}")
        spellings[word, tuple(numbers[token] for token in tokens)] = None
    if not spellings:
        raise UsageError(f"--lexicon {path} has no words")
    words = list(dict.fromkeys(word for word, _ in spellings))
    known = set(words) if lm_words is None else in_lm
    folded = set(map(str.lower, known))
    shared = [word for word in words if word in known]
    differs = sum(word.lower() in folded for word in words) > 2 * len(shared)
    if differs or not shared:
        raise UsageError(
            f"--lexicon {path} shares {len(shared) or 'none'} of its {len(words):,} words with "
            f"--lm-path{', since the case differs' * differs}"
        )
    return Lexicon(list(spellings), _missing(words, shared, "of --lexicon are <unk> to --lm-path"))


def _missing(words: list[str], kept: list[str], what: str) -> list[str]:
    missing = set(words) - set(kept)
    return [f"{len(missing):,} word(s) {what}: {min(missing)[:60]} is one"] if missing else []
