"""The one step function, and the parts that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from fairseq_plugin.search.endings import Ending, Hypothesis
from fairseq_plugin.search.rules import Rule
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.selectors import Selector
from fairseq_plugin.search.state import Batch, Beam, Capacity, Window
from fairseq_plugin.search.trellis import Lattice, Trellis


class Scorer(Protocol):
    def load(self, batch: Batch) -> None: ...

    def score(self, beam: Beam, trellis: Trellis, window: Window) -> Scores:
        """Scores of the next token, which the caller may edit until the next call."""


class Outcome(NamedTuple):
    hypotheses: list[Hypothesis]  # best first; there may be fewer than K, or none
    saw_nan: bool
    lattice: Lattice | None


class Search:
    """A constructor allocates and `load` copies a batch in.

    `step` never reads the device, changes a shape or rebinds a tensor, so with a scorer that
    keeps the same terms it can be captured as a CUDA graph.
    """

    def __init__(
        self,
        capacity: Capacity,
        scorer: Scorer,
        rules: Sequence[Rule],
        selector: Selector,
        ending: Ending,
        factor_starts: Sequence[int] = (),
    ):
        self.capacity = capacity
        self.scorer = scorer
        self.rules = rules
        self.selector = selector
        self.ending = ending
        self.beam = Beam.allocate(capacity)
        self.trellis = Trellis(capacity, factor_starts)
        self.nan_counts = torch.zeros_like(self.beam.slots)

    def load(self, batch: Batch) -> None:
        self.beam.load(batch)
        self.trellis.load(batch)
        self.nan_counts.zero_()
        self.scorer.load(batch)
        for rule in self.rules:
            rule.load(batch)
        self.selector.load(batch)
        self.ending.load(batch)

    def step(self, beam: Beam, window: Window) -> None:
        """Extend `beam`, which is all or part of `self.beam`, by one token."""
        scored = beam.first_row() if window.last_step == 0 else beam
        scores = self.scorer.score(scored, self.trellis, window)
        nan_rows = scores.normaliser.isnan() & (scored.scores > -torch.inf)
        self.nan_counts.index_add_(0, beam.slots, nan_rows.sum(1))
        if scores.attention is not None:
            self.trellis.record_attention(scored, scores.attention)
        if scores.factors:
            self.trellis.record_factors(scored, scores.factors)
        for rule in (*self.rules, self.ending):
            rule.apply(scores, scored, self.trellis, window)
        survivors, done = self.ending.settle(self.selector.select(scores, scored), beam)
        beam.advance(survivors, done, self.trellis.extend(beam, survivors), window)

    def outcomes(self, batch: Batch) -> list[Outcome]:
        hypotheses = self.ending.hypotheses(self.trellis, len(batch))
        lattices = self.ending.lattices(self.trellis, len(batch))
        return list(map(Outcome, hypotheses, self.nan_counts.bool().tolist(), lattices))
