"""`--generator refine`: iterative refinement with a length beam."""

from collections.abc import Sequence
from typing import Any

import torch
from fairseq.data import data_utils
from fairseq.iterative_refinement_generator import IterativeRefinementGenerator
from fairseq.models import nat
from torch import Tensor

from fairseq_plugin.engine import engines, locks, samples
from fairseq_plugin.engine.support import layers_unsupported_reason
from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.generators import failures
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.refinement import editing, fixed_length, loop
from fairseq_plugin.refinement.decoder import ParallelDecoder
from fairseq_plugin.refinement.ensemble import ParallelEnsemble
from fairseq_plugin.text import alignment

# The keys are exact classes of model and decoder, since a subclass may refine in its own way.
REFINERS: dict[tuple[type, type], type[loop.Refiner]] = {
    (nat.NATransformerModel, nat.NATransformerDecoder): fixed_length.RefineAll,
    (nat.IterNATransformerModel, nat.NATransformerDecoder): fixed_length.RefineAll,
    (nat.CMLMNATransformerModel, nat.NATransformerDecoder): fixed_length.MaskPredict,
    (nat.NACRFTransformerModel, nat.NATransformerDecoder): fixed_length.Viterbi,
    (nat.InsertionTransformerModel, nat.InsertionTransformerDecoder): editing.Insertion,
    (nat.LevenshteinTransformerModel, nat.LevenshteinTransformerDecoder): editing.Levenshtein,
}


@register_generator("refine", auto=True)
def build_refine(request: GeneratorRequest) -> "RefinementGenerator":
    models, options = request.models, request.options
    refiners = [REFINERS.get((type(each), type(getattr(each, "decoder", None)))) for each in models]
    for model, refiner in zip(models, refiners, strict=True):
        if refiner is None:
            raise UnsupportedError(f"--generator refine cannot run a {type(model).__name__}")
    if len(set(refiners)) > 1:
        kinds = " and ".join(sorted({type(model).__name__ for model in models}))
        raise UsageError(f"{kinds} refine in different ways, so they cannot form an ensemble")
    assert refiners[0] is not None
    options.check_length_beam(models[0])
    _warn_of_unused(options, refiners[0], type(models[0]).__name__)
    return RefinementGenerator(request.task.target_dictionary, models, options, refiners[0])


def _warn_of_unused(options: GenerationOptions, refiner: type[loop.Refiner], name: str) -> None:
    unused = ["decoding_format", "eos_token"]
    unused += ["length_beam" if issubclass(refiner, editing.Editor) else "iter_decode_eos_penalty"]
    if refiner is fixed_length.Viterbi:
        unused += ["ensemble_mode"]
    if flags := options.changed(*unused):
        warn(f"{', '.join(flags)}: no effect on a {name}")
    if options.iter_decode_eos_penalty < 0:
        warn("--iter-decode-eos-penalty: no effect below 0, as in fairseq")


