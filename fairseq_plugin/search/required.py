"""Required phrases, by dynamic beam allocation (Post and Vilar, 2018; Hu et al., 2019)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fairseq_plugin.search.rules import Rule
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.selectors import NO_TOKEN, TopK
from fairseq_plugin.search.state import (
    Batch,
    Beam,
    Candidates,
    Capacity,
    Inherited,
    Phrase,
    Window,
    fill,
)
from fairseq_plugin.search.trellis import Trellis


class Columns(NamedTuple):
    """`[B, 1, C]`: a sentence's phrases end to end. Spare columns are empty phrases, and met."""

    tokens: Tensor
    depths: Tensor  # in the phrase, from 1
    worth: Tensor  # the phrase's length in its last column, and 0 in the others
    previous: Tensor  # the column that has to be reached first
    last: Tensor  # the phrase's last column


class RequirePhrases(Rule):
    """Follows every partial match at once, and keeps EOS back until all the phrases are met.

    A column is reached when the output ends with its phrase up to there. A met phrase's columns
    stay reached. A hypothesis that is running out of steps has its phrases forced.
    """

    def __init__(self, capacity: Capacity, continues: Tensor, eos: int, ordered: bool, slack: int):
        self.continues = continues  # [V] whether the next token is part of the same word
        self.eos = eos
        self.ordered = ordered
        self.slack = slack  # 1 if the last step is not kept for EOS
        self.width = capacity.required_width + 1
        shape = (capacity.slots, len(Columns._fields), self.width)
        self.table = torch.zeros(shape, dtype=torch.long, device=capacity.device)
        self.spare_steps = self.table.new_zeros(capacity.slots, 1)
        self.fewest_spare_steps = 0
        # The columns that are met, and then those that the next token can reach.
        self.states = Inherited(capacity, 2 * self.width, torch.bool)

    def load(self, batch: Batch) -> None:
        fill(self.table.mT, [self._columns(goal.required) for goal in batch.goals])
        rooms = [[goal.limit + self.slack - sum(map(len, goal.required))] for goal in batch.goals]
        fill(self.spare_steps, rooms)
        self.fewest_spare_steps = min(rooms)[0]
        self.states.table.zero_()
        self.states.table[:, :, : self.width] = self.table[:, 1:2] == 0

    def _columns(self, phrases: Sequence[Phrase]) -> list[tuple[int, ...]]:
        spare = (NO_TOKEN, 0, 0, 0, 0)
        columns: list[tuple[int, ...]] = [spare]
        ends: dict[Phrase, int] = {}  # a phrase that is given twice must come twice
        for phrase in phrases:
            previous = len(columns) - 1 if self.ordered else ends.get(phrase, 0)
            last = ends[phrase] = len(columns) + len(phrase) - 1
            for depth, token in enumerate(phrase, 1):
                columns.append((token, depth, depth * (depth == len(phrase)), previous, last))
                previous = len(columns) - 1
        return columns + [spare] * (self.width - len(columns))

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        columns = self.columns(beam)
        reached, met = self.reach(columns, beam, beam.tokens, beam.parents)
        tokens_met = (met * columns.worth).sum(2)
        is_late = beam.steps.unsqueeze(1) - tokens_met >= self.spare_steps[beam.slots]
        # A phrase starts a word, unless there is no time left to finish the word before it.
        may_start = (is_late | ~self.continues[beam.tokens]).unsqueeze(2)
        wanted = reached.gather(2, columns.previous.expand_as(met)) & ~met
        wanted &= may_start | (columns.depths > 1)
        self.states.store(beam, torch.cat([met, wanted], 2))

        is_unmet = ~met.all(2)
        scores.logits[:, :, self.eos].masked_fill_(is_unmet, -torch.inf)
        if window.last_step >= self.fewest_spare_steps:
            deepest = (wanted * columns.depths).argmax(2)
            rows = is_late & is_unmet
            rows = rows if scores.forced is None else rows & ~scores.forced.rows
            scores.force(columns.tokens.squeeze(1).gather(1, deepest).clamp_(min=0), rows)

    def columns(self, beam: Beam) -> Columns:
        return Columns(*self.table.index_select(0, beam.slots).split(1, 1))

    def reach(
        self, columns: Columns, beam: Beam, tokens: Tensor, parents: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`[B, N, C]` after `[B, N]` tokens: the columns reached, and those of met phrases."""
        kept, wanted = self.states.of(beam, parents).chunk(2, 2)
        reached = kept | (wanted & (tokens.unsqueeze(2) == columns.tokens))
        return reached, reached.gather(2, columns.last.expand_as(reached))

    def wanted_tokens(self, columns: Columns, beam: Beam) -> Tensor:
        """`[B, K, C]` that advance a row of the beam."""
        wanted = self.states.table[:, : beam.tokens.size(1), self.width :][beam.slots]
        return torch.where(wanted, columns.tokens, NO_TOKEN)


class DynamicAllocation:
    """Deals the beam out among banks of equal progress, starting with the most advanced."""

    def __init__(self, phrases: RequirePhrases, plain: TopK):
        self.phrases = phrases
        self.plain = plain

    def load(self, batch: Batch) -> None:
        pass

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        columns = self.phrases.columns(beam)
        tokens = self.phrases.wanted_tokens(columns, beam)
        tokens[:, :, :1] = self.plain.best_of_rows(scores, 1)  # the first column is always spare
        both = zip(
            self.plain.select(scores, beam), self.plain.offer(scores, beam, tokens), strict=True
        )
        offers = _distinct_by_score(Candidates(*(torch.cat(pair, 1) for pair in both)))

        reached, met = self.phrases.reach(columns, beam, offers.tokens, offers.parents)
        banks = (met * columns.worth).sum(2) + ((reached & ~met) * columns.depths).amax(2)
        width = self.phrases.width
        in_bank = banks.unsqueeze(2) == torch.arange(width, device=banks.device)
        ranks = in_bank.cumsum(1).gather(2, banks.unsqueeze(2)).squeeze(2)
        turns = banks.sub(ranks, alpha=width).masked_fill_(offers.scores.isneginf(), -(2**62))
        return offers.chosen(turns.topk(self.plain.count).indices)


def _distinct_by_score(offers: Candidates) -> Candidates:
    keys = torch.add(offers.tokens, offers.parents, alpha=2**31)
    keys, order = keys.masked_fill_(offers.scores.isneginf(), -1).sort(1)
    sums = offers.scores.gather(1, order)
    sums[:, 1:].masked_fill_(keys[:, 1:] == keys[:, :-1], -torch.inf)
    sums, places = sums.sort(dim=1, descending=True, stable=True)
    return offers.chosen(order.gather(1, places))._replace(scores=sums)
