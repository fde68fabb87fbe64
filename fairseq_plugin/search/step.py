"""The one step function, and the parts that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fairseq_plugin.kernels import Kernels, Rows, Rules
from fairseq_plugin.kernels.transfers import Download
from fairseq_plugin.search.cache import Cache
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.finalizers import Finalizer
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.selectors import Selector
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import HostTrellis, Lattice, Trellis


class Scorer(Protocol):
    """A model, or an ensemble of them, as the search sees it."""

    def admit(self, admission: Admission) -> None: ...

    def score(self, beam: Beam, trellis: Trellis, extent: Extent) -> Scores:
        """Return scores of the next token, which the caller may edit until the next call."""


class Outcome(NamedTuple):
    hypotheses: list[Hypothesis]  # best first; there may be fewer than were wanted, or none
    saw_nan: bool
    lattice: Lattice | None


class Search:
    """A constructor allocates, `admit` copies requests in, and `download` copies results out.

    `step` never reads the device, changes a shape or rebinds a tensor, so with a scorer that
    keeps the same terms it can be captured as a CUDA graph.
    """

    def __init__(
        self,
        capacity: Capacity,
        cache: Cache,
        kernels: Kernels,
        rules: Rules,
        scorer: Scorer,
        processors: Sequence[LogitsProcessor],
        selector: Selector,
        finalizer: Finalizer,
        factor_starts: Sequence[int] = (),
    ):
        self.capacity = capacity
        self.cache = cache
        self.kernels = kernels
        self.rules = rules
        self.scorer = scorer
        self.processors = [*processors, finalizer]
        self.selector = selector
        self.finalizer = finalizer
        self.beam = Beam.allocate(capacity)
        self.trellis = Trellis(capacity, cache.target, kernels, factor_starts)

    def admit(self, admission: Admission, places: np.ndarray, first_pages: np.ndarray) -> None:
        """Start the requests at these places of the beam."""
        size = self.capacity.beam_size
        cache_slots = first_pages[:, None] * size + np.arange(size)
        self.beam.start(admission, places, cache_slots)
        self.trellis.start(admission, cache_slots)
        self.scorer.admit(admission)
        for processor in self.processors:
            processor.admit(admission)
        if hasattr(self.selector, "admit"):
            self.selector.admit(admission)
        self.kernels.write_rows(admission.writes)

    def step(self, beam: Beam, extent: Extent) -> None:
        """Extend `beam`, which is all or part of `self.beam`, by one token."""
        scored = beam.first_row() if extent.last_step == 0 else beam
        scores = self.scorer.score(scored, self.trellis, extent)
        self.trellis.record(scored, scores)
        for processor in self.processors:
            processor.apply(scores, scored, self.trellis, extent)
            if not processor.only_lowers:
                scores.ceilings = None
        survivors, done = self.finalizer.settle(self.selector.select(scores, scored), beam)
        self.kernels.advance_beam(beam, survivors, done, self.trellis.links, extent.last_step + 1)

    def download(self, slots: np.ndarray, pages: np.ndarray) -> Download:
        """Start to copy out finished sentences, after which their slots and pages may be reused."""
        by_slot = [Rows(each, slots) for each in (self.rules.saw_nan, *self.finalizer.tables)]
        return self.kernels.read_rows([*by_slot, *self.trellis.pages(pages)])

    def outcomes(
        self, download: Download, requests: Sequence[Request], page_counts: np.ndarray
    ) -> list[Outcome]:
        saw_nan, *arrays = download.wait()
        tables, pages = arrays[: len(self.finalizer.tables)], arrays[len(self.finalizer.tables) :]
        trellis = HostTrellis(pages, page_counts, [each.source_width for each in requests])
        hypotheses = self.finalizer.hypotheses(tables, trellis, requests)
        lattices = self.finalizer.lattices(tables, trellis)
        return list(map(Outcome, hypotheses, (saw_nan > 0).tolist(), lattices))
