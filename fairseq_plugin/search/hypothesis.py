"""One output of any generator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False, slots=True)
class Hypothesis:
    """Scores are fp32 natural logarithms of probabilities, and higher is better."""

    tokens: np.ndarray  # [T], the last one included
    token_scores: np.ndarray  # [T]
    score: float
    attention: np.ndarray | None = None  # [S, T]
    factors: np.ndarray | None = None  # [T - 1, F] target factors of each token but the last
    # The search sets the fields above, and a generator the rest.
    is_cut: bool = False  # whether it met its length limit
    alignment: Any = None  # pairs of positions, or a row of weights for each token
    factor_symbols: Sequence[Sequence[str]] = ()  # for each factor, its value for each word
    lattice: str | None = None  # its sentence's whole beam, as a line of JSON
    steps: int | None = None  # iterations of refinement
    history: Sequence[np.ndarray] = ()  # the drafts before it
    text: str | None = None  # a lexicon's words need not be their tokens joined
    output: str | None = None  # of a split line, the detokenised sentences with their gaps
    words: list[dict[str, Any]] | None = None  # of a transcript, with their times
    frame_scores: np.ndarray | None = None  # [frames, outputs]

    @property
    def step_count(self) -> int:
        return len(self.tokens) if self.steps is None else int(self.steps)
