"""Required phrases, by dynamic beam allocation (Post and Vilar, 2018; Hu et al., 2019)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Candidates
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Phrase
from fairseq_plugin.search.sampling import Sampler
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.selectors import NO_TOKEN, TopK
from fairseq_plugin.search.state import Beam, Extent, Inherited
from fairseq_plugin.search.trellis import Trellis


class Columns(NamedTuple):
    """`[B, 1, C]`: a sentence's phrases end to end. Spare columns are empty phrases, and met."""

    tokens: Tensor
    depths: Tensor  # in the phrase, from 1
    worth: Tensor  # the phrase's length in its last column, and 0 in the others
    previous: Tensor  # the column that has to be reached first
    last: Tensor  # the phrase's last column
    sorted_tokens: Tensor
    kinds: Tensor  # the token's first place in `sorted_tokens`, which equal tokens share


class RequirePhrases(LogitsProcessor):
    """Follows every partial match at once, and keeps EOS back until all the phrases are met.

    A column is reached when the output ends with its phrase up to there. A met phrase's columns
    stay reached. A hypothesis that is running out of steps has its phrases forced.
    """

    only_lowers = True

    def __init__(
        self,
        capacity: Capacity,
        continues: Tensor,  # [V] whether the next token is part of the same word
        ends: Sequence[int],  # EOS, and any other token that closes the text
        unprinted: Sequence[int],
        ordered: bool,
        slack: int,  # 1 if the last step is not kept for EOS
        sampled: bool,
    ):
        self.continues = continues
        self.ends = ends
        self.unprinted = torch.tensor(unprinted, dtype=torch.long, device=capacity.device)
        self.ordered = ordered
        self.slack = slack
        self.sampled = sampled
        self.width = capacity.required_width + 1
        shape = (capacity.slots, len(Columns._fields), self.width)
        self.table = torch.zeros(shape, dtype=torch.long, device=capacity.device)
        self.spare_steps = self.table.new_zeros(capacity.slots, 1)
        # The columns that are met, and then those that the next token can reach.
        self.states = Inherited(capacity, 2 * self.width, torch.bool)

    def admit(self, admission: Admission) -> None:
        requests = admission.requests
        columns = np.stack([self._columns(each.required) for each in requests])
        admission.put(self.table, columns)
        rooms = [[each.limit + self.slack - sum(map(len, each.required))] for each in requests]
        admission.put(self.spare_steps, rooms)
        met = columns[:, 1] == 0
        self.states.start(admission, np.hstack([met, np.zeros_like(met)]))

    def _columns(self, phrases: Sequence[Phrase]) -> np.ndarray:
        spare = (NO_TOKEN, 0, 0, 0, 0)
        columns: list[tuple[int, ...]] = [spare]
        ends: dict[Phrase, int] = {}  # a phrase that is given twice must come twice
        for phrase in phrases:
            previous = len(columns) - 1 if self.ordered else ends.get(phrase, 0)
            last = ends[phrase] = len(columns) + len(phrase) - 1
            for depth, token in enumerate(phrase, 1):
                columns.append((token, depth, depth * (depth == len(phrase)), previous, last))
                previous = len(columns) - 1
        table = np.array(columns + [spare] * (self.width - len(columns))).T
        ordered = np.sort(table[0])
        return np.vstack([table, ordered, ordered.searchsorted(table[0])])

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        columns = self.columns(beam)
        met, wanted = self.states.of(beam, beam.parents).chunk(2, 2)
        reached = met | (wanted & (beam.tokens.unsqueeze(2) == columns.tokens))
        met = reached.gather(2, columns.last.expand_as(reached))
        tokens_met = (met * columns.worth).sum(2)
        spare_steps = self.spare_steps[beam.slots] + tokens_met - beam.steps.unsqueeze(1)
        is_late = spare_steps <= 0
        # A phrase starts a word, unless a prefix or another phrase leaves it no way to.
        is_in_word = self.continues[beam.tokens]
        may_start = (is_late | ~is_in_word).unsqueeze(2)
        wanted = reached.gather(2, columns.previous.expand_as(met)) & ~met
        wanted &= may_start | (columns.depths > 1)
        self.states.store(beam, torch.cat([met, wanted], 2))

        is_unmet = ~met.all(2)
        # A sample may draw its end, and then gets a phrase instead.
        must_wait = is_unmet & ~wanted.any(2) if self.sampled else is_unmet
        for end in self.ends:
            scores.logits[:, :, end].masked_fill_(must_wait, -torch.inf)
        # A token such as <s> would seem to end the word, which a phrase would then join.
        hidden = scores.logits.index_select(2, self.unprinted)
        hidden.masked_fill_((is_unmet & is_in_word).unsqueeze(2), -torch.inf)
        scores.logits.index_copy_(2, self.unprinted, hidden)
        if self.sampled or extent.steps_left <= self.width:
            depths, tokens = self.deepest(columns, beam)
            rows = is_unmet & (is_late | (depths > 1) if self.sampled else is_late)
            scores.force(tokens, rows if scores.forced is None else rows & ~scores.forced.rows)
            self._finish_words(scores, is_unmet & (spare_steps == 1), tokens)

    def _finish_words(self, scores: Scores, rows: Tensor, wanted: Tensor) -> None:
        """Make the last free token end a word, or a forced phrase would join that word."""
        kept = scores.logits.gather(2, wanted.unsqueeze(2))
        scores.logits.masked_fill_(rows.unsqueeze(2) & self.continues, -torch.inf)
        scores.logits.scatter_(2, wanted.unsqueeze(2), kept)

    def deepest(self, columns: Columns, beam: Beam) -> tuple[Tensor, Tensor]:
        """Return the furthest depth that each row can reach next, or 0, and the token for it."""
        depths, places = (self._wanted(beam) * columns.depths).max(2)
        return depths, columns.tokens.squeeze(1).gather(1, places).clamp_(min=0)

    def columns(self, beam: Beam) -> Columns:
        return Columns(*self.table.index_select(0, beam.slots).split(1, 1))

    def banks(self, columns: Columns, beam: Beam, offers: Candidates) -> Tensor:
        """Return each offer's progress: the tokens of its met phrases and of its deepest match.

        This is worked out once for each row and each kind of token, and then looked up, since
        comparing every offer with every column would be quadratic in the phrases.
        """
        met, wanted = self.states.table[:, : beam.tokens.size(1)][beam.slots].chunk(2, 2)
        is_like_last = columns.tokens == columns.tokens.gather(2, columns.last)
        completes = wanted.gather(2, columns.last.expand_as(wanted)) & is_like_last
        kinds, depths = columns.kinds.expand_as(wanted), (wanted & ~completes) * columns.depths
        # [B, K, kinds]. Kind 0 is that of the spare columns, and stands for any other token.
        banks = torch.zeros_like(depths).scatter_reduce_(2, kinds, depths, "amax")
        banks.scatter_add_(2, kinds, wanted * columns.worth)
        banks += (met * columns.worth).sum(2, keepdim=True)

        known = columns.sorted_tokens.squeeze(1).contiguous()
        kinds = torch.searchsorted(known, offers.tokens).clamp_(max=self.width - 1)
        kinds.masked_fill_(known.gather(1, kinds) != offers.tokens, 0)
        return banks.flatten(1).gather(1, kinds.add_(offers.parents, alpha=self.width))

    def wanted_tokens(self, columns: Columns, beam: Beam) -> Tensor:
        """Return the `[B, K, C]` tokens that would advance each row in its phrases."""
        return torch.where(self._wanted(beam), columns.tokens, NO_TOKEN)

    def _wanted(self, beam: Beam) -> Tensor:
        return self.states.table[:, : beam.tokens.size(1), self.width :][beam.slots]


