"""Logits processors. Each makes a few edits to a step's scores; those that force come first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fairseq_plugin.kernels import Kernels, Rules
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.capacity import Admission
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


class ApplyRules(StatelessProcessor):
    """The bans and the forced tokens that every search has, which one kernel applies."""

    def __init__(self, rules: Rules, kernels: Kernels, forces_end: bool):
        self.rules = rules
        self.kernels = kernels
        self.forces_end = forces_end
        self.only_lowers = rules.unk_penalty >= 0

    def admit(self, admission: Admission) -> None:
        rules, width = self.rules, self.rules.prefixes.size(1)
        admission.put(rules.saw_nan, 0)
        if self.forces_end:
            admission.put(rules.limits, [request.limit for request in admission.requests])
        if width > 1:
            prefixes = (request.prefix for request in admission.requests)
            padded = [[*each] + [rules.pad] * (width - len(each)) for each in prefixes]
            admission.put(rules.prefixes, padded)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        may_force = extent.in_prefix or (self.forces_end and extent.steps_left <= 0)
        scores.forced = self.kernels.apply_rules(
            scores.logits, scores.normaliser, beam, self.rules, may_force
        )


class EndOnlyAtLimit(StatelessProcessor):
    """EOS comes at the length limit alone, and costs nothing, as under --match-source-len."""

    only_lowers = True

    def __init__(self, rules: Rules):
        self.limits = rules.limits
        self.eos = rules.eos
        self.tokens = self.limits.new_full((1, 1), rules.eos)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        if extent.steps_left <= 0:
            at_limit = (beam.steps >= self.limits[beam.slots]).unsqueeze(1)
            scores.force(self.tokens, at_limit, free=True)
        scores.logits[:, :, self.eos].fill_(-torch.inf)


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
