"""An output layer in int8 whose logits are exact where a plain search will read them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import native
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.search.state import Beam

# A row offers at most twice the beam. This many more are redone, for those that int8 ranks too low
# and those that are banned, and so that the normaliser is made mostly of exact logits.
SPARE_TOKENS = 22

# These may have any value. Every other field must have its default, so a new one is exact until it
# is listed here.
HARMLESS = {
    *("vocabulary", "pad", "unk", "eos", "other_ends", "continuing_tokens", "factor_starts"),
    *("beam_size", "wanted", "style", "stops_at_first", "ranking", "post_eos_penalty"),
    *("min_length", "exact_length", "no_repeat_ngram_size", "bans_unk", "suppressed_tokens"),
    *("diverse_groups", "diversity_rate", "phrases_are_ordered", "sums_probabilities"),
    *("wants_attention", "wants_graph", "wants_lattice"),
    "unprinted_tokens",
    *("slots", "positions", "source_width", "prefix_width", "has_prompts", "device"),
}


def reads_only_the_best(settings: SearchSettings, capacity: Capacity) -> bool:
    """Return whether a search takes nothing but a row's likeliest tokens, a prefix and EOS."""
    # These fields have no default, and are harmless only at some values.
    is_plain = {
        "member_weights": len(settings.member_weights) == 1,
        "lm_weight": not settings.lm_weight,
        "temperature": settings.temperature == 1,
        "unk_penalty": settings.unk_penalty >= 0,
    }
    return all(
        is_plain.get(field.name, getattr(record, field.name) == field.default)
        for record in (settings, capacity)
        for field in dataclasses.fields(record)
        if field.name not in HARMLESS
    )


class ScreenedOutput:
    def __init__(self, layer: native.ScreenedLayer, capacity: Capacity, ends: Sequence[int]):
        self.layer = layer
        self.best_count = 2 * capacity.beam_size + SPARE_TOKENS
        self.last_step = capacity.prefix_width  # stands for all the steps after a prefix
        # These are the tokens that may be forced at each step: the prefix's, and then the ends.
        self.pinned = torch.tensor([0, *ends]).repeat(capacity.slots, self.last_step + 1, 1)

    def admit(self, admission: Admission) -> None:
        prefixes = np.zeros((len(admission.requests), self.last_step + 1), dtype=np.int64)
        for row, request in zip(prefixes, admission.requests, strict=True):
            row[: len(request.prefix)] = request.prefix
        admission.put(self.pinned[:, :, 0], prefixes)

    def __call__(self, hidden: Tensor, beam: Beam, out: Tensor) -> tuple[Tensor, Tensor]:
        """Write the `[B * K, V]` logits to `out`, and return their normaliser and block maxima."""
        pinned = self.pinned[beam.slots, beam.steps.clamp(max=self.last_step)]
        pinned = pinned.repeat_interleave(beam.tokens.size(1), 0)
        return self.layer(hidden, out, self.best_count, pinned)
