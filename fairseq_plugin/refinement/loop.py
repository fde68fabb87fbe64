"""Refines drafts until each repeats itself or the iterations run out."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.refinement.ensemble import ParallelEnsemble


@dataclass(frozen=True)
class RefinementSettings:
    bos: int
    pad: int
    eos: int
    unk: int
    longest: int  # the most positions that every model has
    iterations: int
    stops_early: bool
    eos_penalty: float
    max_ratio: float
    length_beam: int
    takes_likeliest_lengths: bool
    keeps_history: bool


class Drafts(NamedTuple):
    tokens: Tensor  # [R, T], padded on the right
    scores: Tensor  # [R, T] fp32
    sentences: Tensor  # [R] the source of each


class Candidate(NamedTuple):
    sentence: int
    tokens: Tensor
    scores: Tensor
    iteration: int  # in which it ended, counting from 0
    history: list[Tensor]


class Refiner:
    """Says how one architecture starts its drafts, and what an iteration does to them."""

    def __init__(
        self, ensemble: ParallelEnsemble, settings: RefinementSettings, source_lengths: Tensor
    ):
        self.ensemble = ensemble
        self.settings = settings
        self.source_lengths = source_lengths

    def start(self) -> Drafts:
        raise NotImplementedError

    def step(self, drafts: Drafts, iteration: int) -> list[Drafts]:
        """Return the drafts after each stage of one iteration, without changing `drafts`."""
        raise NotImplementedError

    def longest(self, sentence: int) -> int:
        """Return the length past which this sentence's drafts do not grow."""
        return self.settings.longest

    def outputs(self, stages: list[Drafts]) -> Drafts:
        """Return what the drafts give if they end after these stages."""
        return stages[-1]


def refine(refiner: Refiner) -> list[Candidate]:
    """Return the finished drafts, in the order in which they were started."""
    settings = refiner.settings
    drafts = refiner.start()
    rows = torch.arange(len(drafts.tokens))
    histories = [[tokens] for tokens in drafts.tokens] if settings.keeps_history else []
    ended: dict[int, Candidate] = {}
    for iteration in range(settings.iterations):
        stages = refiner.step(drafts, iteration)
        for stage in stages if histories else ():
            for row, tokens in zip(rows.tolist(), stage.tokens, strict=True):
                histories[row].append(tokens)
        before, drafts = drafts, stages[-1] if stages else drafts
        ends = same_tokens(before.tokens, drafts.tokens, settings.pad) & settings.stops_early
        ends |= iteration == settings.iterations - 1
        outputs = refiner.outputs(stages) if stages else drafts
        for place, row in zip(ends.nonzero().flatten().tolist(), rows[ends].tolist(), strict=True):
            tokens, scores, sentence = (field[place] for field in outputs)
            real = tokens != settings.pad
            history = [each[each != settings.pad] for each in histories[row]] if histories else []
            ended[row] = Candidate(int(sentence), tokens[real], scores[real], iteration, history)
        if ends.all():
            break
        rows, drafts = (
            rows[~ends],
            _trimmed(Drafts(*(each[~ends] for each in drafts)), settings.pad),
        )
    return [ended[row] for row in sorted(ended)]


def same_tokens(first: Tensor, second: Tensor, pad: int) -> Tensor:
    """Return which rows are equal in two batches of drafts, whose padding may differ."""
    extra = second.size(1) - first.size(1)
    first = functional.pad(first, (0, max(0, extra)), value=pad)
    return (first == functional.pad(second, (0, max(0, -extra)), value=pad)).all(1)


def _trimmed(drafts: Drafts, pad: int) -> Drafts:
    used = (drafts.tokens != pad).any(0).nonzero()
    width = int(used.max()) + 1 if len(used) else 1
    return Drafts(drafts.tokens[:, :width], drafts.scores[:, :width], drafts.sentences)
