"""Endings: what end-of-sentence means, and how finished hypotheses are ranked."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from fairseq_plugin.search.state import Beam, Candidates, Capacity
from fairseq_plugin.search.trellis import Path, Trellis


class Hypothesis(NamedTuple):
    score: np.float32
    path: Path


class Ending(Protocol):
    def reset(self) -> None: ...

    def settle(self, candidates: Candidates, beam: Beam) -> Candidates:
        """Note the hypotheses that finish, and return the K that go on, best first."""

    def hypotheses(self, trellis: Trellis, sentences: int) -> list[list[Hypothesis]]:
        """Each sentence's finished hypotheses, best first."""


class FirstToFinish:
    """fairseq's ending: a sentence keeps the first K hypotheses to finish. Takes 2K candidates."""

    def __init__(self, capacity: Capacity, eos: int, length_penalty: float):
        self.eos = eos
        self.length_penalty = length_penalty
        self.beam_size = capacity.beam_size
        self.counts = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        # [slots, 1 + 2K] in order of finishing. Column 0 takes the writes of those that go on.
        self.last_cells = self.counts.new_zeros(capacity.slots, 1 + 2 * self.beam_size)
        self.totals = torch.zeros_like(self.last_cells, dtype=torch.float32)

    def reset(self) -> None:
        self.counts.zero_()

    def settle(self, candidates: Candidates, beam: Beam) -> Candidates:
        is_eos = candidates.tokens == self.eos
        leading_scores = candidates.scores[:, : self.beam_size]
        finishing = is_eos[:, : self.beam_size] & (leading_scores > -torch.inf)
        slots = beam.slots.unsqueeze(1)
        counts = finishing.cumsum(1).add_(self.counts[slots])
        places = (slots, counts * finishing)
        self.last_cells[places] = beam.cells.gather(1, candidates.parents[:, : self.beam_size])
        self.totals[places] = leading_scores
        self.counts.index_copy_(0, beam.slots, counts[:, -1])

        stopped = is_eos | (counts[:, -1:] >= self.beam_size)
        scores, chosen = candidates.scores.masked_fill(stopped, -torch.inf).topk(self.beam_size)
        # An empty row is still fed to the models, and its token may lie in the padding of V.
        tokens = candidates.tokens.gather(1, chosen).masked_fill_(scores.isneginf(), self.eos)
        return Candidates(scores, tokens, candidates.parents.gather(1, chosen))

    def hypotheses(self, trellis: Trellis, sentences: int) -> list[list[Hypothesis]]:
        kept = np.arange(self.beam_size) < self.counts[:sentences, None].cpu().numpy()
        last_cells, totals = (
            table[:sentences, 1 : 1 + self.beam_size].cpu().numpy()[kept]
            for table in (self.last_cells, self.totals)
        )
        paths = trellis.trace(last_cells, self.eos, totals)
        found: list[list[Hypothesis]] = [[] for _ in range(sentences)]
        lengths = torch.tensor([len(path.tokens) for path in paths], dtype=torch.float64)
        scores = (torch.from_numpy(totals) / (lengths**self.length_penalty).float()).numpy()
        for sentence, score, path in zip(kept.nonzero()[0], scores, paths, strict=True):
            found[sentence].append(Hypothesis(score, path))
        return [sorted(each, key=lambda hypothesis: -hypothesis.score) for each in found]
