"""The record of every step, from which a finished sentence's hypotheses are traced back.

On the host, a place is `position * K + row`: one hypothesis of one sentence at one position.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates, Kernels, MovableTable, Rows
from fairseq_plugin.search.cache import PagePool
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam

ANY_FACTOR = -1


class Path(NamedTuple):
    tokens: np.ndarray  # [T], the last one included
    token_scores: np.ndarray  # [T]
    attention: np.ndarray | None  # [S, T]
    factors: np.ndarray | None = None  # [T - 1, F] of each token but the last


class Lattice(NamedTuple):
    """One sentence's beam at every step, after its initial row."""

    tokens: np.ndarray  # [T + 1, K]
    parents: np.ndarray  # [T + 1, K] rows of the step before
    scores: np.ndarray  # [T + 1, K]
    attention: np.ndarray | None  # [T + 1, K, S] paid while choosing the token


class Trellis:
    """Each cache slot's token, score and parent, on the device."""

    def __init__(
        self, capacity: Capacity, pool: PagePool, kernels: Kernels, factor_starts: Sequence[int]
    ):
        self.kernels = kernels
        self.pool = pool
        self.source_width = capacity.source_width
        self.scores = pool.small_table(torch.float32)
        self.tokens, self.parents = (pool.small_table(torch.long) for _ in range(2))
        # Factors are chosen along with the next token, so they are those of the slot's own token.
        self.factors = pool.small_table(torch.long, len(factor_starts))
        self.factor_starts = factor_starts
        # By slot and position, the factors that are given. The last position stands for all later.
        shape = (capacity.slots, capacity.prefix_width + 2, len(factor_starts))
        self.given_factors = torch.zeros(shape, dtype=torch.long, device=capacity.device)
        self.attention: MovableTable | None = None  # paid while choosing the next token

    @property
    def links(self) -> Candidates:
        return Candidates(self.scores.rows, self.tokens.rows, self.parents.rows)

    def start(self, admission: Admission, cache_slots: np.ndarray) -> None:
        """Write position 0, at `[N, K]` cache slots. There a hypothesis is its own parent."""
        first, tokens = cache_slots.ravel(), [each.start_token for each in admission.requests]
        admission.put(self.scores.rows, 0, first)
        admission.put(self.tokens.rows, np.repeat(tokens, cache_slots.shape[1]), first)
        admission.put(self.parents.rows, first, first)
        if self.factor_starts:
            given = np.full((len(tokens), *self.given_factors.shape[1:]), ANY_FACTOR)
            given[:, 0] = self.factor_starts
            for own, request in zip(given, admission.requests, strict=True):
                if request.prefix_factors is not None:
                    own[1 : 1 + len(request.prefix_factors)] = request.prefix_factors
            admission.put(self.given_factors, given)
            admission.put(self.factors.rows, np.tile(self.factor_starts, (len(first), 1)), first)

    def history(self, beam: Beam, positions: int) -> Tensor:
        """Return `[B, K, positions]` tokens from the start token on, and junk past a step."""
        return self.tokens.rows[beam.indirection[:, :, :positions]]

    def input_factors(self, cache_slots: Tensor) -> Tensor:
        """Return the `[..., F]` factors that are fed with these tokens: those of the one before."""
        return self.factors.rows[self.parents.rows[cache_slots]]

    def record(self, beam: Beam, scores: Scores) -> None:
        """Keep the attention and the likeliest factors that came with a step's scores."""
        if scores.factors:
            best = torch.stack([each.argmax(2) for each in scores.factors], 2)
            positions = beam.steps.clamp(max=self.given_factors.size(1) - 1)
            given = self.given_factors[beam.slots, positions].unsqueeze(1)
            best = torch.where(given == ANY_FACTOR, best, given)
            self.factors.rows.index_copy_(0, beam.cache_slots.reshape(-1), best.flatten(0, 1))
        if scores.attention is not None:
            attention, rows = scores.attention.flatten(0, 1), beam.cache_slots.reshape(-1)
            self.kernels.put_rows(self.attention_table(attention.size(1)), rows, attention)

    def attention_table(self, width: int) -> MovableTable:
        # Only a step can tell how wide a generic decoder's attention is. The first step is never
        # a captured one, so this does not allocate in a graph.
        if self.attention is None:
            self.attention = self.pool.table(torch.float32, max(width, self.source_width))
        return self.attention

    def pages(self, numbers: np.ndarray) -> list[Rows]:
        """Name these pages of each table, as `[pages, K, ...]`, for a `HostTrellis`."""
        tables = [self.scores, self.tokens, self.parents, self.factors, self.attention]
        size = self.pool.page_size
        return [
            Rows(each.rows.unflatten(0, (len(each.rows) // size, size)), numbers)
            for each in tables
            if each
        ]


class HostTrellis:
    """The trellises of some finished sentences, end to end."""

    def __init__(self, tables: Sequence[np.ndarray], pages: np.ndarray, widths: Sequence[int]):
        self.scores, self.tokens, parents, self.factors, *attention = tables  # [pages, K, ...]
        self.attention = attention[0] if attention else None
        self.beam_size = self.tokens.shape[1]
        self.parents = parents % self.beam_size  # rows of the position before
        self.starts = pages.cumsum() - pages  # each sentence's first page
        # A graph records its whole capacity, which is wider than a sentence's batch.
        self.source_columns = [slice(width or None) for width in widths]

    def trace(
        self, sentences: np.ndarray, places: np.ndarray, ends: np.ndarray, totals: np.ndarray
    ) -> list[Path]:
        """Return the N paths that go through `places` to the tokens `ends`, scoring `totals`."""
        positions, last_rows = np.divmod(places, self.beam_size)
        backwards = np.arange(positions.max(initial=0) + 1)
        # These are [N, T], backwards from each path's end. A short path repeats its start.
        pages = self.starts[sentences, None] + (positions[:, None] - backwards).clip(min=0)
        rows = np.empty_like(pages)
        rows[:, 0] = last_rows
        for back in backwards[1:]:
            rows[:, back] = self.parents[pages[:, back - 1], rows[:, back - 1]]
        tokens = np.column_stack([ends, self.tokens[pages, rows]])
        sums = np.column_stack([totals, self.scores[pages, rows]])
        token_scores = sums[:, :-1] - sums[:, 1:]

        paths = []
        for index, last in enumerate(positions.tolist()):
            own = (index, slice(last, None, -1))
            attention = factors = None
            if self.attention is not None:
                columns = self.source_columns[sentences[index]]
                attention = self.attention[pages[own], rows[own], columns].T.copy()
            if self.factors.size:
                factors = self.factors[pages[own], rows[own]][1:]
            paths.append(Path(tokens[own], token_scores[own], attention, factors))
        return paths

    def lattice(self, sentence: int, steps: int) -> Lattice:
        pages = self.starts[sentence] + np.arange(steps + 1)
        parents, scores, attention = self.parents[pages], self.scores[pages], None
        parents[0], scores[0, 1:] = 0, -np.inf
        if self.attention is not None:
            attention = self.attention[pages[:, None] - 1, parents, self.source_columns[sentence]]
            attention[0] = attention[np.isneginf(scores)] = 0
        return Lattice(self.tokens[pages], parents, scores, attention)
