"""`--criterion extended_cross_entropy`: the words' loss, plus those of the extra heads."""

import math
from dataclasses import dataclass
from typing import Any

from fairseq import metrics
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.notices import warn
from fairseq_plugin.options.fields import option

FLAGS = {"factor_loss": "--target-factor-weight", "length_ratio_loss": "--length-ratio-weight"}


@dataclass
class ExtendedCriterionConfig(LabelSmoothedCrossEntropyCriterionConfig):
    target_factor_weight: float = option(1.0, "the weight of each target factor's cross-entropy")
    length_ratio_weight: float = option(1.0, "the weight of each sentence's squared ratio error")


@register_criterion("extended_cross_entropy", dataclass=ExtendedCriterionConfig)
class ExtendedCriterion(LabelSmoothedCrossEntropyCriterion):
    def __init__(self, cfg: Any, task: Any):
        super().__init__(
            task, cfg.sentence_avg, cfg.label_smoothing, cfg.ignore_prefix_size, cfg.report_accuracy
        )
        self.weights = {
            "factor_loss": cfg.target_factor_weight,
            "length_ratio_loss": cfg.length_ratio_weight,
        }
        if not all(0 <= weight < math.inf for weight in self.weights.values()):
            raise UsageError(f"{' and '.join(FLAGS.values())} must be 0 or more")
        self._parts: dict[str, Tensor] = {}

    def forward(self, model: Any, sample: Any, reduce: bool = True) -> tuple[Tensor, int, Any]:
        loss, sample_size, logged = super().forward(model, sample, reduce)
        return loss, sample_size, {**logged, **self._parts}

    def compute_loss(
        self, model: Any, net_output: Any, sample: Any, reduce: bool = True
    ) -> tuple[Tensor, Tensor]:
        loss, nll_loss = super().compute_loss(model, net_output, sample, reduce)
        extra = net_output[1] if isinstance(net_output[1], dict) else {}  # an LSTM's is not
        pad = self.padding_idx
        parts: dict[str, Any] = {}
        for index, logits in enumerate(extra.get("factor_logits", [])):
            wanted = sample["target_factors"][:, :, index]
            parts["factor_loss"] = parts.get("factor_loss", 0) + functional.cross_entropy(
                logits.float().transpose(1, 2), wanted, ignore_index=pad, reduction="sum"
            )
        for ratio in extra.get("length_ratio", []):
            wanted = sample["target"].ne(pad).sum(1) / sample["net_input"]["src_lengths"]
            parts["length_ratio_loss"] = (ratio.float() - wanted).square().sum()
        for name, flag in FLAGS.items():
            if name not in parts and self.weights[name] != 1:
                warn(f"{flag}: no effect, since the model has no such output")
        self._parts = {name: part.detach() for name, part in parts.items()}
        return loss + sum(self.weights[name] * part for name, part in parts.items()), nll_loss

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, Any]]) -> None:
        super().reduce_metrics(logging_outputs)
        # In bits a token, like fairseq's losses, and as a mean squared error.
        for name, per, unit in [
            ("factor_loss", "ntokens", math.log(2)),
            ("length_ratio_loss", "nsentences", 1),
        ]:
            if any(name in log for log in logging_outputs):
                total, count = (sum(log.get(k, 0) for log in logging_outputs) for k in (name, per))
                metrics.log_scalar(name, total / count / unit, count, round=3)
