"""The one step function, and the parts that it is made of."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Kernels
from fairseq_plugin.kernels.transfers import Download, upload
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
        scorer: Scorer,
        processors: Sequence[LogitsProcessor],
        selector: Selector,
        finalizer: Finalizer,
        factor_starts: Sequence[int] = (),
    ):
        self.capacity = capacity
        self.cache = cache
        self.kernels = kernels
        self.scorer = scorer
        self.processors = [*processors, finalizer]
        self.selector = selector
        self.finalizer = finalizer
        self.beam = Beam.allocate(capacity)
        self.trellis = Trellis(capacity, cache.target, factor_starts)
        # [slots, K] sums of the live rows' normalisers, kept because one NaN stays in a sum.
        self.nan_checks = torch.zeros_like(self.beam.scores)

    def admit(self, admission: Admission, beam: Beam, first_pages: Tensor) -> None:
        """Start the requests in `beam`, which is a part of `self.beam`."""
        start_tokens = [request.start_token for request in admission.requests]
        beam.start(upload(start_tokens, self.capacity.device), first_pages)
        self.trellis.start(admission, beam)
        self.nan_checks.index_fill_(0, admission.slots, 0)
        self.scorer.admit(admission)
        for processor in self.processors:
            processor.admit(admission)
        self.selector.admit(admission)

    def step(self, beam: Beam, extent: Extent) -> None:
        """Extend `beam`, which is all or part of `self.beam`, by one token."""
        scored = beam.first_row() if extent.last_step == 0 else beam
        scores = self.scorer.score(scored, self.trellis, extent)
        checks = scores.normaliser.masked_fill(scored.scores.isneginf(), 0)
        self.nan_checks[:, : checks.size(1)].index_add_(0, beam.slots, checks)
        self.trellis.record(scored, scores)
        for processor in self.processors:
            processor.apply(scores, scored, self.trellis, extent)
            if not processor.only_lowers:
                scores.ceilings = None
        survivors, done = self.finalizer.settle(self.selector.select(scores, scored), beam)
        self.kernels.advance_beam(beam, survivors, done, self.trellis.links, extent.last_step + 1)

    def download(self, slots: Tensor, pages: Tensor) -> Download:
        """Start to copy out finished sentences, after which their slots and pages may be reused."""
        by_slot = [
            each.index_select(0, slots) for each in (self.nan_checks, *self.finalizer.tables)
        ]
        return Download([*by_slot, *self.trellis.gather(pages)])

    def outcomes(
        self, download: Download, requests: Sequence[Request], page_counts: np.ndarray
    ) -> list[Outcome]:
        nan_checks, *arrays = download.wait()
        tables, pages = arrays[: len(self.finalizer.tables)], arrays[len(self.finalizer.tables) :]
        trellis = HostTrellis(pages, page_counts, [each.source_width for each in requests])
        hypotheses = self.finalizer.hypotheses(tables, trellis, requests)
        lattices = self.finalizer.lattices(tables, trellis)
        return list(map(Outcome, hypotheses, np.isnan(nan_checks).any(1).tolist(), lattices))
