"""Endings: what end-of-sentence means, and how finished hypotheses are ranked."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.rules import Rule
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Batch, Beam, Candidates, Capacity, Window, fill
from fairseq_plugin.search.trellis import Lattice, Path, Trellis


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
    """It is the last rule too."""

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking):
        self.eos = eos
        self.ranking = ranking
        self.beam_size = capacity.beam_size
        self.expected_lengths = torch.zeros(capacity.slots, device=capacity.device)

    def load(self, batch: Batch) -> None:
        fill(self.expected_lengths, [goal.expected_length for goal in batch.goals])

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


class FirstToFinish(Ending):
    """fairseq's ending: a sentence keeps the first K hypotheses to finish. Takes 2K candidates."""

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking):
        super().__init__(capacity, eos, ranking)
        self.counts = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        # [slots, 1 + 2K] in order of finishing. Column 0 takes the writes of those that go on.
        self.last_cells = self.counts.new_zeros(capacity.slots, 1 + 2 * self.beam_size)
        self.totals = torch.zeros_like(self.last_cells, dtype=torch.float32)

    def load(self, batch: Batch) -> None:
        super().load(batch)
        self.counts.zero_()

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        size = self.beam_size
        is_eos = candidates.tokens == self.eos
        leading_scores = candidates.scores[:, :size]
        finishing = is_eos[:, :size] & (leading_scores > -torch.inf)
        slots = beam.slots.unsqueeze(1)
        counts = finishing.cumsum(1).add_(self.counts[slots])
        places = (slots, counts * finishing)
        self.last_cells[places] = beam.cells.gather(1, candidates.parents[:, :size])
        self.totals[places] = leading_scores
        self.counts.index_copy_(0, beam.slots, counts[:, -1])

        going_on = candidates._replace(scores=candidates.scores.masked_fill(is_eos, -torch.inf))
        survivors = going_on.chosen(is_eos.byte().argsort(dim=1, stable=True)[:, :size])
        done = survivors.scores[:, 0].isneginf() | (counts[:, -1] >= size)
        return self._feedable(survivors), done

    def finished(self, trellis: Trellis, sentences: int) -> Finished:
        part = (slice(sentences), slice(1, 1 + self.beam_size))
        kept = torch.arange(self.beam_size) < self.counts[:sentences, None].cpu()
        return self._ending_in_eos(self.last_cells[part], self.totals[part], kept)


class FirstUntilHopeless(FirstToFinish):
    """For sentences with required phrases, where only a row or two can finish at each step.

    One of those also stops once it has the hypotheses that are wanted, and no row could beat them
    even if its next few tokens were free.
    """

    FREE_TOKENS = 3

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking, wanted: int):
        super().__init__(capacity, eos, ranking)
        self.wanted = wanted
        self.cells_per_position = capacity.cells_per_position
        self.has_phrases = torch.zeros_like(self.counts, dtype=torch.bool)

    def load(self, batch: Batch) -> None:
        super().load(batch)
        fill(self.has_phrases, [bool(goal.required) for goal in batch.goals])
        self.totals.fill_(-torch.inf)

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        survivors, done = super().settle(candidates, beam)
        # The best row takes column 0, which holds no hypothesis.
        totals = self.totals.index_select(0, beam.slots)
        lengths = self.last_cells.index_select(0, beam.slots) // self.cells_per_position
        totals[:, 0], lengths[:, 0] = survivors.scores.amax(1), beam.steps + self.FREE_TOKENS
        scores = self.ranking(totals, lengths + 1, self.expected_lengths[beam.slots, None])
        is_beaten = (scores > scores[:, :1]).sum(1) >= self.wanted
        return survivors, done | (is_beaten & self.has_phrases[beam.slots])


