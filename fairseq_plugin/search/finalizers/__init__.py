"""Finalizers decide what end-of-sentence means, and how finished hypotheses are ranked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import HostTrellis, Lattice, Trellis

# A row is hopeless if it could not win even with this many more tokens at no cost.
FREE_TOKENS = 3


class Ranking(NamedTuple):
    """Sockeye's length and brevity penalties. With only `alpha`, this is fairseq's penalty."""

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
    """The finished hypotheses of N sentences, on the host. A total of -inf stands for none."""

    places: np.ndarray  # [N, K] in the trellis, of the token before the last
    last_tokens: np.ndarray  # [N, K]
    totals: np.ndarray  # [N, K]


class Finalizer(LogitsProcessor):
    """A finalizer is the last logits processor too. It returns the `wanted` best hypotheses.

    Rows that still lack a required phrase can go on for long. So with `gives_up`, a sentence with
    phrases also stops once it has the wanted hypotheses and its other rows are hopeless.
    """

    only_lowers = is_stateless = True  # nothing finishes within a prompt
    tables: Sequence[Tensor]  # each is [slots, ...], and `finished` gets its rows on the host

    def __init__(
        self, capacity: Capacity, eos: int, ranking: Ranking, wanted: int, gives_up: bool = False
    ):
        self.eos = eos
        self.ranking = ranking
        self.wanted = wanted
        self.gives_up = gives_up
        self.beam_size = capacity.beam_size
        self.expected_lengths = torch.zeros(capacity.slots, device=capacity.device)
        self.has_phrases = torch.zeros_like(self.expected_lengths, dtype=torch.bool)

    def admit(self, admission: Admission) -> None:
        requests = admission.requests
        if self.ranking.brevity_weight:
            admission.put(self.expected_lengths, [each.expected_length for each in requests])
        if self.gives_up:
            admission.put(self.has_phrases, [bool(each.required) for each in requests])

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        pass

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        """Note the hypotheses that finish. Return the next beam, and `[B]` which are done."""
        raise NotImplementedError

    def finished(self, tables: Sequence[np.ndarray], trellis: HostTrellis) -> Finished:
        """Read the finished hypotheses from the downloaded tables.

        By default, the tables are the places and the totals of hypotheses that end in EOS.
        """
        places, totals = tables
        return Finished(places, np.full_like(places, self.eos), totals)

    def hypotheses(
        self, tables: Sequence[np.ndarray], trellis: HostTrellis, requests: Sequence[Request]
    ) -> list[list[Hypothesis]]:
        """Return each sentence's best hypotheses, in order. Only these are traced."""
        finished = self.finished(tables, trellis)
        lengths = finished.places // self.beam_size + 1
        expected = np.array([[each.expected_length] for each in requests], dtype=np.float32)
        scores = self.ranking(*map(torch.from_numpy, (finished.totals, lengths, expected))).numpy()
        is_missing = np.isneginf(finished.totals)
        best = np.lexsort((-scores, is_missing))[:, : self.wanted]
        sentences, ranks = (~np.take_along_axis(is_missing, best, 1)).nonzero()
        chosen = sentences, best[sentences, ranks]
        paths = trellis.trace(sentences, *(field[chosen] for field in finished))
        found: list[list[Hypothesis]] = [[] for _ in requests]
        for sentence, score, path in zip(sentences.tolist(), scores[chosen], paths, strict=True):
            found[sentence].append(Hypothesis(path.tokens, path.token_scores, score, *path[2:]))
        return found

    def lattices(self, tables: Sequence[np.ndarray], trellis: HostTrellis) -> list[Lattice | None]:
        return [None] * len(trellis.starts)

    def _places(self, beam: Beam, rows: Tensor) -> Tensor:
        """Return the places in the trellis of `[B, N]` rows of the beam."""
        return torch.add(rows, beam.steps.unsqueeze(1), alpha=self.beam_size)

    def _ranked(self, totals: Tensor, steps: Tensor, beam: Beam) -> Tensor:
        """Return the `[B, N]` scores of hypotheses whose last token came at these steps."""
        return self.ranking(totals, steps + 1, self.expected_lengths[beam.slots, None])

    def _unbeatable(self, finished: Tensor, live: Tensor, beam: Beam) -> Tensor:
        """Count the `[B, N]` scores that no `[B, K]` sum can reach, in sentences with phrases."""
        steps = (beam.steps + FREE_TOKENS).unsqueeze(1)
        hope = self._ranked(live.amax(1, keepdim=True), steps, beam)
        return (finished > hope).sum(1) * self.has_phrases[beam.slots]

    def _feedable(self, survivors: Candidates) -> tuple[Candidates, Tensor]:
        """Put EOS in the empty rows, and say which those are.

        They are still fed to the models, and their own tokens may lie in the padding of V.
        """
        is_empty = survivors.scores.isneginf()
        tokens = torch.masked_fill(survivors.tokens, is_empty, self.eos)
        return survivors._replace(tokens=tokens), is_empty