class PhraseInsteadOfEnd:
    """Selects samples, but writes a missing phrase wherever one of them would have ended."""

    def __init__(self, phrases: RequirePhrases, sampler: Sampler):
        self.phrases = phrases
        self.sampler = sampler

    def admit(self, admission: Admission) -> None:
        self.sampler.admit(admission)

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        drawn = self.sampler.select(scores, beam)
        depths, tokens = self.phrases.deepest(self.phrases.columns(beam), beam)
        instead = self.sampler.offer(scores, beam, tokens.unsqueeze(2)).chosen(drawn.parents)
        has_ended = torch.stack([drawn.tokens == end for end in self.phrases.ends]).any(0)
        is_early = has_ended & (depths > 0).gather(1, drawn.parents)
        return Candidates(
            *(torch.where(is_early, *pair) for pair in zip(instead, drawn, strict=True))
        )


class DynamicAllocation:
    """Groups candidates into banks by their progress in the phrases, and shares the beam out.

    Each bank in turn gives its best remaining candidate, starting with the most advanced bank.
    """

    def __init__(self, phrases: RequirePhrases, plain: TopK):
        self.phrases = phrases
        self.plain = plain

    def select(self, scores: Scores, beam: Beam) -> Candidates:
        columns = self.phrases.columns(beam)
        tokens = self.phrases.wanted_tokens(columns, beam)
        tokens[:, :, :1] = self.plain.best_of_rows(scores, 1)  # the first column is always spare
        both = zip(
            self.plain.select(scores, beam), self.plain.offer(scores, beam, tokens), strict=True
        )
        offers = _distinct_by_score(Candidates(*(torch.cat(pair, 1) for pair in both)))

        # A stable sort keeps each bank in order of score, so a rank is a distance from its start.
        banks, order = self.phrases.banks(columns, beam, offers).sort(dim=1, stable=True)
        ranks = torch.arange(banks.size(1), device=banks.device) - torch.searchsorted(banks, banks)
        turns = banks.sub(ranks, alpha=self.phrases.width)
        turns.masked_fill_(offers.scores.gather(1, order).isneginf(), -(2**62))
        return offers.chosen(order.gather(1, turns.topk(self.plain.count).indices))


def _distinct_by_score(offers: Candidates) -> Candidates:
    keys = torch.add(offers.tokens, offers.parents, alpha=2**31)
    keys, order = keys.masked_fill_(offers.scores.isneginf(), -1).sort(1)
    sums = offers.scores.gather(1, order)
    sums[:, 1:].masked_fill_(keys[:, 1:] == keys[:, :-1], -torch.inf)
    sums, places = sums.sort(dim=1, descending=True, stable=True)
    return offers.chosen(order.gather(1, places))._replace(scores=sums)