class FreezeInBeam(Ending):
    """Sockeye's ending: a hypothesis that ends is ranked once, and goes on competing for a row."""

    def __init__(self, capacity: Capacity, eos: int, ranking: Ranking, stops_at_first: bool):
        super().__init__(capacity, eos, ranking)
        self.stops_at_first = stops_at_first
        # [slots, K] by row of the beam. The total of a row that has not ended is -inf.
        self.totals = torch.zeros(capacity.slots, self.beam_size, device=capacity.device)
        self.last_cells = torch.zeros_like(self.totals, dtype=torch.long)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        scores.force(beam.tokens, beam.after(self.eos), free=True)

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        sums, tokens, parents = self._feedable(candidates)
        slots, has_ended = beam.slots.unsqueeze(1), tokens == self.eos
        was_frozen = beam.after(self.eos).gather(1, parents)
        is_finished = has_ended & (sums > -torch.inf)
        for table, new, otherwise in (
            (self.totals, sums, -torch.inf),
            (self.last_cells, beam.cells.gather(1, parents), 0),
        ):
            rows = torch.where(was_frozen, table[slots, parents], new)
            rows.masked_fill_(~is_finished, otherwise)
            table[beam.slots] = torch.where(beam.done.unsqueeze(1), table[beam.slots], rows)
        ranked = self.ranking(sums, beam.steps.unsqueeze(1) + 1, self.expected_lengths[slots])
        sums = torch.where(is_finished & ~was_frozen, ranked, sums)
        done = has_ended.all(1) | is_finished.any(1) if self.stops_at_first else has_ended.all(1)
        return Candidates(sums, tokens, parents), done

    def finished(self, trellis: Trellis, sentences: int) -> Finished:
        totals = self.totals[:sentences]
        return self._ending_in_eos(self.last_cells[:sentences], totals, totals > -torch.inf)


class FixedSteps(Ending):
    """Caffe2's ending: nothing finishes, and a hypothesis is a path from any EOS or the last step.

    With `stops_at_eos` and one row, it is the greedy decoder's.
    """

    def __init__(
        self, capacity: Capacity, eos: int, ranking: Ranking, stops_at_eos: bool, reports: bool
    ):
        super().__init__(capacity, eos, ranking)
        self.stops_at_eos = stops_at_eos
        self.reports = reports
        self.limits = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        self.steps = torch.zeros_like(self.limits)

    def load(self, batch: Batch) -> None:
        super().load(batch)
        fill(self.limits, batch.limits)
        self.steps.zero_()

    def settle(self, candidates: Candidates, beam: Beam) -> tuple[Candidates, Tensor]:
        survivors = self._feedable(candidates)
        self.steps.index_copy_(0, beam.slots, beam.steps + ~beam.done)
        stopped = survivors.tokens == self.eos if self.stops_at_eos else survivors.scores.isneginf()
        return survivors, stopped.all(1) | (beam.steps >= self.limits[beam.slots])

    def finished(self, trellis: Trellis, sentences: int) -> Finished:
        steps = self.steps[:sentences].cpu().numpy()[:, None, None]
        count = int(steps.max())
        # [cells] -> [B, T, K], without the initial row
        tokens, parent_cells, totals = (
            table.reshape(count + 1, -1, self.beam_size)[1:, :sentences].swapaxes(0, 1)
            for table in trellis.on_host(count + 1)
        )
        lengths = np.arange(1, count + 1)[:, None]
        ends = (lengths == steps) | ((tokens == self.eos) & (lengths < steps))
        totals = np.where(ends, totals, -np.inf).reshape(sentences, -1).astype(np.float32)
        best = np.argsort(-totals, kind="stable")[:, : self.beam_size]
        owners, ranks = np.isfinite(np.take_along_axis(totals, best, 1)).nonzero()
        places = best[owners, ranks]
        cells = (owners, places // self.beam_size, places % self.beam_size)
        return Finished(owners, parent_cells[cells], tokens[cells], totals[owners, places])

    def lattices(self, trellis: Trellis, sentences: int) -> list[Lattice | None]:
        if not self.reports:
            return super().lattices(trellis, sentences)
        return [trellis.lattice(*each) for each in enumerate(self.steps[:sentences].tolist())]
