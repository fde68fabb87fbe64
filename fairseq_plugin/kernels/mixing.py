"""The one way in which an ensemble's members are mixed, for any kind of model."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def mix_log_probs(
    members: Sequence[Tensor],
    weights: Sequence[float],
    sums_probabilities: bool,
    normalisers: Sequence[Tensor] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the log of the weighted sum of probabilities, or the weighted sum of their logs.

    The members are `[..., V]` log-probabilities, or logits from which the `[...]` normalisers
    have still to be subtracted. The result is in fp32.
    """
    if normalisers is None:
        normalisers = [torch.zeros_like(members[0][..., 0], dtype=torch.float32)] * len(members)
    pairs = list(zip(weights, normalisers, strict=True))
    if sums_probabilities:
        shifts = [(math.log(weight) - normaliser).unsqueeze(-1) for weight, normaliser in pairs]
        total = torch.add(members[0], shifts[0], out=out)
        for logits, shift in zip(members[1:], shifts[1:], strict=True):
            total = torch.logaddexp(total, logits + shift, out=out)
        return total
    shift = torch.stack([normaliser * -weight for weight, normaliser in pairs]).sum(0)
    total = torch.add(shift.unsqueeze(-1), members[0], alpha=weights[0], out=out)
    for logits, weight in zip(members[1:], weights[1:], strict=True):
        total.add_(logits, alpha=weight)
    return total
