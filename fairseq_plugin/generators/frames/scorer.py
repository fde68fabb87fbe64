"""An ensemble's frame scores for a batch: what the CTC and log-probability generators share."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.generators import samples
from fairseq_plugin.generators.frames import acoustic, chunks
from fairseq_plugin.generators.registry import GeneratorRequest
from fairseq_plugin.notices import warn
from fairseq_plugin.options.speech import SpeechOptions

# What frame scores heed, beside the speech options.
HEEDED = (
    "engine",
    "ensemble_mode",
    "ensemble_weights",
    "generator",
    "no_seed_provided",
    "retain_dropout",
    "retain_dropout_modules",
    "temperature",
    *(each.name for each in dataclasses.fields(SpeechOptions)),
)
# Chunks of a long recording go through the model in groups of about this many output frames.
FRAMES_AT_ONCE = {"cpu": 1500, "cuda": 12000}

Forward = Callable[[Sequence[Tensor]], list[Tensor]]


class FrameScorer:
    def __init__(self, request: GeneratorRequest, name: str):
        for model in request.models:
            if reason := acoustic.obstacle(model):
                raise UnsupportedError(f"--generator {name}: {reason}")
        if len(set(map(acoustic.takes_waveform, request.models))) > 1:
            raise UsageError("models of waveforms and models of features cannot form an ensemble")
        self.options = options = request.options
        unheeded = [each.name for each in dataclasses.fields(options) if each.name not in HEEDED]
        if unused := options.changed(*(each for each in unheeded if each != "_name")):
            warn(f"{', '.join(unused)}: no effect on frame scores")
        weights = options.member_weights(len(request.models))
        self.models = [each for each, share in zip(request.models, weights, strict=True) if share]
        self.weights = [share for share in weights if share]
        dictionary = request.task.target_dictionary
        self.outputs = None if dictionary is None else len(dictionary)
        self.forwards: list[Forward] = [
            functools.partial(acoustic.forward, model) for model in self.models
        ]
        self.geometries: dict[int, acoustic.Geometry] = {}
        if options.retain_dropout:
            for model in self.models:
                acoustic.retain_dropout(model, options.retain_dropout_modules)

    @torch.no_grad()
    def __call__(self, sample: dict[str, Any]) -> list[Tensor]:
        """For each utterance, fp32 `[frames, outputs]`."""
        padded = samples.source(sample["net_input"])
        lengths = samples.source_lengths(sample["net_input"], pad=0)
        inputs = [values[:length] for values, length in zip(padded, lengths, strict=True)]
        members = [self._member(index, inputs) for index in range(len(self.models))]
        return [self._mixed(scores) for scores in zip(*members, strict=True)]

    def _member(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        model, forward = self.models[index], self.forwards[index]
        inputs = [each.to(next(model.parameters())) for each in inputs]
        if not (self.options.chunk_width or self.options.label_delay):
            return forward(inputs)
        if index not in self.geometries:
            self.geometries[index] = acoustic.geometry(model, inputs[0])
        geometry = self.geometries[index]
        cuts = [chunks.pieces(each, geometry, self.options) for each in inputs]
        most = FRAMES_AT_ONCE["cuda" if inputs[0].is_cuda else "cpu"] * geometry.stride
        groups = _groups([piece.values for cut in cuts for piece in cut], most)
        scores = (each for group in groups for each in forward(group))
        return [torch.cat([next(scores)[piece.kept] for piece in cut]) for cut in cuts]

    def _mixed(self, members: Sequence[Tensor]) -> Tensor:
        for scores in members:
            if self.outputs not in (None, scores.size(1)):
                raise UsageError(
                    f"the model gives {scores.size(1)} numbers a frame, "
                    f"but the dictionary or --num-targets has {self.outputs}"
                )
            if len(scores) != len(members[0]):
                raise UsageError(
                    f"the ensemble's models differ in frame rate: "
                    f"one gives {len(members[0])} frames, and another {len(scores)}"
                )
        stacked = torch.stack([each.float() for each in members]) / self.options.temperature
        if not self.options.raw_scores:
            stacked = stacked.log_softmax(-1)
        if len(members) == 1:
            return stacked[0]
        weights = stacked.new_tensor(self.weights)[:, None, None]
        if self.options.ensemble_mode == "probs" and not self.options.raw_scores:
            return (stacked + weights.log()).logsumexp(0)
        return (stacked * weights).sum(0)


def _groups(inputs: list[Tensor], most: int) -> Iterator[list[Tensor]]:
    size = math.ceil(most / max(map(len, inputs)))
    return (inputs[start : start + size] for start in range(0, len(inputs), size))
