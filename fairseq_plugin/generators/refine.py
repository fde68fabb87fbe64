"""`--generator refine`: iterative refinement with a length beam."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.data import data_utils
from fairseq.iterative_refinement_generator import IterativeRefinementGenerator
from fairseq.models import nat
from torch import Tensor

from fairseq_plugin.engine import engines, locks, samples
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.engine.support import layers_unsupported_reason
from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.generators.base import Generator, note_nan
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.refinement import editing, fixed_length, loop
from fairseq_plugin.refinement.decoder import ParallelDecoder
from fairseq_plugin.refinement.ensemble import ParallelEnsemble
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.request import Request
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
    unused = ["decoding_format"]
    unused += ["length_beam" if issubclass(refiner, editing.Editor) else "iter_decode_eos_penalty"]
    if refiner is fixed_length.Viterbi:
        unused += ["ensemble_mode"]
    if flags := options.changed(*unused):
        warn(f"{', '.join(flags)}: no effect on a {name}")
    if options.iter_decode_eos_penalty < 0:
        warn("--iter-decode-eos-penalty: no effect below 0, as in fairseq")


class RefinementGenerator(Generator, IterativeRefinementGenerator):
    """Returns every distinct candidate of the length beam, best first."""

    kind = Where.REFINEMENT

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

    def submit(self, submission: Submission[Request]) -> None:
        if any(request.required for request in submission.requests):
            raise UsageError("iterative refinement takes no constraints")
        with locks.exclusive(self.models), in_pytorch.without_cudnn_attention():
            self._refine(submission.requests, submission.sample or {})
        submission.finish()

    def dict_of(self, hypothesis: Hypothesis) -> dict[str, Any]:
        result = super().dict_of(hypothesis)
        result["hypo_attn"] = None if result["attention"] is None else result["attention"].T
        if self.retain_history:
            blank = dict.fromkeys(result) | {"steps": hypothesis.steps}
            result["history"] = [blank | {"tokens": torch.tensor(t)} for t in hypothesis.history]
        return result

    def placeholder(self) -> Hypothesis:
        return dataclasses.replace(super().placeholder(), steps=0, alignment=[])

    def _refine(self, requests: Sequence[Request], sample: dict[str, Any]) -> None:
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

        hypotheses = [
            Hypothesis(
                each.tokens.numpy(),
                each.scores.float().numpy(),
                float(each.scores.mean()),
                is_cut=len(each.tokens) >= refiner.longest(each.sentence),
                steps=each.iteration,
                history=[draft.numpy() for draft in each.history],
            )
            for each in candidates
        ]
        if self.options.needs_attention:
            self._align(hypotheses, candidates, ensemble, host_source)
        found: list[list[Hypothesis]] = [[] for _ in source]
        for candidate, hypothesis in zip(candidates, hypotheses, strict=True):
            found[candidate.sentence].append(hypothesis)
        for request, own in zip(requests, found, strict=True):
            _rank(request, own)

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
        hypotheses: list[Hypothesis],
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
            hypothesis.attention = weights = attention[: len(candidate.tokens)].T.numpy()
            words, unprinted = source[candidate.sentence].numpy(), (self.bos, self.pad, self.eos)
            if self.options.print_alignment == "soft":
                hypothesis.alignment = alignment.soft(weights, words, self.pad)
            else:
                hypothesis.alignment = alignment.hard(weights, words, hypothesis.tokens, unprinted)


def _rank(request: Request, hypotheses: list[Hypothesis]) -> None:
    real = [each for each in hypotheses if not math.isnan(each.score)]
    distinct: dict[bytes, Hypothesis] = {}
    for each in sorted(real, key=lambda hypothesis: -hypothesis.score):
        distinct.setdefault(each.tokens.tobytes(), each)
    request.hypotheses = list(distinct.values())
    if len(real) < len(hypotheses):
        note_nan(request)
