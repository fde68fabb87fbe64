"""Endings: what end-of-sentence means, and how finished hypotheses are ranked."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.rules import Rule
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Batch, Beam, Candidates, Capacity, Window, fill
from fairseq_plugin.search.trellis import Lattice, Path, Trellis

# A row is hopeless if it could not win even with this many tokens more at no cost.
FREE_TOKENS = 3


class Hypothesis(NamedTuple):
    score: np.float32
    path: Path


class Ranking(NamedTuple):
    """Sockeye's length and brevity penalties. With only `alpha`, it is fairseq's."""

    alpha: float
    beta: float = 0
    brevity_weight: float = 0

    def __call__(self, totals: Tensor, lengths: Tensor, expected_lengths: Tensor) -> Tensor:
        lengths = lengths.double()
        scores = totals / (((self.beta + lengths) / (self.beta + 1)) ** self.alpha).float()
        if self.brevity_weight:
            scores += self.brevity_weight * (1 - expected_lengths / lengths).clamp(max=0).float()
        return scores


class Finished(NamedTuple):
    """`[N]` hypotheses, on the host."""

    sentences: np.ndarray
    last_cells: np.ndarray  # of the token before the last
    last_tokens: np.ndarray
    totals: np.ndarray


class Ending(Rule):
    """It is the last rule too.

    Rows that still lack a required phrase can ramble on for long. Given how many hypotheses are
    `wanted`, a sentence with phrases also stops once it has those, and its rows are hopeless.
    """

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking, wanted: int | None = None):
        self.wanted = wanted
        self.eos = eos
        self.ranking = ranking
        self.beam_size = capacity.beam_size
        self.expected_lengths = torch.zeros(capacity.slots, device=capacity.device)
        self.has_phrases = torch.zeros_like(self.expected_lengths, dtype=torch.bool)

    def load(self, batch: Batch) -> None:
        fill(self.expected_lengths, [goal.expected_length for goal in batch.goals])
        fill(self.has_phrases, [bool(goal.required) for goal in batch.goals])

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        pass

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        """Note the hypotheses that finish. Returns the next beam, and `[B]` which are done."""
        raise NotImplementedError

    def finished(self, trellis: Trellis, sentences: int) -> Finished:
        raise NotImplementedError

    def hypotheses(self, trellis: Trellis, sentences: int) -> list[list[Hypothesis]]:
        """Each sentence's finished hypotheses, best first."""
        owners, last_cells, last_tokens, totals = self.finished(trellis, sentences)
        lengths = torch.from_numpy(last_cells // trellis.cells_per_position + 1)
        expected_lengths = self.expected_lengths.cpu()[torch.from_numpy(owners)]
        scores = self.ranking(torch.from_numpy(totals), lengths, expected_lengths).numpy()
        paths = trellis.trace(last_cells, last_tokens, totals)
        found: list[list[Hypothesis]] = [[] for _ in range(sentences)]
        for index in np.argsort(-scores, kind="stable").tolist():
            found[owners[index]].append(Hypothesis(scores[index], paths[index]))
        return found

    def lattices(self, trellis: Trellis, sentences: int) -> list[Lattice | None]:
        return [None] * sentences

    def _ranked(self, totals: Tensor, steps: Tensor, beam: Beam) -> Tensor:
        """`[B, N]` scores of hypotheses whose last token came at these steps."""
        return self.ranking(totals, steps + 1, self.expected_lengths[beam.slots, None])

    def _unbeatable(self, finished: Tensor, live: Tensor, beam: Beam) -> Tensor:
        """How many `[B, N]` scores are out of reach of `[B, K]` sums. None, without phrases."""
        steps = (beam.steps + FREE_TOKENS).unsqueeze(1)
        hope = self._ranked(live.amax(1, keepdim=True), steps, beam)
        return (finished > hope).sum(1) * self.has_phrases[beam.slots]

    def _feedable(self, survivors: Candidates) -> Candidates:
        """An empty row is still fed to the models, and its token may lie in the padding of V."""
        tokens = survivors.tokens.masked_fill(survivors.scores.isneginf(), self.eos)
        return survivors._replace(tokens=tokens)

    def _ending_in_eos(self, last_cells: Tensor, totals: Tensor, kept: Tensor) -> Finished:
        """From `[B, K]` tables."""
        chosen = kept.cpu().numpy()
        owners = chosen.nonzero()[0]
        cells, sums = last_cells.cpu().numpy()[chosen], totals.cpu().numpy()[chosen]
        return Finished(owners, cells, np.full_like(owners, self.eos), sums)
