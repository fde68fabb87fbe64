"""Several scorers as one: an ensemble, or a model with a language model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from fairseq_plugin.kernels import Kernels, Mixture, in_pytorch
from fairseq_plugin.kernels.mixing import mix_log_probs
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.prompts import Prefill, PrefillScorer
from fairseq_plugin.search.scores import Scores, padded_size
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.step import Scorer
from fairseq_plugin.search.trellis import Trellis


class Ensemble:
    """A weighted sum of the members' probabilities, or of their log-probabilities.

    Given a CUDA stream for each member but the first, it runs them side by side.
    """

    def __init__(
        self,
        members: Sequence[Scorer],
        weights: Sequence[float],
        sums_probabilities: bool,
        vocabulary: int,
        capacity: Capacity,
        streams: Sequence[torch.cuda.Stream] = (),
        kernels: Kernels = in_pytorch,
    ):
        self.members = members
        self.weights = weights
        self.sums_probabilities = sums_probabilities
        self.mixture = Mixture(weights, sums_probabilities, vocabulary)
        self.kernels = kernels
        self.streams = streams
        shape = (capacity.logit_rows, padded_size(vocabulary))
        self.mixed = torch.empty(shape, dtype=torch.float32, device=capacity.device)

    def admit(self, admission: Admission) -> None:
        for member in self.members:
            member.admit(admission)

    def score(self, beam: Beam, trellis: Trellis, extent: Extent) -> Scores:
        return self._mix(self._score_members(beam, trellis, extent), beam)

    def prefill(self, job: Prefill) -> Iterator[Scores]:
        by_member = [cast(PrefillScorer, member).prefill(job) for member in self.members]
        for beam, *parts in zip(job.parts, *by_member, strict=True):
            yield self._mix(parts, beam)

    def _mix(self, parts: list[Scores], beam: Beam) -> Scores:
        logits = self.mixed[: beam.tokens.numel()].view(*beam.tokens.shape, -1)
        members, normalisers = [part.logits for part in parts], [part.normaliser for part in parts]
        normaliser, ceilings = self.kernels.mix(members, normalisers, self.mixture, logits)
        attention, factors = self._mean_attention(parts), self._mix_factors(parts)
        return Scores(logits, normaliser, attention, factors, ceilings)

    def _score_members(self, beam: Beam, trellis: Trellis, extent: Extent) -> list[Scores]:
        if not self.streams:
            return [member.score(beam, trellis, extent) for member in self.members]
        # Every step forks from the caller's stream and joins it again, so no stream can reuse
        # memory that another still reads.
        caller, others = torch.cuda.current_stream(), []
        with contextlib.ExitStack() as joins:  # after an error too, or a capture could not end
            for member, stream in zip(self.members[1:], self.streams, strict=True):
                stream.wait_stream(caller)
                joins.callback(caller.wait_stream, stream)
                with torch.cuda.stream(stream):
                    others.append(member.score(beam, trellis, extent))
            return [self.members[0].score(beam, trellis, extent), *others]

    def _mix_factors(self, parts: list[Scores]) -> list[Tensor]:
        """Mix those of the members that have factors. Only the order of the result counts."""
        weights = [weight for part, weight in zip(parts, self.weights, strict=True) if part.factors]
        by_factor = zip(*(part.factors for part in parts if part.factors), strict=True)
        return [mix_log_probs(each, weights, self.sums_probabilities) for each in by_factor]

    def _mean_attention(self, parts: list[Scores]) -> Tensor | None:
        """Average over the members that attend to the same source positions as the first."""
        weighted = [
            (part.attention, weight)
            for part, weight in zip(parts, self.weights, strict=True)
            if part.attention is not None
        ]
        if not weighted:
            return None
        weighted = [pair for pair in weighted if pair[0].shape == weighted[0][0].shape]
        mass = sum(weight for _, weight in weighted)
        return torch.stack([attention * (weight / mass) for attention, weight in weighted]).sum(0)
