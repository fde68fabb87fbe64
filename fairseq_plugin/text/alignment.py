"""Alignments from attention, in the forms that fairseq's `--print-alignment` gives them."""

import numpy as np


def hard(
    attention: np.ndarray, source: np.ndarray, target: np.ndarray, uncounted: tuple[int, ...]
) -> list[tuple[int, int]]:
    """Return the (source, target) positions of aligned words, given `[S, T]` attention."""
    source_words, target_words = (~np.isin(side, uncounted) for side in (source, target))
    if not source_words.any():
        return []
    chosen = attention[source_words][:, target_words].argmax(0).tolist()
    return [(source_word, target_word) for target_word, source_word in enumerate(chosen)]


def soft(attention: np.ndarray, source: np.ndarray, pad: int) -> list[list[str]]:
    return [[f"{weight:.6f}" for weight in row] for row in attention[source != pad].T.tolist()]
