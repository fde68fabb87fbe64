"""Computes an ensemble's frame scores, for the CTC and log-probability generators."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fairseq_plugin.engine import engines
from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.generators.registry import GeneratorRequest
from fairseq_plugin.kernels import mixing
from fairseq_plugin.kernels.linear import Backend
from fairseq_plugin.options.speech import FRAMING
from fairseq_plugin.speech.acoustic import acoustic, chunks, fast

# Chunks of a long recording go through the model in groups of about this many output frames.
FRAMES_AT_ONCE = {"cpu": 1500, "cuda": 12000}

# Generators with different options share a model's arranged weights.
_arranged: WeakKeyDictionary[Any, dict[Backend, fast.FastEncoder]] = WeakKeyDictionary()

Block = tuple[int, Tensor]  # a row of the sample, and its next `[frames, outputs]`


class FrameScorer:
    """Takes fairseq's samples, which may have two more keys.

    `inputs_a_second` is the rate of the samples or features. `long_input` is a `LongInput` that
    stands for the only row, and is scored in chunks.
    """

    def __init__(self, request: GeneratorRequest):
        for model in request.models:
            if reason := acoustic.unsupported_reason(model):
                raise UnsupportedError(f"--generator {request.options.generator}: {reason}")
        if len(set(map(acoustic.takes_waveform, request.models))) > 1:
            raise UsageError("models of waveforms and models of features cannot form an ensemble")
        self.options = options = request.options
        weights = options.member_weights(len(request.models))
        named = engines.counted(request.models, weights)
        self.models = [model for _, model in named]
        self.weights = [share for share in weights if share]
        self.outputs = len(request.task.target_dictionary)
        for model in self.models:
            model.eval()
            if options.retain_dropout:
                acoustic.retain_dropout(model, options.retain_dropout_modules)
        self.is_fast = is_fast = engines.choose_fast(named, options.engine, fast.unsupported_reason)
        if options.quantize == "int8" and not any(is_fast):
            raise UsageError("--quantize int8 needs a model on the fast engine")
        # Whoever reads the audio normalises it if every model wants that.
        is_done = all(map(acoustic.wants_normalised_audio, request.models))
        self.members = [
            _Member(model, request, runs_fast, is_done)
            for model, runs_fast in zip(self.models, is_fast, strict=True)
        ]

    def __call__(self, sample: dict[str, Any]) -> list[Tensor]:
        """Return each utterance's `[frames, outputs]`, in fp32 on the CPU."""
        return [torch.cat(list(blocks)) for blocks in self.in_blocks(sample)]

    def in_blocks(self, sample: dict[str, Any]) -> Iterator[Iterator[Tensor]]:
        """Yield each utterance's scores as they are computed. Read one's before the next's."""
        for _, blocks in itertools.groupby(self._blocks(sample), key=lambda block: block[0]):
            yield (scores for _, scores in blocks)

    @property
    def inputs_a_frame(self) -> float:
        """The step from frame to frame. It is known once a sample with a rate has been scored."""
        return self.members[0].frame_rate.inputs_a_frame

    @torch.no_grad()
    def _blocks(self, sample: dict[str, Any]) -> Iterator[Block]:
        long_input, rate = sample.get("long_input"), sample.get("inputs_a_second")
        inputs = [long_input] if long_input else acoustic.unpadded(sample["net_input"])
        streams = [member.blocks(inputs, rate) for member in self.members]
        for blocks in itertools.zip_longest(*streams, fillvalue=(-1, torch.empty(0))):
            if len({(row, len(scores)) for row, scores in blocks}) > 1:
                raise UsageError("the ensemble's models differ in frame rate")
            yield blocks[0][0], self._mixed([scores for _, scores in blocks]).cpu()

    def _mixed(self, members: Sequence[Tensor]) -> Tensor:
        for scores in members:
            if scores.size(1) != self.outputs:
                raise UsageError(
                    f"the model gives {scores.size(1)} numbers a frame, "
                    f"but the dictionary or --num-targets has {self.outputs}"
                )
        is_raw = self.options.raw_scores
        members = [each.float() / self.options.temperature for each in members]
        if not is_raw:
            members = [each.log_softmax(-1) for each in members]
        sums_probabilities = self.options.ensemble_mode == "probs" and not is_raw
        return mixing.mix_log_probs(members, self.weights, sums_probabilities)


class _Member:
    """One model of the ensemble, which gives raw scores."""

    frame_rate: acoustic.FrameRate  # found at the first call that needs it

    def __init__(self, model: Any, request: GeneratorRequest, is_fast: bool, is_normalised: bool):
        self.model, self.is_fast = model, is_fast
        self.normalises = acoustic.wants_normalised_audio(model) and not is_normalised
        self.framing = chunks.Framing(*(getattr(request.options, name) for name in FRAMING))
        self.backend: Backend = "int8" if request.options.quantize == "int8" else "best"
        # The weights are arranged once, unless the caller may change them between calls.
        self.owned = None
        if is_fast and request.context.owns_models:
            arranged = _arranged.setdefault(model, {})
            if self.backend not in arranged:
                frees = request.context.frees_models
                arranged[self.backend] = fast.FastEncoder(model, self.backend, frees)
            self.owned = arranged[self.backend]

    def blocks(self, inputs: Sequence[Any], rate: int | None) -> Iterator[Block]:
        run: acoustic.Forward = functools.partial(acoustic.forward, self.model)
        if self.is_fast:
            run = (self.owned or fast.FastEncoder(self.model, self.backend)).scores
        like = next(self.model.parameters())

        def forward(batch: Sequence[Tensor]) -> list[Tensor]:
            return run([each.to(like) for each in batch])

        if self.normalises:
            inputs = list(map(chunks.normalised, inputs))
        framing, is_long = self.framing, isinstance(inputs[0], chunks.LongInput)
        is_cut = is_long or framing.width or framing.delay
        if (is_cut or rate) and not hasattr(self, "frame_rate"):
            example = inputs[0].mean[None] if is_long else inputs[0]
            self.frame_rate = acoustic.FrameRate.of(self.model, forward, example)
        if not is_cut:
            yield from enumerate(forward(inputs))
            return
        geometry = self.frame_rate.geometry
        if is_long and rate:
            frames = geometry.frames(len(inputs[0]))
            framing = framing.for_long_input(inputs[0], frames, rate / geometry.stride)
        cuts = (chunks.cut(each, geometry, framing) for each in inputs)
        numbered = ((row, chunk) for row, cut in enumerate(cuts) for chunk in cut)
        most = FRAMES_AT_ONCE["cpu" if like.is_cpu else "cuda"] * geometry.stride
        for group in _groups(numbered, most):
            all_scores = forward([chunk.values for _, chunk in group])
            for (row, chunk), scores in zip(group, all_scores, strict=True):
                yield row, scores[chunk.kept]


def _groups(
    numbered: Iterable[tuple[int, chunks.Chunk]], most: int
) -> Iterator[list[tuple[int, chunks.Chunk]]]:
    """Gather chunks until a padded batch of them would reach `most` inputs."""
    group = []
    for each in numbered:
        group.append(each)
        if len(group) * max(len(chunk.values) for _, chunk in group) >= most:
            yield group
            group = []
    if group:
        yield group
