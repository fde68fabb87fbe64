"""Avoided phrases: a token that would complete one is banned."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.phrase_index import (
    EMPTY_STEM,
    PAIR,
    ROOT,
    START_WORD,
    UNLISTED,
    PhraseIndex,
)
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent, Inherited
from fairseq_plugin.search.trellis import Trellis

# The rows of one table that holds a `PhraseIndex`'s three.
SPELLING, TRIE, BANS = slice(0, 2), slice(2, 4), slice(4, 7)
KEYS = slice(0, 5, 2)


class AvoidPhrases(LogitsProcessor):
    """A hypothesis's state is its word's stem, and a trie node for each word that a match spans.

    Each list of phrases has a region of the table and a range of keys, so all stay sorted together.
    """

    only_lowers = True

    def __init__(
        self,
        capacity: Capacity,
        continues: Tensor,  # [V] whether the next token is part of the same word
        pad: int,
        lists: int,
        entries: int,  # of each list
        bans: Sequence[int],  # the most with one key, for each number of words before the last
    ):
        self.continues = continues
        self.pad = pad
        self.width = entries + 1  # a last column that matches no key takes searches past the end
        self.key_range = (entries + START_WORD + 1) * PAIR
        empty = np.stack([self._region(None, number) for number in range(lists)], 1)
        self.table = upload(empty, capacity.device)  # [7, lists, width]
        self.offsets = [torch.arange(count, device=capacity.device) for count in bans]
        self.states = Inherited(capacity, 1 + len(bans), torch.long)
        self.first_state = [UNLISTED, ROOT, *[UNLISTED] * (len(bans) - 1)]
        self.exempt: Tensor | None = None  # [slots, phrases + 1]

    def _region(self, index: PhraseIndex | None, number: int) -> np.ndarray:
        region = np.zeros((BANS.stop, self.width), dtype=np.int64)
        region[KEYS], region[BANS][1] = self.key_range - 1, self.pad
        for rows, table in zip((SPELLING, TRIE, BANS), index.tables if index else (), strict=False):
            region[rows, : table.shape[1]] = table
        region[KEYS] += number * self.key_range
        return region

    def _first_keys(self, beam: Beam) -> Tensor | int:
        """Return where the keys of each sentence's list start."""
        return 0

    def admit(self, admission: Admission) -> None:
        self.states.start(admission, self.first_state)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        table, first_keys = self.table.flatten(1), self._first_keys(beam)

        def look_up(rows: slice, first: Tensor, second: Tensor) -> Tensor:
            keys, (known, values) = torch.add(second, first, alpha=PAIR) + first_keys, table[rows]
            places = torch.searchsorted(known, keys)
            return values[places].masked_fill_(known[places] != keys, UNLISTED)

        state = self.states.of(beam, beam.parents)
        stems, nodes = state[:, :, :1], state[:, :, 1:]
        tokens, is_first = beam.tokens.unsqueeze(2), (beam.steps == 0).view(-1, 1, 1)
        made = look_up(SPELLING, stems, tokens).masked_fill_(is_first, START_WORD)
        in_word = self.continues[tokens] & ~is_first
        after_word = torch.cat([nodes[:, :, :1], look_up(TRIE, nodes[:, :, :-1], made)], 2)
        stems, nodes = (
            made.masked_fill(~in_word, EMPTY_STEM),
            torch.where(in_word, nodes, after_word),
        )
        self.states.store(beam, torch.cat([stems, nodes], 2))

        ban_keys, ban_tokens, ban_phrases = table[BANS]
        keys = torch.add(stems, nodes, alpha=PAIR) + first_keys
        firsts, ends = (torch.searchsorted(ban_keys, keys, right=side) for side in (False, True))
        # A short run of bans repeats its last one, and an empty one bans pad.
        firsts.masked_fill_(firsts == ends, len(ban_keys) - 1)
        lasts = torch.maximum(ends - 1, firsts)
        for level, offsets in enumerate(self.offsets):
            entries = (firsts[:, :, level, None] + offsets).clamp_(max=lasts[:, :, level, None])
            banned = ban_tokens[entries]
            if self.exempt is not None:
                is_exempt = self.exempt[beam.slots.view(-1, 1, 1), ban_phrases[entries]]
                banned.masked_fill_(is_exempt, self.pad)
            scores.logits.scatter_(2, banned, -torch.inf)


class AvoidListed(AvoidPhrases):
    """One list for all sentences."""

    def __init__(self, capacity: Capacity, continues: Tensor, pad: int, index: PhraseIndex):
        super().__init__(capacity, continues, pad, 1, index.entries, index.most_bans)
        self.table[:, 0] = upload(self._region(index, 0), capacity.device)
        if capacity.required_width:
            self.exempt = continues.new_zeros(capacity.slots, len(index.numbers) + 1)

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        if self.exempt is not None:
            exempt = np.zeros((len(admission.requests), self.exempt.size(1)), dtype=bool)
            for row, request in zip(exempt, admission.requests, strict=True):
                row[list(request.exempt)] = True
            admission.put(self.exempt, exempt)


class AvoidOwn(AvoidPhrases):
    """A list for each sentence, in the region of its slot."""

    def __init__(self, capacity: Capacity, continues: Tensor, pad: int):
        bans = [capacity.avoided_bans] * capacity.avoided_words
        super().__init__(capacity, continues, pad, capacity.slots, capacity.avoided_entries, bans)

    def _first_keys(self, beam: Beam) -> Tensor | int:
        return beam.slots.view(-1, 1, 1) * self.key_range

    def admit(self, admission: Admission) -> None:
        super().admit(admission)
        pairs = zip(admission.requests, admission.slots.tolist(), strict=True)
        regions = np.stack([self._region(each.avoided, slot) for each, slot in pairs], 1)
        for table, rows in zip(self.table, regions, strict=True):
            admission.put(table, rows)
