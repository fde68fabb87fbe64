"""Logits processors. Each makes a few edits to a step's scores; those that force come first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis


class LogitsProcessor:
    # A processor that never raises a logit may say so, and top-k can then skip most of the logits.
    only_lowers = False
    # One that keeps nothing from step to step may say so, and a prompt can then take one pass.
    is_stateless = False

    def admit(self, admission: Admission) -> None:
        """Copy in what the processor needs to know of new requests."""

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        raise NotImplementedError


class StatelessProcessor(LogitsProcessor):
    is_stateless = True


class PenaliseToken(StatelessProcessor):
    def __init__(self, token: int, penalty: float):
        self.token = token
        self.penalty = penalty
        self.only_lowers = penalty >= 0

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        scores.logits[:, :, self.token].sub_(self.penalty)


class RewardTokens(StatelessProcessor):
    def __init__(self, rewards: Sequence[tuple[int, float]], device: torch.device):
        self.tokens = upload([token for token, _ in rewards], device)
        self.rewards = upload([reward for _, reward in rewards], device, torch.float32)
        self.only_lowers = all(reward <= 0 for _, reward in rewards)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        rewards = self.rewards.to(scores.logits.dtype).expand(*beam.tokens.shape, -1)
        scores.logits.index_add_(2, self.tokens, rewards)


class AddAfterEnd(StatelessProcessor):
    """Caffe2's post-EOS penalty, which is added to every continuation of an EOS."""

    only_lowers = True  # it changes the normaliser, and no logit

    def __init__(self, eos: int, amount: float):
        self.eos = eos
        self.amount = amount

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        normaliser = scores.normaliser
        scores.normaliser = torch.where(beam.after(self.eos), normaliser - self.amount, normaliser)


class ForcePrefix(StatelessProcessor):
    only_lowers = True

    def __init__(self, capacity: Capacity, pad: int):
        self.pad = pad
        self.width = capacity.prefix_width
        # The last column stays pad, for all the steps after the prefix.
        self.prefix = torch.full((capacity.slots, self.width + 1), pad, device=capacity.device)

    def admit(self, admission: Admission) -> None:
        prefixes = (request.prefix for request in admission.requests)
        padded = [[*each] + [self.pad] * (self.width + 1 - len(each)) for each in prefixes]
        admission.put(self.prefix, padded)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        if extent.in_prefix:
            tokens = self.prefix[beam.slots, beam.steps.clamp(max=self.width)].unsqueeze(1)
            scores.force(tokens, tokens != self.pad)


class ForceEndAtLimit(StatelessProcessor):
    """Forces EOS at a sentence's length limit.

    With `exact`, EOS comes nowhere else and costs nothing, as under --match-source-len.
    """

    only_lowers = True

    def __init__(self, capacity: Capacity, eos: int, exact: bool):
        self.limits = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        self.eos = eos
        self.tokens = self.limits.new_full((1, 1), eos)
        self.exact = exact

    def admit(self, admission: Admission) -> None:
        admission.put(self.limits, [request.limit for request in admission.requests])

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        if extent.steps_left <= 0:
            at_limit = (beam.steps >= self.limits[beam.slots]).unsqueeze(1)
            scores.force(self.tokens, at_limit, free=self.exact)
        if self.exact:
            scores.logits[:, :, self.eos].fill_(-torch.inf)


class BanEarlyEnd(StatelessProcessor):
    only_lowers = True

    def __init__(self, eos: int, min_length: int):
        self.eos = eos
        self.min_length = min_length

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        if extent.first_step < self.min_length:
            too_short = (beam.steps < self.min_length).unsqueeze(1)
            scores.logits[:, :, self.eos].masked_fill_(too_short, -torch.inf)


class BanRepeatedNgrams(StatelessProcessor):
    only_lowers = True

    def __init__(self, size: int, pad: int):
        self.size = size
        self.pad = pad

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        if extent.last_step >= self.size:
            output = trellis.history(beam, extent.last_step + 1)[:, :, 1:]
            banned = repeating_tokens(output, beam.steps, self.size, self.pad)
            scores.logits.scatter_(2, banned, -torch.inf)


def repeating_tokens(output: Tensor, lengths: Tensor, size: int, pad: int) -> Tensor:
    """Return the tokens that would repeat an n-gram of `output[b, k, :lengths[b]]`, or pad."""
    ngrams = output.unfold(2, size, 1)  # [B, K, N, size]
    context_start = lengths.view(-1, 1, 1) - (size - 1)
    context_positions = (context_start + torch.arange(size - 1, device=output.device)).clamp(min=0)
    context = output.gather(2, context_positions.expand(-1, output.size(1), -1))
    complete = torch.arange(ngrams.size(2), device=output.device) < context_start
    matches = (ngrams[..., :-1] == context.unsqueeze(2)).all(3) & complete
    return torch.where(matches, ngrams[..., -1], pad)
