"""A CTC path, which has a symbol for each frame, as tokens and words with their frames."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

SEPARATORS = ("|", "<space>")  # fairseq's and Espresso's
WORD_START, WORD_GOES_ON = "\u2581", "@@"  # SentencePiece's and subword-nmt's
SILENT = ("<s>", "</s>")  # fairseq prints neither


class Tokens(NamedTuple):
    """The tokens of a path. Each field has an entry for each of them."""

    symbols: np.ndarray
    starts: np.ndarray
    ends: np.ndarray  # the frame after its last
    scores: np.ndarray  # the log-probability at its first frame
    peaks: np.ndarray  # the highest at any of its frames

    @classmethod
    def of(cls, path: np.ndarray, scores: np.ndarray, blank: int, offset: int = 0) -> "Tokens":
        """Merge repeats and drop blanks. `scores` are those on the path, from frame `offset`."""
        starts = np.flatnonzero(np.diff(path, prepend=-1))
        ends = np.append(starts, len(path))[1:]
        peaks = np.maximum.reduceat(scores, starts)
        runs = (path[starts], starts + offset, ends + offset, scores[starts], peaks)
        return cls(*(each[path[starts] != blank] for each in runs))

    def word(self, text: str, indices: Sequence[int]) -> "Word":
        confidence = float(np.exp(self.peaks[list(indices)].sum()))
        return Word(text, int(self.starts[indices[0]]), int(self.ends[indices[-1]]), confidence)


class Word(NamedTuple):
    text: str
    start: int
    end: int  # the frame after its last
    confidence: float  # the product of its tokens' highest probabilities


class Transcript(NamedTuple):
    score: float
    tokens: Tokens
    words: list[Word]


class Alphabet:
    """A model's symbols, whose markers show how they join into words."""

    def __init__(self, symbols: Sequence[str], blank: int):
        self.symbols, self.blank = list(symbols), blank
        self.marks_starts = any(each.startswith(WORD_START) for each in symbols)
        self.marks_joins = any(each.endswith(WORD_GOES_ON) for each in symbols)
        separators = (self.symbols.index(each) for each in SEPARATORS if each in symbols)
        self.separator = None if self.marks_starts or self.marks_joins else next(separators, None)

    def words(self, tokens: Tokens) -> Iterator[Word]:
        """Join tokens into words. With no marker in the alphabet, as for phones, each is a word."""
        text, indices = "", list[int]()
        for index, number in enumerate([*tokens.symbols.tolist(), None]):
            piece, begins = ("", True) if number is None else self._piece(number)
            if self.marks_joins and indices and number is not None:
                begins = not self.symbols[tokens.symbols[indices[-1]]].endswith(WORD_GOES_ON)
            if begins and indices:
                yield tokens.word(text, indices)
                text, indices = "", []
            if piece:
                text += piece
                indices.append(index)

    def _piece(self, number: int) -> tuple[str, bool]:
        """Return what a symbol adds to a word, and whether the word before it is over."""
        symbol = self.symbols[number]
        if symbol in SILENT or number == self.separator:
            return "", number == self.separator
        if self.marks_starts:
            return symbol.removeprefix(WORD_START), symbol.startswith(WORD_START)
        return symbol.removesuffix(WORD_GOES_ON), self.separator is None
