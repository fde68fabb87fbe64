"""Cuts an input into overlapping chunks, whose kept frames are as many as the whole would give."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.speech.acoustic.acoustic import Geometry
from fairseq_plugin.speech.acoustic.pauses import first_pause

# For a long input, unless flags say otherwise. wav2vec 2.0 was trained on clips of about this size.
CHUNK_SECONDS = 16
CONTEXT_SECONDS = 2
EPSILON = 1e-5  # added to a variance, as in fairseq's normalisation of audio


@dataclasses.dataclass(frozen=True)
class LongInput:
    """A waveform or features that are never held whole, but read again in blocks on each use."""

    blocks: Callable[[], Iterator[Tensor]]
    length: int
    mean: Tensor  # over time, as is the variance
    variance: Tensor

    @classmethod
    def measure(cls, blocks: Callable[[], Iterator[Tensor]]) -> "LongInput":
        """Read it once, so that a damaged file fails before any model has worked on it."""
        length, total, squares = 0, torch.zeros(()), torch.zeros(())
        for block in map(Tensor.double, blocks()):
            length += len(block)
            total, squares = total + block.sum(0), squares + block.square().sum(0)
        mean = total / max(length, 1)
        variance = (squares / max(length, 1) - mean.square()).clamp(min=0)
        return cls(blocks, length, mean.float(), variance.float())

    def __len__(self) -> int:
        return self.length

    def standardised(self, mean: Tensor, deviation: Tensor) -> "LongInput":
        return LongInput(
            lambda: ((block - mean) / deviation for block in self.blocks()),
            self.length,
            (self.mean - mean) / deviation,
            self.variance / deviation.square(),
        )


Input = Tensor | LongInput  # of one utterance: `[samples]` or `[frames, features]`


def normalised(values: Input) -> Input:
    """Give a waveform, or each of a long input's features, a mean of 0 and a variance of 1."""
    if isinstance(values, LongInput):
        return values.standardised(values.mean, (values.variance + EPSILON).sqrt())
    return functional.layer_norm(values, values.shape, eps=EPSILON)


class Framing(NamedTuple):
    """How an input is cut, in output frames. A width of 0 takes it whole."""

    width: int
    left_context: int
    right_context: int
    delay: int
    pause_rate: float = 0  # frames a second, if a chunk ends early at a pause, with no overlap

    def for_long_input(self, source: LongInput, frames: int, frames_a_second: float) -> "Framing":
        """Choose chunks of equal width, so that the last is not a scrap with little context."""
        if self.width:
            return self
        count = math.ceil(frames / (CHUNK_SECONDS * frames_a_second))
        context = round(CONTEXT_SECONDS * frames_a_second)
        # Features no longer show loudness, and a model that answers late needs what follows.
        pause_rate = frames_a_second if source.mean.dim() == 0 and not self.delay else 0
        return Framing(math.ceil(frames / count), context, context, self.delay, pause_rate)


class Chunk(NamedTuple):
    values: Tensor
    kept: slice  # of the frames that the model gives for it


def cut(source: Input, geometry: Geometry, framing: Framing) -> Iterator[Chunk]:
    """Yield the chunks in order, holding no more of a long input than the current one."""
    stride, overhang = geometry
    frames, delay = geometry.frames(len(source)), framing.delay
    width = framing.width or frames
    blocks = source.blocks() if isinstance(source, LongInput) else iter([source])
    window = _Window(_extended(blocks, delay * stride))
    first, start, last = 0, max(0, delay), max(0, delay) + frames
    while start < last:
        stop, left, right = start + width, framing.left_context, framing.right_context
        if framing.pause_rate:
            ahead = window.slide_to(first * stride, (stop + right) * stride)
            if pause := first_pause(ahead[(start - first) * stride :], stride, framing.pause_rate):
                stop, left, right = start + pause, 0, 0
        if stop >= last:
            end = len(source) + abs(delay) * stride
            kept = slice(start - first, min(0, delay) or None)
        else:
            end = (stop + right) * stride + overhang
            kept = slice(start - first, stop - first)
        yield Chunk(window.slide_to(first * stride, end), kept)
        first, start = max(first, stop - left), stop


class _Window:
    """A part of a stream of blocks, which only moves forwards and never skips any."""

    def __init__(self, blocks: Iterator[Tensor]):
        self.blocks, self.held, self.start = blocks, next(blocks), 0

    def slide_to(self, start: int, end: int) -> Tensor:
        parts = [self.held[start - self.start :]]
        missing = end - start - len(parts[0])
        while missing > 0 and (block := next(self.blocks, None)) is not None:
            parts.append(block)
            missing -= len(block)
        self.held, self.start = torch.cat(parts) if len(parts) > 1 else parts[0], start
        return self.held[: end - start]


def _extended(blocks: Iterator[Tensor], size: int) -> Iterator[Tensor]:
    """Add silence, or the outermost features: at the end, or for a negative size at the start."""

    def filler(edge: Tensor) -> Tensor:
        return edge.new_zeros(abs(size)) if edge.dim() == 1 else edge.expand(abs(size), -1)

    for number, block in enumerate(filter(len, blocks)):
        if size < 0 and not number:
            yield filler(block[:1])
        yield block
    if size > 0:
        yield filler(block[-1:])
