"""Avoided phrases: a token that would complete one is banned."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fairseq_plugin.search.phrase_index import EMPTY_STEM, PAIR, START_WORD, UNLISTED, PhraseIndex
from fairseq_plugin.search.rules import Rule
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Batch, Beam, Capacity, Inherited, Window
from fairseq_plugin.search.trellis import Trellis

NO_KEY = 2**63 - 1


class AvoidPhrases(Rule):
    """A hypothesis's state is its word's stem, and a trie node for each word that a match spans."""

    def __init__(
        self, capacity: Capacity, continues: Tensor, pad: int, entries: int, bans: Sequence[int]
    ):
        self.continues = continues  # [V] whether the next token is part of the same word
        self.pad = pad
        # A last column that matches no key takes the searches that run off the end.
        self.spelling, self.trie, self.bans = (
            torch.zeros(rows, entries + 1, dtype=torch.long, device=capacity.device)
            for rows in (2, 2, 3)
        )
        self.offsets = [torch.arange(count, device=capacity.device) for count in bans]
        self.states = Inherited(capacity, 1 + len(bans), torch.long)
        self.exempt: Tensor | None = None  # [slots, phrases + 1]

    def _copy_in(self, index: PhraseIndex | None) -> None:
        buffers = (self.spelling, self.trie, self.bans)
        for buffer in buffers:
            buffer[0], buffer[1:] = NO_KEY, 0
        self.bans[1] = self.pad
        for buffer, table in zip(buffers, index.tables if index else (), strict=False):
            buffer[:, : table.shape[1]] = torch.from_numpy(table)

    def _start(self, roots: Tensor | int) -> None:
        self.states.table.zero_()
        self.states.table[:, :, 1] = roots

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        state = self.states.of(beam, beam.parents)
        stems, nodes = state[:, :, :1], state[:, :, 1:]
        tokens, is_first = beam.tokens.unsqueeze(2), (beam.steps == 0).view(-1, 1, 1)
        made = _look_up(self.spelling, stems, tokens).masked_fill_(is_first, START_WORD)
        in_word = self.continues[tokens] & ~is_first
        after_word = torch.cat([nodes[:, :, :1], _look_up(self.trie, nodes[:, :, :-1], made)], 2)
        stems, nodes = (
            made.masked_fill(~in_word, EMPTY_STEM),
            torch.where(in_word, nodes, after_word),
        )
        self.states.store(beam, torch.cat([stems, nodes], 2))

        keys = torch.add(stems, nodes, alpha=PAIR)
        firsts, ends = (
            torch.searchsorted(self.bans[0], keys, right=side) for side in (False, True)
        )
        # A short run of bans repeats its last one, and an empty one bans pad.
        firsts.masked_fill_(firsts == ends, self.bans.size(1) - 1)
        lasts = torch.maximum(ends - 1, firsts)
        for level, offsets in enumerate(self.offsets):
            entries = (firsts[:, :, level, None] + offsets).clamp_(max=lasts[:, :, level, None])
            banned = self.bans[1].take(entries)
            if self.exempt is not None:
                phrases = self.bans[2].take(entries)
                banned.masked_fill_(self.exempt[beam.slots.view(-1, 1, 1), phrases], self.pad)
            scores.logits.scatter_(2, banned, -torch.inf)


class AvoidListed(AvoidPhrases):
    """One list for all sentences."""

    def __init__(self, capacity: Capacity, continues: Tensor, pad: int, index: PhraseIndex):
        super().__init__(capacity, continues, pad, index.entries, index.most_bans)
        self._copy_in(index)
        if capacity.required_width:
            self.exempt = continues.new_zeros(capacity.slots, len(index.numbers) + 1)

    def load(self, batch: Batch) -> None:
        self._start(1)
        if self.exempt is not None:
            self.exempt.zero_()
            for slot, goal in enumerate(batch.goals):
                self.exempt[slot, list(goal.exempt)] = True


class AvoidOwn(AvoidPhrases):
    """A list for each sentence."""

    def __init__(self, capacity: Capacity, continues: Tensor, pad: int):
        bans = [capacity.avoided_bans] * capacity.avoided_words
        super().__init__(capacity, continues, pad, capacity.avoided_entries, bans)
        self.slots = torch.arange(capacity.slots, device=capacity.device).unsqueeze(1)

    def load(self, batch: Batch) -> None:
        self._copy_in(batch.avoided)
        self._start(self.slots + batch.first + 1)


def _look_up(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
    keys = torch.add(second, first, alpha=PAIR)
    places = torch.searchsorted(table[0], keys)
    return table[1].take(places).masked_fill_(table[0].take(places) != keys, UNLISTED)
