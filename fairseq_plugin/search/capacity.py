"""The room that a search needs for its requests, and how they are handed to its parts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, Rows
from fairseq_plugin.search.request import Request

# Beyond the length limit come the start token, the token after the last step, and the one that a
# graph writes again and again until the host hears that the sentence has ended.
SPARE_POSITIONS = 3
# Lengths are rounded up to this, so that later requests usually fit the same buffers and graphs.
LENGTH_GRAIN = 64
# A prefix of this many tokens is a prompt, which is taken in one pass. Its positions' logits are
# made at least PROMPT_ROWS at a time, which pays for reading the output layer.
SHORTEST_PROMPT, PROMPT_ROWS = 8, 128


class Admission(NamedTuple):
    """The requests that join a search together, and what has to be copied in for them."""

    requests: Sequence[Request]
    slots: np.ndarray  # [N] where each of them goes in the tables of the search's parts
    source_rows: Sequence[np.ndarray]  # each one's rows of the source cache
    running: Mapping[int, Request]  # by slot, all that are being decoded, these included
    writes: list[tuple[Rows, np.ndarray]]  # these are made together, once every part has had a say

    def put(self, table: Tensor, values: ArrayLike, rows: np.ndarray | None = None) -> None:
        """Have values written to the requests' slots of a table, or to other rows of it.

        One number may stand for a whole row, or for all the rows.
        """
        self.writes.append((Rows(table, self.slots if rows is None else rows), np.asarray(values)))


@dataclass(frozen=True)
class Capacity:
    """The sizes that a search's tables are allocated for. Only the paged cache grows later."""

    slots: int
    beam_size: int
    positions: int
    source_width: int
    prefix_width: int
    device: torch.device
    required_width: int = 0  # a sentence's required tokens
    shortlist_width: int = 0  # the tokens of all the running sentences together
    # These three size a sentence's own avoided phrases: see PhraseIndex.
    avoided_entries: int = 0
    avoided_words: int = 0
    avoided_bans: int = 0
    has_prompts: bool = False

    @classmethod
    def of(cls, requests: Collection[Request], beam_size: int, device: torch.device) -> "Capacity":
        """Return what these requests need, to be decoded together."""
        avoided = [each.avoided for each in requests if each.avoided]
        required = max(sum(map(len, each.required)) for each in requests)
        return cls(
            slots=len(requests),
            beam_size=beam_size,
            positions=_rounded(max(each.limit for each in requests) + SPARE_POSITIONS),
            source_width=_rounded(max(each.source_width for each in requests)),
            prefix_width=_rounded(max(map(_prefix_width, requests))),
            device=device,
            has_prompts=any(len(each.prefix) >= SHORTEST_PROMPT for each in requests),
            required_width=_rounded(required, 4),
            shortlist_width=_rounded(len(shortlisted(requests)), 2 * BLOCK),
            avoided_entries=_rounded(max((each.entries for each in avoided), default=0)),
            avoided_words=max((len(each.most_bans) for each in avoided), default=0),
            avoided_bans=_rounded(max((max(each.most_bans) for each in avoided), default=0), 8),
        )

    @property
    def rows(self) -> int:
        return self.slots * self.beam_size

    @property
    def logit_rows(self) -> int:
        return max(self.rows, PROMPT_ROWS * self.has_prompts)

    def with_room_to_grow(self, keeps_attention: bool) -> "Capacity":
        """Round the lengths up, so that ever longer sentences seldom need new graphs."""
        # A wider source costs almost nothing, unless each step's attention to it is kept.
        width = self.source_width if keeps_attention else max(self.source_width, self.positions)
        positions, width = (n and 1 << (n - 1).bit_length() for n in (self.positions, width))
        return replace(self, positions=positions, source_width=width)

    def joined(self, other: "Capacity") -> "Capacity":
        """Return the least capacity that holds whatever either does."""
        sizes = vars(self).keys() - {"device"}
        larger: Any = {size: max(getattr(self, size), getattr(other, size)) for size in sizes}
        return replace(self, **larger)


def shortlisted(requests: Collection[Request]) -> np.ndarray:
    """Return, in order, the tokens that any of the requests may use."""
    lists = [each.shortlist for each in requests if each.shortlist is not None]
    return np.bincount(np.concatenate(lists)).nonzero()[0] if lists else np.empty(0, np.int64)


def _prefix_width(request: Request) -> int:
    factors = request.prefix_factors
    return max(len(request.prefix), 0 if factors is None else len(factors))


def _rounded(length: int, grain: int = LENGTH_GRAIN) -> int:
    return -(-length // grain) * grain
