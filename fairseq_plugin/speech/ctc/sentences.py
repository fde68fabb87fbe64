"""Cuts long frame scores at pauses, since a beam search keeps every frame's hypotheses."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fairseq_plugin.speech.ctc.paths import Alphabet, Tokens, Transcript

LONGEST = 3000  # frames, which are a minute for wav2vec


def cut(blocks: Iterable[np.ndarray], alphabet: Alphabet) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each sentence's first frame and its scores. The blocks' sizes make no difference."""
    offset, held = 0, np.zeros((0, len(alphabet.symbols)), np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > LONGEST:
            size = LONGEST // 2 + _longest_pause(held[LONGEST // 2 : LONGEST], alphabet)
            yield offset, held[:size]
            offset, held = offset + size, held[size:]
    if len(held):
        yield offset, held


def _longest_pause(scores: np.ndarray, alphabet: Alphabet) -> int:
    """Return a frame in the longest gap between the best path's words, after its separators."""
    tokens = Tokens.of(scores.argmax(1), scores.max(1), alphabet.blank)
    words = list(alphabet.words(tokens))
    # The outermost words may go on outside these frames, so the edges count only if nothing else.
    ends, starts = [word.end for word in words[:-1]], [word.start for word in words[1:]]
    _, start = max(zip(np.subtract(starts, ends), starts, strict=True), default=(0, len(scores)))
    return int(tokens.ends[tokens.ends <= start].max(initial=0) + start) // 2


def join(sentences: Sequence[list[Transcript]], count: int) -> list[Transcript]:
    """Return the best `count` ways to take one transcript of each sentence."""
    best: list[tuple[float, tuple[Transcript, ...]]] = [(0.0, ())]
    for choices in sentences:
        longer = ((score + new.score, (*old, new)) for score, old in best for new in choices)
        best = heapq.nlargest(count, longer, key=lambda each: each[0])
    return [
        Transcript(
            score,
            Tokens(*map(np.concatenate, zip(*(part.tokens for part in parts), strict=True))),
            [word for part in parts for word in part.words],
        )
        for score, parts in best
        if parts
    ]
