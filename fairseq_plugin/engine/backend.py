"""Puts a search together from models and settings."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fairseq_plugin import kernels
from fairseq_plugin.engine.ensemble import Ensemble
from fairseq_plugin.engine.fast.decoder import FastDecoder
from fairseq_plugin.engine.fast.screened import ScreenedOutput, reads_only_the_best
from fairseq_plugin.engine.fast.weights import DecoderWeights
from fairseq_plugin.engine.generic import GenericDecoder
from fairseq_plugin.engine.native_runner import eager_runner
from fairseq_plugin.engine.runners import GraphRunner, Runner
from fairseq_plugin.engine.running import RunningBatch
from fairseq_plugin.engine.shortlist import Shortlist
from fairseq_plugin.engine.streams import lease_streams
from fairseq_plugin.kernels import in_pytorch, native
from fairseq_plugin.kernels.fallback import serve_graphs
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.search.builder import build_prompt_reader, build_search
from fairseq_plugin.search.cache import Cache
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.search.step import Scorer


class SearchBackend:
    """Builds the search for a fast model's weights or a generic model, or for several."""

    def __init__(
        self,
        models: Sequence[Any],
        settings: SearchSettings,
        device: torch.device,
        observers: Sequence[LogitsProcessor] = (),
        is_shared: bool = True,
    ):
        self.models, self.settings = models, settings
        self.device, self.observers = device, observers
        self.beam_size = settings.beam_size
        self.can_refill = is_shared
        fast = [each for each in models if isinstance(each, DecoderWeights)]
        self.generic_models: Sequence[Any] = [each for each in models if each not in fast]
        self.kernels: kernels.Kernels = in_pytorch
        if fast or device.type == "cpu":
            self.kernels = kernels.for_device(device, fast[0].dtype if fast else torch.float32)
        # Mixing, sampling and users' processors pass over all the logits, on torch's threads.
        is_light = len(models) == 1 and not (settings.sampling or settings.processors)
        self.is_native = bool(is_light and fast and fast[0].layers.stack)
        self.uses_graphs = is_shared and self._can_use_graphs()
        self.streams = lease_streams(device, 1) if is_shared and device.type == "cuda" else []

    def _can_use_graphs(self) -> bool:
        if not (self.settings.wants_graph and serve_graphs(self.kernels)):
            return False
        if self.settings.asks_for_allowed_tokens:
            notice("decoding without CUDA graphs, since prefix_allowed_tokens_fn runs on the host")
            return False
        for processor in self.settings.processors:
            if not getattr(processor, "capturable", True):
                notice(f"decoding without CUDA graphs, since {processor!r} is not capturable")
                return False
        return True

    def build(self, capacity: Capacity) -> RunningBatch:
        streams = self._streams_for_graphs()
        if streams:
            capacity = capacity.with_room_to_grow(self.settings.wants_attention)
        cache = Cache(capacity, bool(streams))
        scorer = self._scorer(capacity, cache, streams)
        search = build_search(scorer, self.settings, capacity, cache, self.kernels, self.observers)
        eager = Runner if self.settings.keeps_own_forward else eager_runner
        runner = GraphRunner(search, streams[0]) if streams else eager(search)
        prompts = None
        if capacity.has_prompts and self._can_prefill():
            prompts = build_prompt_reader(search, self.settings)
        return RunningBatch(search, runner, prompts)

    def _streams_for_graphs(self) -> list[torch.cuda.Stream]:
        """Return a stream for each model, on which one search's graphs alone are captured."""
        if not (self.uses_graphs and serve_graphs(self.kernels)):  # a kernel may have failed since
            return []
        streams = lease_streams(self.device, len(self.models))
        if not streams:
            warn("decoding without CUDA graphs, since too many models hold CUDA streams")
        return streams

    def _can_prefill(self) -> bool:
        # Each step chooses the target factors that the next one is fed.
        is_fast = all(isinstance(each, DecoderWeights) for each in self.models)
        return is_fast and not self.settings.factor_starts

    def activate(self) -> contextlib.AbstractContextManager[object]:
        return self._on_gpu() if self.device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _on_gpu(self) -> Iterator[None]:
        stream = torch.cuda.stream(self.streams[0]) if self.streams else contextlib.nullcontext()
        with torch.cuda.device(self.device), stream:
            yield

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        # Inference mode speeds up small operations. A graph has none, and a capture in that mode
        # would leave torch's random state unusable outside it, as would a model's own buffers.
        wanted = self.can_refill and self.device.type == "cpu"
        mode = torch.inference_mode() if wanted else contextlib.nullcontext()
        with mode, native.own_threads() if self.is_native else contextlib.nullcontext():
            yield

    def _screened(self, weights: DecoderWeights, capacity: Capacity) -> ScreenedOutput | None:
        settings = self.settings
        if self.observers or not reads_only_the_best(settings, capacity):
            return None
        layer = weights.screened_projection
        ends = (settings.eos, *settings.other_ends)
        return ScreenedOutput(layer, capacity, ends) if layer else None

    def _scorer(self, capacity: Capacity, cache: Cache, streams: list[torch.cuda.Stream]) -> Scorer:
        settings, count = self.settings, len(self.settings.member_weights)

        def member(index: int) -> Scorer:
            model, is_member = self.models[index], index < count
            is_fast = isinstance(model, DecoderWeights)
            dtype = model.dtype if is_fast else torch.float32
            shortlist = None
            # The language model stays whole: a negative weight would turn its -inf into +inf.
            if capacity.shortlist_width and is_member:
                shortlist = Shortlist(capacity, settings.vocabulary, settings.pad, dtype)
            temperature = settings.temperature if is_member else 1
            how = temperature, settings.wants_attention and is_member, shortlist
            if not is_fast:
                return GenericDecoder(model, index, capacity, *how)
            own_kernels = kernels.for_device(self.device, dtype)
            screened = self._screened(model, capacity)
            return FastDecoder(model, index, capacity, cache, own_kernels, *how, screened)

        scorer, sizes = member(0), (settings.vocabulary, capacity)
        if count > 1:
            members, weights = [scorer, *map(member, range(1, count))], settings.member_weights
            scorer = Ensemble(
                members,
                weights,
                settings.sums_probabilities,
                *sizes,
                streams[1:count],
                self.kernels,
            )
        if settings.lm_weight:
            members, weights = [scorer, member(count)], (1, settings.lm_weight)
            scorer = Ensemble(members, weights, False, *sizes, streams[count:], self.kernels)
        return scorer
