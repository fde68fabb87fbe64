"""`--generator greedy`: the likeliest token at each step, and Espresso's `decode` call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from fairseq_plugin.engine import encoding, samples
from fairseq_plugin.engine.engine import run_here
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import attributes, ctc, for_fairseq
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.generators.takeover import replaceable_stock
from fairseq_plugin.kernels import on_device
from fairseq_plugin.notices import warn
from fairseq_plugin.search.capacity import Admission
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis


@register_generator("greedy")
def build_greedy(request: GeneratorRequest) -> Any:
    if any(map(ctc.is_ctc, request.models)):
        return ctc.build_ctc(request)
    if flags := request.options.changed(
        "sampling", "search_style", "diverse_beam_groups", "diversity_rate"
    ):
        raise UsageError(f"{flags[0]} needs --generator beam")
    stock = replaceable_stock(request, "greedy")
    if stock.beam_size > 1 and request.options.changed("beam"):
        warn("--beam: no effect with --generator greedy")
    stock.beam_size = 1
    return GreedyGenerator(stock, request)


class Decoded(NamedTuple):
    tokens: Tensor  # [B, T]; a row that has ended repeats EOS
    log_probs: Tensor | None  # [B, target length, V]; uniform after a row has ended
    attention: Tensor | None  # [B, S, T]; zero after a row has ended


class GreedyGenerator(BeamGenerator):
    """Takes the likeliest token at each step.

    Unlike a beam of one, it may end at once, and EOS is not forced at the limit.
    """

    def __init__(self, stock: SequenceGenerator, request: GeneratorRequest):
        super().__init__(stock, request)
        self.for_validation = request.options.for_validation

    @property
    def style(self) -> Any:
        return "greedy"

    @torch.no_grad()
    def decode(
        self,
        models: Any,
        sample: dict[str, Any],
        bos_token: int | None = None,
        for_validation: bool | None = None,
    ) -> Decoded:
        """Decode as Espresso's greedy decoder does.

        For validation, the limit is the longer of the target and the encoder's output.
        """
        device = samples.source(sample["net_input"]).device
        submission = Submission(requests := for_fairseq.requests_of(sample), sample)
        for_fairseq.apply_arguments(requests, bos_token=bos_token)
        log_probs = None
        if self.for_validation if for_validation is None else for_validation:
            log_probs = self._validate(submission, sample, device)
        else:
            self.submit(submission)
        best = [self.dicts_of(request)[0] for request in submission.wait()]
        tokens = _stacked([each["tokens"] for each in best], self.eos)
        attended = [each["attention"].T if each["attention"].numel() else None for each in best]
        attention = None
        if (any_one := next((each for each in attended if each is not None), None)) is not None:
            rows = [torch.zeros_like(any_one[:1]) if each is None else each for each in attended]
            attention = _stacked(rows, 0).mT.to(device)
        return Decoded(tokens.to(device), log_probs, attention)

    def _validate(
        self, submission: Submission[Request], sample: dict[str, Any], device: torch.device
    ) -> Tensor:
        """Search, and return the `[B, target length, V]` log-probabilities of the steps."""
        if sample.get("target") is None:
            raise UsageError("decoding for validation needs the sample's target")
        shape, requests = (*sample["target"].shape, self.vocab_size), submission.requests
        log_probs = torch.full(shape, -math.log(self.vocab_size), device=device)
        plan = self.plan(submission)
        with on_device(device):
            outputs = encoding.encode(submission.members, requests, sample["net_input"])
        length = requests[0].source_width or samples.encoder_length(outputs[0])
        for request in requests:
            request.limit = min(max(shape[1], length), attributes.longest(self))
            request.record = {"max_output_length": request.limit}  # It is meant to stop there.
        recorder = _Recorder(log_probs, requests)
        run_here(submission, plan._replace(can_refill=False, observers=[recorder]))
        return log_probs


class _Recorder(LogitsProcessor):
    """Notes each step's log-probabilities. It runs only eagerly, with all rows at the same step."""

    only_lowers = True

    def __init__(self, log_probs: Tensor, requests: Sequence[Request]):
        self.log_probs = log_probs
        self.row_of = {request: row for row, request in enumerate(requests)}
        # By slot, the sentence's row. There are under twice as many slots as sentences.
        self.rows = log_probs.new_zeros(2 * len(log_probs), dtype=torch.long)

    def admit(self, admission: Admission) -> None:
        admission.put(self.rows, [self.row_of[request] for request in admission.requests])

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        _, steps, vocabulary = self.log_probs.shape
        if extent.last_step < steps:
            log_probs = scores.logits[:, 0, :vocabulary] - scores.normaliser
            self.log_probs[self.rows[beam.slots], extent.last_step] = log_probs


def _stacked(rows: list[Tensor], filler: int) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)
