"""Rules: each makes a few edits to a step's scores. Those that force come before those that ban."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Batch, Beam, Capacity, Window, fill
from fairseq_plugin.search.trellis import Trellis


class Rule:
    def load(self, batch: Batch) -> None:
        """Copy in what the rule needs of a batch."""

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        raise NotImplementedError


class PenaliseToken(Rule):
    def __init__(self, token: int, penalty: float):
        self.token = token
        self.penalty = penalty

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        scores.logits[:, :, self.token].sub_(self.penalty)
        if self.penalty < 0:
            scores.bounds = None


class RewardTokens(Rule):
    def __init__(self, rewards: Sequence[tuple[int, float]], device: torch.device):
        self.tokens = torch.tensor([token for token, _ in rewards], device=device)
        self.rewards = torch.tensor([reward for _, reward in rewards], device=device)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        rewards = self.rewards.to(scores.logits.dtype).expand(*beam.tokens.shape, -1)
        scores.logits.index_add_(2, self.tokens, rewards)
        scores.bounds = None


class AddAfterEnd(Rule):
    """Caffe2's post-EOS penalty, which is added to every continuation of an EOS."""

    def __init__(self, eos: int, amount: float):
        self.eos = eos
        self.amount = amount

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        normaliser = scores.normaliser
        scores.normaliser = torch.where(beam.after(self.eos), normaliser - self.amount, normaliser)


class ForcePrefix(Rule):
    def __init__(self, capacity: Capacity, pad: int):
        self.pad = pad
        self.width = capacity.prefix_width
        # The last column stays pad, for all the steps after the prefix.
        self.prefix = torch.full((capacity.slots, self.width + 1), pad, device=capacity.device)
        self.longest = 0

    def load(self, batch: Batch) -> None:
        prefixes = [goal.prefix for goal in batch.goals]
        # At least 1, or a graph captured without a prefix would leave the rule out for good.
        self.longest = max(1, *map(len, prefixes))
        fill(
            self.prefix, [[*each] + [self.pad] * (self.width + 1 - len(each)) for each in prefixes]
        )

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        if window.first_step < self.longest:
            tokens = self.prefix[beam.slots, beam.steps.clamp(max=self.width)].unsqueeze(1)
            scores.force(tokens, tokens != self.pad)


class ForceEndAtLimit(Rule):
    """With `exact`, EOS comes nowhere else, and is free, as under fairseq's --match-source-len."""

    def __init__(self, capacity: Capacity, eos: int, exact: bool):
        self.limits = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        self.eos = eos
        self.tokens = self.limits.new_full((1, 1), eos)
        self.exact = exact
        self.shortest = 0

    def load(self, batch: Batch) -> None:
        fill(self.limits, batch.limits)
        self.shortest = min(batch.limits)

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        if window.last_step >= self.shortest:
            at_limit = (beam.steps >= self.limits[beam.slots]).unsqueeze(1)
            scores.force(self.tokens, at_limit, free=self.exact)
        if self.exact:
            scores.logits[:, :, self.eos].fill_(-torch.inf)


class BanEarlyEnd(Rule):
    def __init__(self, eos: int, min_length: int):
        self.eos = eos
        self.min_length = min_length

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        if window.first_step < self.min_length:
            too_short = (beam.steps < self.min_length).unsqueeze(1)
            scores.logits[:, :, self.eos].masked_fill_(too_short, -torch.inf)


class BanRepeatedNgrams(Rule):
    def __init__(self, size: int, pad: int):
        self.size = size
        self.pad = pad

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, window: Window) -> None:
        if window.last_step >= self.size:
            output = trellis.history(beam, window.last_step + 1)[:, :, 1:]
            banned = repeating_tokens(output, beam.steps, self.size, self.pad)
            scores.logits.scatter_(2, banned, -torch.inf)


def repeating_tokens(output: Tensor, lengths: Tensor, size: int, pad: int) -> Tensor:
    """The tokens that would repeat an n-gram of `output[b, k, :lengths[b]]`, and pad for none."""
    ngrams = output.unfold(2, size, 1)  # [B, K, N, size]
    context_start = lengths.view(-1, 1, 1) - (size - 1)
    context_positions = (context_start + torch.arange(size - 1, device=output.device)).clamp(min=0)
    context = output.gather(2, context_positions.expand(-1, output.size(1), -1))
    complete = torch.arange(ngrams.size(2), device=output.device) < context_start
    matches = (ngrams[..., :-1] == context.unsqueeze(2)).all(3) & complete
    return torch.where(matches, ngrams[..., -1], pad)
