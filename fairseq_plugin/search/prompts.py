"""Takes all the forced steps of a long prefix in one pass (a prefill).

Each position of a prompt is treated as a sentence of its own, with a beam of one. So the search's
own processors score the forced tokens, and the result is that of taking the steps in turn.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels.in_pytorch import without_nan
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.capacity import SHORTEST_PROMPT, Capacity
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis

# A pass takes whole sequences up to about this many positions, which bounds its memory.
POSITIONS_AT_ONCE = {"cpu": 1024, "cuda": 16384}


class Prompt(NamedTuple):
    request: Request
    place: int  # in the beam
    pages: np.ndarray  # one for the start token, and one for each forced token
    source_rows: np.ndarray

    @property
    def length(self) -> int:
        return len(self.pages) - 1

    @property
    def tokens(self) -> tuple[int, ...]:
        return (self.request.start_token, *self.request.prefix[: self.length])


class Prefill(NamedTuple):
    """What a scorer needs to take the N positions of some prompts."""

    prompts: Sequence[Prompt]
    tokens: np.ndarray  # [N] the input at each position
    cache_slots: Tensor  # [N]
    parts: Sequence[Beam]  # the same positions, as many at a time as there is room for logits
    extent: Extent


class PrefillScorer(Protocol):
    def prefill(self, prefill: Prefill) -> Iterator[Scores]:
        """Fill the cache, and yield the scores of each part."""


def runs_of(lengths: np.ndarray, device: torch.device) -> list[slice]:
    """Split sequences into runs that one pass can take."""
    most = POSITIONS_AT_ONCE.get(device.type, POSITIONS_AT_ONCE["cpu"])
    _, firsts = np.unique((lengths.cumsum() - lengths) // most, return_index=True)
    return list(map(slice, firsts.tolist(), [*firsts[1:].tolist(), len(lengths)]))


class PromptReader:
    """Takes prompts in one pass, for a search whose parts keep no state from step to step."""

    def __init__(
        self,
        capacity: Capacity,
        scorer: PrefillScorer,
        processors: Sequence[LogitsProcessor],
        pad: int,
        ends: Sequence[int],  # EOS comes first
        live_rows: int,  # how many hypotheses a forced step leaves
    ):
        self.capacity = capacity
        self.scorer = scorer
        self.processors = processors
        self.eos, self.stops = ends[0], {pad, *ends}
        self.is_live = np.arange(capacity.beam_size) < live_rows

    def length(self, request: Request) -> int:
        """Return how many tokens of the prefix to take in one pass. Steps take the rest."""
        forced = takewhile(lambda token: token not in self.stops, request.prefix[: request.limit])
        length = len(list(forced))
        return length if length >= SHORTEST_PROMPT else 0

    def read(self, prompts: Sequence[Prompt], beam: Beam, trellis: Trellis) -> None:
        """Move sentences that have just started to the ends of their prompts."""
        lengths = np.array([prompt.length for prompt in prompts])
        for run in runs_of(lengths, self.capacity.device):
            self._read(prompts[run], lengths[run], beam, trellis)

    def _read(
        self, prompts: Sequence[Prompt], lengths: np.ndarray, beam: Beam, trellis: Trellis
    ) -> None:
        device, size = self.capacity.device, self.capacity.beam_size
        # These are [P, T + 1]. Past a prompt's end they repeat its start.
        is_used = np.arange(lengths.max() + 1) <= lengths[:, None]
        tokens, first_slots = np.zeros((2, *is_used.shape), dtype=np.int64)
        tokens[is_used] = np.concatenate([prompt.tokens for prompt in prompts])
        first_slots[is_used] = np.concatenate([prompt.pages for prompt in prompts]) * size
        first_slots = np.where(is_used, first_slots, first_slots[:, :1])
        owners, steps = is_used[:, 1:].nonzero()  # [N]

        written = upload((first_slots[owners, steps + 1, None] + np.arange(size)).ravel(), device)
        forced = np.where(self.is_live, tokens[owners, steps + 1, None], self.eos)
        trellis.tokens.rows.index_copy_(0, written, upload(forced.ravel(), device))
        parents = first_slots[owners, steps]
        trellis.parents.rows.index_copy_(0, written, upload(parents.repeat(size), device))

        places = upload([prompt.place for prompt in prompts], device)
        histories, own = upload(first_slots, device), upload(owners, device)
        inputs, cache_slots = tokens[owners, steps], upload(parents, device)
        nothing = torch.zeros_like(own)
        positions = Beam(
            slots=beam.slots[places][own],
            steps=upload(steps, device),
            done=nothing.bool(),
            next_pages=nothing.unsqueeze(1),
            tokens=upload(inputs[:, None], device),
            scores=nothing.float().unsqueeze(1),
            parents=nothing.unsqueeze(1),
            cache_slots=cache_slots.unsqueeze(1),
            indirection=histories[own].unsqueeze(1),
        )
        rows = self.capacity.logit_rows
        parts = [positions.select(slice(i, i + rows)) for i in range(0, len(owners), rows)]
        source_width = max(prompt.request.source_width for prompt in prompts)
        extent = Extent(0, int(steps.max()), source_width, steps_left=1, in_prefix=True)
        prefill = Prefill(prompts, inputs, cache_slots, parts, extent)
        log_probs = torch.zeros(len(prompts), int(lengths.max()), device=device)
        log_probs[own, positions.steps] = torch.cat([*self._score(prefill, trellis)])
        sums = without_nan(log_probs.cumsum(1))[own, positions.steps].unsqueeze(1)
        sums = torch.where(upload(self.is_live, device), sums, -torch.inf)
        trellis.scores.rows.index_copy_(0, written, sums.view(-1))

        last_slots = first_slots[np.arange(len(prompts)), lengths, None] + np.arange(size)
        self._move(beam, trellis, places, upload(lengths, device), histories, last_slots)

    def _score(self, prefill: Prefill, trellis: Trellis) -> Iterator[Tensor]:
        """Yield the forced tokens' log-probabilities, part by part."""
        for part, scores in zip(prefill.parts, self.scorer.prefill(prefill), strict=True):
            trellis.record(part, scores)
            for processor in self.processors:
                processor.apply(scores, part, trellis, prefill.extent)
            assert scores.forced is not None
            yield (scores.forced.logits - scores.normaliser).squeeze(1)

    def _move(
        self,
        beam: Beam,
        trellis: Trellis,
        places: Tensor,
        lengths: Tensor,
        histories: Tensor,
        last_slots: np.ndarray,
    ) -> None:
        """Set the beam to the last page that was written."""
        cache_slots = upload(last_slots, places.device)
        beam.steps[places] = lengths
        beam.cache_slots[places] = cache_slots
        beam.tokens[places] = trellis.tokens.rows[cache_slots]
        beam.scores[places] = trellis.scores.rows[cache_slots]
        beam.indirection[places, :, : histories.size(1)] = histories.unsqueeze(1)
        beam.indirection[places, :, lengths] = cache_slots
