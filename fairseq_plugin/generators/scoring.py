"""`--generator score`, which `--score-reference` and `fairseq-eval-lm` use: fairseq's scorer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor

from fairseq_plugin.engine import builder, engines, locks
from fairseq_plugin.engine.scoring import Scored, Targets, score_targets, scoring_unsupported_reason
from fairseq_plugin.engine.support import has_plain_forward
from fairseq_plugin.errors import UnsupportedError
from fairseq_plugin.generators.members import find_members
from fairseq_plugin.generators.registry import Caller, GeneratorRequest, register_generator
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.kernels.mixing import mix_log_probs
from fairseq_plugin.options import GenerationOptions


@register_generator("score", auto=True)
def build_scorer(request: GeneratorRequest) -> "ReferenceScorer":
    if not request.options.score_reference:
        raise UnsupportedError("--generator score needs --score-reference")
    stock = request.build_stock()
    if type(stock) is not SequenceScorer:
        name = type(stock).__name__
        raise UnsupportedError(f"--generator score cannot replace the task's {name}")
    return ReferenceScorer(stock, request.options, request.caller, request.models)


def build_lm_scorer(dictionary: Any, softmax_batch: int | None = None) -> "ReferenceScorer":
    """Stand in for the `SequenceScorer` that `fairseq-eval-lm` builds for itself."""
    stock = SequenceScorer(dictionary, softmax_batch)
    return ReferenceScorer(stock, GenerationOptions(), Caller(wants_attention=False))


class ReferenceScorer(SequenceScorer):
    def __init__(
        self,
        stock: SequenceScorer,
        options: GenerationOptions,
        caller: Caller,
        models: Sequence[Any] = (),
    ):
        self.__dict__.update(vars(stock))
        self.options, self.caller = options, caller
        for model in models:
            model.eval()
        members = self._find_members(models) if models else []
        self.is_fast = [member.fast is not None for member in members]
        self._owned_members = members if caller.owns_models else None

    @torch.no_grad()
    def generate(
        self, models: Sequence[Any], sample: dict[str, Any], **unused: Any
    ) -> list[list[dict[str, Any]]]:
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
        references = torch.from_numpy(outputs[is_scored]).split(lengths)
        results = []
        for row, scores in enumerate(log_probs.split(lengths)):
            hypothesis: dict[str, Any] = {
                "tokens": references[row],
                "score": scores.mean(),
                "positional_scores": scores,
                "attention": None if attention is None else attention[row],
                "alignment": None,
            }
            if attention is not None and self.compute_alignment:
                source, target = sample["net_input"]["src_tokens"][row], sample["target"][row]
                hypothesis["alignment"] = utils.extract_hard_alignment(
                    attention[row], source.cpu(), target.cpu(), self.pad, self.eos
                )
            results.append([hypothesis])
        return results

    def _score(self, member: builder.Member, sample: dict[str, Any], outputs: np.ndarray) -> Scored:
        net_input = sample["net_input"]
        if member.fast:
            fed = "prev_output_tokens" if hasattr(member.model, "encoder") else "src_tokens"
            inputs = net_input[fed].cpu().numpy()
            targets = Targets(inputs, outputs, np.arange(len(outputs)), self.pad)
            return score_targets(member, net_input, targets, self.caller.wants_attention)
        # Only the model's own `forward` knows what to make of its task's batch.
        with locks.exclusive([member.model]), in_pytorch.without_cudnn_attention():
            found = [best for (best,) in super().generate([member.model], sample)]
        log_probs = torch.cat([each["positional_scores"] for each in found]).float()
        if found[0]["attention"] is None:
            return Scored(log_probs)
        return Scored(log_probs, torch.stack([each["attention"] for each in found]))

    def _find_members(self, models: Sequence[Any]) -> list[builder.Member]:
        named = engines.counted(models, self.options.member_weights(len(models)))
        return find_members(named, self.options, self.caller, _unsupported_reason)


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