class RefinementGenerator(IterativeRefinementGenerator):
    """Returns every distinct candidate of the length beam, best first."""

    def __init__(
        self,
        dictionary: Any,
        models: Sequence[Any],
        options: GenerationOptions,
        refiner: type[loop.Refiner],
    ):
        super().__init__(
            dictionary,
            models,
            eos_penalty=options.iter_decode_eos_penalty,
            max_iter=options.iter_decode_max_iter,
            beam_size=options.iter_decode_with_beam,
            adaptive=not options.iter_decode_force_max_iter,
            retain_history=options.retain_iter_history,
        )
        self.options = options
        self.refiner = refiner
        self.member_weights = options.member_weights(len(models))
        self.is_fast = [is_fast for _, is_fast in self._members()]

    @torch.no_grad()
    def generate(
        self,
        models: Any,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[list[dict[str, Any]]]:
        if constraints is not None:
            raise UsageError("iterative refinement takes no constraints")
        with locks.exclusive(self.models), in_pytorch.without_cudnn_attention():
            return self._refine(sample)

    def _refine(self, sample: dict[str, Any]) -> list[list[dict[str, Any]]]:
        net_input = {key: sample["net_input"][key] for key in ("src_tokens", "src_lengths")}
        source = net_input["src_tokens"]
        host_source = source.cpu()
        decoders = [
            ParallelDecoder(model, samples.encode(model, net_input), is_fast)
            for model, is_fast in self._members()
        ]
        weights = [weight for weight in self.member_weights if weight > 0]
        ensemble = ParallelEnsemble(decoders, weights, self.options.ensemble_mode == "probs")
        refiner = self.refiner(ensemble, self._settings(), host_source.ne(self.pad).sum(1))
        candidates = loop.refine(refiner)

        hypotheses = [_as_fairseq(each, self.retain_history) for each in candidates]
        if self.options.needs_attention:
            self._align(hypotheses, candidates, ensemble, host_source)
        found: list[list[dict[str, Any]]] = [[] for _ in source]
        for candidate, hypothesis in zip(candidates, hypotheses, strict=True):
            found[candidate.sentence].append(hypothesis)
        return [self._ranked(each, sample, row) for row, each in enumerate(found)]

    def _members(self) -> list[tuple[Any, bool]]:
        """Return the models that have a weight, and whether each runs on the fast engine."""
        named = engines.counted(self.models, self.member_weights)
        for _, model in named:
            model.eval()
            # fairseq's generator leaves the last ensemble that it ran inside the first model.
            model.encoder.ensemble_models = model.decoder.ensemble_models = None
        is_fast = engines.choose_fast(named, self.options.engine, layers_unsupported_reason)
        return [(model, fast) for (_, model), fast in zip(named, is_fast, strict=True)]

    def _settings(self) -> loop.RefinementSettings:
        return loop.RefinementSettings(
            bos=self.bos,
            pad=self.pad,
            eos=self.eos,
            unk=self.unk,
            longest=min(model.max_decoder_positions() for model in self.models),
            iterations=self.max_iter + 1,
            stops_early=self.adaptive,
            eos_penalty=self.eos_penalty,
            max_ratio=self.max_ratio,
            length_beam=self.beam_size,
            takes_likeliest_lengths=self.options.length_beam == "likeliest",
            keeps_history=self.retain_history,
        )

    def _align(
        self,
        hypotheses: list[dict[str, Any]],
        candidates: list[loop.Candidate],
        ensemble: ParallelEnsemble,
        source: Tensor,
    ) -> None:
        """Add attention and alignments, from one more pass over the finished outputs."""
        tokens = ensemble.send(data_utils.collate_tokens([c.tokens for c in candidates], self.pad))
        sentences = ensemble.send(torch.tensor([each.sentence for each in candidates]))
        members = zip(ensemble.members, ensemble.weights, strict=True)
        mean = torch.stack([m.attention(tokens, sentences).float() * w for m, w in members]).sum(0)
        for hypothesis, candidate, attention in zip(
            hypotheses, candidates, mean.cpu(), strict=True
        ):
            attention = attention[: len(candidate.tokens)]
            hypothesis["hypo_attn"], hypothesis["attention"] = attention, attention.T
            words, output = source[candidate.sentence].numpy(), candidate.tokens.numpy()
            if self.options.print_alignment == "soft":
                hypothesis["alignment"] = alignment.soft(attention.T.numpy(), words, self.pad)
            else:
                unprinted = (self.bos, self.pad, self.eos)
                pairs = alignment.hard(attention.T.numpy(), words, output, unprinted)
                hypothesis["alignment"] = pairs

    def _ranked(
        self, hypotheses: list[dict[str, Any]], sample: dict[str, Any], row: int
    ) -> list[dict[str, Any]]:
        real = [each for each in hypotheses if not each["score"].isnan()]
        if len(real) < len(hypotheses):
            failures.report(sample, row, failures.GAVE_NAN, bool(real))
        distinct: dict[tuple[int, ...], dict[str, Any]] = {}
        for each in sorted(real, key=lambda hypothesis: -float(hypothesis["score"])):
            distinct.setdefault(tuple(each["tokens"].tolist()), each)
        if distinct:
            return list(distinct.values())
        empty = loop.Candidate(0, torch.tensor([self.eos]), torch.tensor([-torch.inf]), 0, [])
        return [_as_fairseq(empty, self.retain_history) | {"alignment": []}]


def _as_fairseq(candidate: loop.Candidate, has_history: bool) -> dict[str, Any]:
    def record(tokens: Tensor, scores: Tensor | None) -> dict[str, Any]:
        return {
            "steps": candidate.iteration,
            "tokens": tokens,
            "positional_scores": scores,
            "score": None if scores is None else scores.mean(),
            "hypo_attn": None,
            "alignment": None,
        }

    hypothesis = record(candidate.tokens, candidate.scores)
    if has_history:
        hypothesis["history"] = [record(tokens, None) for tokens in candidate.history]
    return hypothesis
