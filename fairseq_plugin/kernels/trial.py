"""Each kernel once, on small inputs, so that one kind can be checked against another."""

import torch
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, BeamState, Candidates, Forced, Kernels, Norm


def run(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    def numbers(*shape: int) -> Tensor:
        return torch.arange(torch.Size(shape).numel(), device=device).view(shape)

    memory = numbers(80, 128).sin().to(dtype)
    plan = kernels.plan_attention(numbers(1, 2, 40), numbers(1) + 37, 2, memory)
    queries, residual = (half.contiguous() for half in memory[:2].chunk(2, 1))
    mixed = kernels.attend(queries, memory, plan)
    normed = kernels.add_norm(queries, residual, Norm(residual[0], residual[1], 1e-5))

    # No two logits of a row are equal in any precision, since ties may break either way.
    logits = (numbers(2, 2 * BLOCK) * 37 % 256 / 16).to(dtype)
    normaliser, maxima = kernels.normalise(logits)
    offsets = (numbers(2) * 0.03 - normaliser).unsqueeze(0)
    forced = Forced(numbers(1, 2) == 1, numbers(1, 2), logits[:, 83].unsqueeze(0))
    ceilings = None if maxima is None else maxima.unsqueeze(0)
    best = kernels.top_k(logits.unsqueeze(0), offsets, 4, ceilings, forced)

    beam = BeamState(
        *(numbers(1), numbers(1) + 1, numbers(1) > 0, numbers(1, 2) + 3),
        *(numbers(1, 2), numbers(1, 2).float(), numbers(1, 2), numbers(1, 2), numbers(1, 2, 4)),
    )
    trellis = Candidates(numbers(8).float(), numbers(8), numbers(8))
    kernels.advance_beam(beam, best.chosen(1 - numbers(1, 2)), numbers(1) > 0, trellis, 2)
    return [mixed, *normed, *best, *beam, *trellis]
