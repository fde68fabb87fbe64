"""`--generator score`, which `--score-reference` and `fairseq-eval-lm` use: fairseq's scorer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor

from fairseq_plugin.engine import engines, locks
from fairseq_plugin.engine.encoding import Member
from fairseq_plugin.engine.scoring import Scored, Targets, score_targets, scoring_unsupported_reason
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.engine.support import has_plain_forward
from fairseq_plugin.errors import UnsupportedError
from fairseq_plugin.generators import for_fairseq
from fairseq_plugin.generators.base import Generator
from fairseq_plugin.generators.members import find_members
from fairseq_plugin.generators.registry import Context, GeneratorRequest, register_generator
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.kernels.mixing import mix_log_probs
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.request import Request


@register_generator("score", auto=True)
def build_scorer(request: GeneratorRequest) -> "ReferenceScorer":
    if not request.options.score_reference:
        raise UnsupportedError("--generator score needs --score-reference")
    stock = request.build_stock()
    if type(stock) is not SequenceScorer:
        name = type(stock).__name__
        raise UnsupportedError(f"--generator score cannot replace the task's {name}")
    return ReferenceScorer(stock, request.options, request.context, request.models)


def build_lm_scorer(dictionary: Any, softmax_batch: int | None = None) -> "ReferenceScorer":
    """Stand in for the `SequenceScorer` that `fairseq-eval-lm` builds for itself."""
    stock = SequenceScorer(dictionary, softmax_batch)
    return ReferenceScorer(stock, GenerationOptions(), Context(wants_attention=False))


class ReferenceScorer(Generator, SequenceScorer):
    kind = Where.SCORING

    def __init__(
        self,
        stock: SequenceScorer,
        options: GenerationOptions,
        context: Context,
        models: Sequence[Any] = (),
    ):
        self.__dict__.update(vars(stock))
        self.options, self.context, self.models = options, context, models
        for model in models:
            model.eval()
        members = self._find_members(models) if models else []
        self.is_fast = [member.fast is not None for member in members]
        self._owned_members = members if context.owns_models else None

    def submit(self, submission: Submission[Request]) -> None:
        assert submission.sample is not None
        self._score_all(self.models, submission.requests, submission.sample)
        submission.finish()

    @torch.no_grad()
    def generate(  # type: ignore[override]
        self, models: Sequence[Any], sample: dict[str, Any], **unused: Any
    ) -> list[list[dict[str, Any]]]:
        """Score with the models of this call, as fairseq's scorer does."""
        self._score_all(models, requests := for_fairseq.requests_of(sample), sample)
        return list(map(self.dicts_of, requests))

    def dict_of(self, hypothesis: Hypothesis) -> dict[str, Any]:
        result = super().dict_of(hypothesis)
        if result["attention"] is not None:
            result["attention"] = result["attention"].T  # as fairseq's scorer has it
        return result

    def _score_all(
        self, models: Sequence[Any], requests: Sequence[Request], sample: dict[str, Any]
    ) -> None:
        for model in models:
            model.eval()
        members = self._owned_members or self._find_members(models)
        weights = [each for each in self.options.member_weights(len(models)) if each > 0]
        outputs = sample["target"].cpu().numpy()
        parts = [self._score(member, sample, outputs) for member in members]
        log_probs = parts[0].log_probs.cpu()
        if len(parts) > 1:
            sums_probabilities = self.options.ensemble_mode == "probs"
            by_member = [part.log_probs.cpu().unsqueeze(1) for part in parts]
            log_probs = mix_log_probs(by_member, weights, sums_probabilities).squeeze(1)
        attention = _mean_attention(parts, weights)

        is_scored = outputs != self.pad
        lengths = is_scored.sum(1).tolist()
        by_row = zip(requests, outputs, is_scored, log_probs.split(lengths), strict=True)
        for row, (request, tokens, own, scores) in enumerate(by_row):
            hypothesis = Hypothesis(tokens[own], scores.numpy(), float(scores.mean()))
            if attention is not None:
                hypothesis.attention = attention[row].T.numpy()
            if attention is not None and self.compute_alignment:
                source, target = sample["net_input"]["src_tokens"][row], sample["target"][row]
                hypothesis.alignment = utils.extract_hard_alignment(
                    attention[row], source.cpu(), target.cpu(), self.pad, self.eos
                )
            request.hypotheses = [hypothesis]

    def _score(self, member: Member, sample: dict[str, Any], outputs: np.ndarray) -> Scored:
        net_input = sample["net_input"]
        if member.fast:
            fed = "prev_output_tokens" if hasattr(member.model, "encoder") else "src_tokens"
            inputs = net_input[fed].cpu().numpy()
            targets = Targets(inputs, outputs, np.arange(len(outputs)), self.pad)
            return score_targets(member, net_input, targets, self.context.wants_attention)
        # Only the model's own `forward` knows what to make of its task's batch.
        with locks.exclusive([member.model]), in_pytorch.without_cudnn_attention():
            found = [best for (best,) in SequenceScorer.generate(self, [member.model], sample)]
        log_probs = torch.cat([each["positional_scores"] for each in found]).float()
        if found[0]["attention"] is None:
            return Scored(log_probs)
        return Scored(log_probs, torch.stack([each["attention"] for each in found]))

    def _find_members(self, models: Sequence[Any]) -> list[Member]:
        named = engines.counted(models, self.options.member_weights(len(models)))
        return find_members(named, self.options, self.context, _unsupported_reason)


def _unsupported_reason(model: Any) -> str | None:
    reason = scoring_unsupported_reason(model)
    return reason or (None if has_plain_forward(model) else "it has its own forward")


def _mean_attention(parts: Sequence[Scored], weights: Sequence[float]) -> Tensor | None:
    pairs = zip(parts, weights, strict=True)
    given = [(part.attention, weight) for part, weight in pairs if part.attention is not None]
    if not given:
        return None
    mass = sum(weight for _, weight in given)
    return torch.stack([each.float().cpu() * (weight / mass) for each, weight in given]).sum(0)
