"""Splits a paragraph into sentences, and joins their translations as the paragraph was joined."""

import functools
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import sentencex

from fairseq_plugin.text.languages import language_of, spaces_sentences

# These languages write an ordinal as "2.", which sentencex takes for the end of a sentence.
DOTTED_ORDINALS = {"bs", "cs", "da", "de", "et", "fi", "hr", "hu", "is", "lv", "nb", "nn", "no"}
DOTTED_ORDINALS |= {"pl", "sh", "sk", "sl", "sr", "tr"}
ORDINAL = re.compile(r"(?<![\d.,:])\d{1,2}\.$")
DANDA = "\N{DEVANAGARI DANDA}"
# This finds a word's first letter, but not that of an escape in tokenised text, such as &quot;.
LETTER = re.compile(r"(?<![&a-z])[^\W\d_]")
# sentencex keeps a quotation whole, and a model would drop sentences from a long one.
LONGEST_QUOTATION = 150  # in bytes, which say about as much in one script as in another
QUOTATION_MARK = re.compile(r"[.!?。！？।]?[\"'“”„‘’«»「」『』]")  # noqa: RUF001
AFTER_STOP = re.compile(r"(?<=[.!?] )\w")
# sentencex fails on a space of several bytes after some abbreviations, and on a lone surrogate.
UNSAFE = re.compile(r"[^\S ]|[\ud800-\udfff]")


class Paragraph(NamedTuple):
    sentences: list[str]
    gaps: list[str]  # the white space between each sentence and the next


def split(text: str, language: str | None) -> Paragraph:
    """Split at each line break, and at each end of a sentence. The text's own ends are stripped."""
    name = language_of(language) or "en"
    sentences = [each for line in text.split("\n") for each in _sentences(line.strip(), name)]
    gaps, end = [], 0
    for sentence in sentences:
        start = text.index(sentence, end)
        gaps.append(text[end:start])
        end = start + len(sentence)
    return Paragraph(sentences, gaps[1:])


def join(sentences: Sequence[str], gaps: Sequence[str], language: str | None) -> str:
    """Join sentences in `language`. A gap that is only the source script's custom is adapted."""
    usual = " " if spaces_sentences(language) else ""
    gaps = [usual if gap in ("", " ", "\N{IDEOGRAPHIC SPACE}") else gap for gap in gaps]
    return "".join(gap + sentence for gap, sentence in zip(["", *gaps], sentences, strict=True))


def _sentences(line: str, language: str) -> list[str]:
    # A sentence needs a letter, so the number of a list's item is none.
    letters = [letter.start() for letter in LETTER.finditer(line)]
    sentences, start = [], 0
    for end in [*_ends(UNSAFE.sub(" ", line), language)][:-1]:
        has_letters = bisect(letters, start - 1) < bisect(letters, end - 1) < len(letters)
        if has_letters and _is_whole(sentence := line[start:end].strip(), line, language):
            sentences.append(sentence)
            start = end
    return [*sentences, line[start:].strip()] if line else []


def _ends(line: str, language: str) -> Iterator[int]:
    if line.islower() and _needs_capitals(language):  # Many corpora are all in lower case.
        line = AFTER_STOP.sub(lambda letter: letter[0].upper()[0], line)
    for outer in sentencex.get_sentence_boundaries(language, line):
        start, end = outer["start_index"], outer["end_index"]
        if len(line[start:end].encode()) > LONGEST_QUOTATION:
            unquoted = QUOTATION_MARK.sub(lambda mark: "A" * len(mark[0]), line[start:end])
            for inner in sentencex.get_sentence_boundaries(language, unquoted)[:-1]:
                yield start + inner["end_index"]
        yield end


@functools.cache
def _needs_capitals(language: str) -> bool:
    """Say whether sentencex starts this language's sentences only at a capital, as in German."""
    return len(sentencex.get_sentence_boundaries(language, "first sentence. second sentence.")) < 2


def _is_whole(sentence: str, line: str, language: str) -> bool:
    if language in DOTTED_ORDINALS and ORDINAL.search(sentence[-4:]):
        return False
    # Where a danda ends the sentences, a full stop marks an abbreviation.
    return not (sentence.endswith(".") and DANDA in line)
