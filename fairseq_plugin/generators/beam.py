"""`--generator beam`: fairseq's beam search, on our step."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq import search
from fairseq.sequence_generator import (
    EnsembleModel,
    EnsembleModelWithAlignment,
    SequenceGenerator,
    SequenceGeneratorWithAlignment,
)
from torch import Tensor

from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.generators import alignment, assembly, cache, engines, failures, samples
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.scorers.admission import obstacle
from fairseq_plugin.scorers.transformer import source_width
from fairseq_plugin.search.endings import Hypothesis
from fairseq_plugin.search.state import Batch
from fairseq_plugin.search.step import Outcome
from fairseq_plugin.search.trellis import Path

NOT_COVERED = (
    "score_reference",
    "sampling",
    "diverse_beam_groups",
    "diversity_rate",
    "match_source_len",
    "constraints",
)


@register_generator("beam", auto=True)
def build_beam(request: GeneratorRequest) -> "BeamGenerator":
    if any(map(samples.is_refined, request.models)):
        raise UnsupportedError("--generator beam cannot run a non-autoregressive model")
    if flags := request.options.changed(*NOT_COVERED):
        raise UnsupportedError(f"--generator beam does not cover {flags[0]}")
    stock = request.build_stock()
    if type(stock) not in (SequenceGenerator, SequenceGeneratorWithAlignment):
        raise UnsupportedError(f"--generator beam cannot replace the task's {type(stock).__name__}")
    if part := _foreign_part(stock):
        raise UnsupportedError(f"--generator beam does not cover {part}")
    if request.options.print_alignment and any(
        getattr(model, "full_context_alignment", False) for model in request.models
    ):
        raise UnsupportedError("--generator beam does not cover full-context alignment")
    return BeamGenerator(stock, request.options)


def _foreign_part(generator: SequenceGenerator) -> str | None:
    """What a task or a script has put in the generator that our search would pass over."""
    if type(generator.model) not in (EnsembleModel, EnsembleModelWithAlignment):
        return type(generator.model).__name__
    if type(generator.search) is not search.BeamSearch:
        return type(generator.search).__name__
    if getattr(generator, "token_indices_to_suppress", None) is not None:
        return "tokens_to_suppress"
    return "match_source_len" if generator.match_source_len else None


class BeamGenerator(SequenceGenerator):
    """Takes over a task's generator. Its attributes are read on each call, as fairseq's are."""

    def __init__(self, stock: SequenceGenerator, options: GenerationOptions):
        self.__dict__.update(vars(stock))
        self.options = options
        self.wants_attention = True
        self.owned_members: list[assembly.Member] | None = None
        self.member_weights = options.member_weights(len(self.model.models))
        engines.choose_fast(self._named_models(), options.engine, obstacle)
        if self.min_len > (longest := self._longest()):
            raise UsageError(
                f"--min-len {self.min_len} is more than the model's limit of {longest}"
            )

    def own_models(self) -> None:
        """For a caller that will neither change nor run the models: saves checks and memory."""
        self.owned_members = self._members(cache.take_weights)

    def _generate(
        self,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> list[list[dict[str, Any]]]:
        if part := _foreign_part(self):
            notice(f"using fairseq's own generator: --generator beam does not cover {part}")
            return super()._generate(sample, prefix_tokens, constraints, bos_token)
        if constraints is not None:
            raise UsageError("the batch has constraints, which need --constraints")
        net_input = sample["net_input"]
        source = samples.source(net_input)
        if self.options.print_alignment and not samples.is_text(source):
            raise UsageError("--print-alignment needs a source of tokens")
        prefix = source.new_empty(len(source), 0) if prefix_tokens is None else prefix_tokens
        start_token = self.eos if bos_token is None else int(bos_token)
        with torch.cuda.device(source.device) if source.is_cuda else contextlib.nullcontext():
            outcomes = self._decode(net_input, prefix.long(), start_token)

        sources = source.cpu().numpy() if self.options.print_alignment else [None] * len(source)
        # fairseq repeats the one hypothesis that a prefix with EOS leaves, and scripts count lines.
        prefixes_end = prefix.eq(self.eos).any(1).tolist()
        results = []
        for row, outcome in enumerate(outcomes):
            found = outcome.hypotheses or [self._placeholder()]
            if outcome.saw_nan or not outcome.hypotheses:
                cause = failures.GAVE_NAN if outcome.saw_nan else "every token was ruled out"
                failures.report(sample, row, cause, bool(outcome.hypotheses))
            if len(found) == 1 and (prefixes_end[row] or not outcome.hypotheses):
                found = found * self.beam_size
            results.append([self._as_fairseq(hypothesis, sources[row]) for hypothesis in found])
        return results

    def _decode(
        self, net_input: samples.NetInput, prefix: Tensor, start_token: int
    ) -> list[Outcome]:
        members = self.owned_members or self._members(cache.cache_of)
        settings = self._settings()
        longest = self._longest()
        limits = [
            max(0, min(int(self.max_len_a * length + self.max_len_b), longest))
            for length in samples.source_lengths(net_input, self.pad)
        ]
        if not limits:
            return []
        if min(limits) < self.min_len:
            warn("--min-len: no effect on a sentence whose length limit is lower")
        encodings = [member.encode(net_input) for member in members]
        widths = (source_width(e) for e, m in zip(encodings, members, strict=True) if m.cache)
        batch = Batch(encodings, max(widths, default=0), limits, start_token, prefix)
        return assembly.decode(members, settings, batch, samples.source(net_input).device)

    def _named_models(self) -> list[tuple[str, Any]]:
        """Those that count: the ensemble's members, and then the language model."""
        named = engines.counted(self.model.models, self.member_weights)
        return [*named, ("the language model", self.lm_model)] if self._fuses_lm() else named

    def _fuses_lm(self) -> bool:
        return self.lm_model is not None and self.lm_weight != 0

    def _members(self, prepare: Callable[[Any], cache.ModelCache]) -> list[assembly.Member]:
        named = self._named_models()
        is_fast = engines.choose_fast(named, self.options.engine, obstacle)
        return [
            assembly.Member(model, prepare(model) if fast else None)
            for (_, model), fast in zip(named, is_fast, strict=True)
        ]

    def _longest(self) -> int:
        """The most tokens before EOS that the models have positions for."""
        positions: int = self.max_len
        if self._fuses_lm():
            table = getattr(getattr(self.lm_model, "decoder", None), "embed_positions", None)
            positions = min(positions, getattr(table, "max_positions", positions))
        return int(positions) - 1

    def _settings(self) -> assembly.Settings:
        blocker = self.repeat_ngram_blocker
        return assembly.Settings(
            vocabulary=self.vocab_size,
            pad=self.pad,
            unk=self.unk,
            eos=self.eos,
            beam_size=self.beam_size,
            min_length=self.min_len,
            length_penalty=self.len_penalty if self.normalize_scores else 0,
            unk_penalty=self.unk_penalty,
            temperature=self.temperature,
            no_repeat_ngram_size=0 if blocker is None else blocker.no_repeat_ngram_size,
            member_weights=tuple(weight for weight in self.member_weights if weight > 0),
            sums_probabilities=self.options.ensemble_mode == "probs",
            lm_weight=self.lm_weight if self._fuses_lm() else 0,
            wants_attention=self.wants_attention,
            wants_graph=not self.options.no_cuda_graph,
        )

    def _placeholder(self) -> Hypothesis:
        nothing = np.float32(-np.inf)
        return Hypothesis(nothing, Path(np.array([self.eos]), np.array([nothing]), None))

    def _as_fairseq(self, hypothesis: Hypothesis, source: np.ndarray | None) -> dict[str, Any]:
        tokens, token_scores, attention = hypothesis.path
        aligned: Any = _NOTHING
        if source is not None and hypothesis.score > -np.inf:
            if attention is None:
                raise UsageError("--print-alignment needs a model that reports its attention")
            if self.options.print_alignment == "soft":
                aligned = alignment.soft(attention, source, self.pad)
            else:
                aligned = alignment.hard(attention, source, tokens, (self.pad, self.eos))
        # Copies, since fairseq's commands divide the scores in place.
        return {
            "tokens": torch.from_numpy(tokens.copy()),
            "score": torch.from_numpy(np.array(hypothesis.score)),
            "positional_scores": torch.from_numpy(token_scores.copy()),
            "attention": _NOTHING if attention is None else torch.from_numpy(attention),
            "alignment": aligned,
            "steps": len(tokens),
        }


_NOTHING = torch.empty(0)
