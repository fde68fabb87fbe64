"""`--generator beam`: fairseq's beam search, on our engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from fairseq_plugin.engine import builder, engines, locks, samples
from fairseq_plugin.engine.generic import shared_factor_dictionaries
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.engine.support import unsupported_reason
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import attributes
from fairseq_plugin.generators.hypotheses import HypothesisBuilder
from fairseq_plugin.generators.members import find_members
from fairseq_plugin.generators.pending import Pending, Row
from fairseq_plugin.generators.processors import build_processors
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.generators.takeover import foreign_part, replaceable_stock
from fairseq_plugin.kernels import on_device
from fairseq_plugin.notices import notice
from fairseq_plugin.options.guided import GUIDED_NAMES
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.text import alignment
from fairseq_plugin.text.constraints import constraints_of
from fairseq_plugin.text.guides import RecordReader

NEED_TOKENS = ("print_alignment", "match_source_len")


@register_generator("beam", auto=True)
def build_beam(request: GeneratorRequest) -> "BeamGenerator":
    return BeamGenerator(replaceable_stock(request, "beam"), request)


class BeamGenerator(SequenceGenerator):
    """Takes over a task's generator. Its attributes are read on each call, as fairseq's are."""

    def __init__(self, stock: SequenceGenerator, request: GeneratorRequest):
        self.__dict__.update(vars(stock))
        self._stock_attributes = list(vars(stock))
        self.options = options = request.options
        self.caller = caller = request.caller
        self.match_source_len = stock.match_source_len or options.match_source_len
        self.search = attributes.search_of(options, stock)
        self.realigns = bool(options.print_alignment) and alignment.needs_full_context(self.model)
        if self.realigns:  # that takes the models' own `forward`, so their weights have to stay
            self.caller = caller = dataclasses.replace(caller, frees_models=False)
        self.member_weights = options.member_weights(len(self.model.models))
        self.processors = build_processors(request)
        stripped = self.symbols_to_strip_from_output
        self.constraints = constraints_of(
            request.task, options, self.eos, stripped, caller.subwords
        )
        factors = shared_factor_dictionaries(self.model.models)
        self.hypotheses = HypothesisBuilder(
            request.task, self.eos, options.print_alignment, factors
        )
        self.is_fast = engines.choose_fast(self._named_models(), options.engine, unsupported_reason)
        attributes.check(self)
        self._owned_members = self._find_members() if caller.owns_models else None

    @property
    def style(self) -> Any:
        return self.options.search_style

    @property
    def members(self) -> list[builder.Member]:
        return self._owned_members or self._find_members()

    def __prepare_scriptable__(self) -> SequenceGenerator:
        """Give `torch.jit.script` fairseq's generator, since ours cannot be scripted."""
        if flags := self.options.changed("ensemble_mode", "ensemble_weights", *GUIDED_NAMES):
            raise UsageError(f"fairseq's scriptable generator has no {flags[0]}")
        stock = SequenceGenerator.__new__(SequenceGenerator)
        stock.__dict__.update({name: vars(self)[name] for name in self._stock_attributes})
        return stock

    def _generate(
        self,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> Sequence[Row]:
        if part := foreign_part(self):
            if flags := self.options.changed(*GUIDED_NAMES):
                raise UsageError(f"{flags[0]} cannot be combined with {part}")
            notice(f"using fairseq's own generator: --generator beam does not cover {part}")
            with locks.exclusive(self.model.models):
                return super()._generate(sample, prefix_tokens, constraints, bos_token)
        rows = self._search(sample, prefix_tokens, constraints, bos_token)
        if self.realigns:
            rows = list(rows)
            self.hypotheses.realign(rows, self.model.models, sample["net_input"])
        return rows

    def _search(
        self,
        sample: dict[str, Any],
        prefix: Tensor | None,
        phrases: Tensor | None,
        start_token: int | None,
        observers: Sequence[LogitsProcessor] = (),
        limit: Callable[[int], int] | None = None,  # from the encoder's length, not from the flags
    ) -> Sequence[Row]:
        net_input = sample["net_input"]
        source = samples.source(net_input)
        if flags := not samples.is_text(source) and self.options.changed(*NEED_TOKENS):
            raise UsageError(f"{flags[0]} needs a source of tokens")
        if not len(source):
            return []
        with on_device(source.device):
            members, settings = self.members, attributes.settings_of(self)
            tokens = source.cpu().numpy() if samples.is_text(source) else None
            for member in members:
                samples.check_source(member.model, net_input, tokens)
            requests = attributes.requests_of(self, sample, tokens, prefix, phrases, start_token)
            if source.is_cuda:  # the scheduler's stream will read what this one has written
                torch.cuda.current_stream().synchronize()

        sources: Any = [None] * len(source) if tokens is None else tokens
        names, errors = samples.names(sample), dict[Request, str]()
        longest, factors = attributes.longest(self), self.hypotheses.factor_dictionaries
        constraints = self.constraints.with_encoding(sample.get("subwords"))
        reader = RecordReader(constraints, settings, longest, factors)
        for request, record in zip(
            requests, sample.get("records") or [{}] * len(source), strict=True
        ):
            try:
                reader.constrain(request, record, sources[request.row], names[request.row])
            except UsageError as error:
                errors[request] = str(error)

        def encode(possible: Sequence[Request]) -> None:
            outputs = builder.encode(members, net_input, tokens, possible)
            attributes.expect_lengths(self.options, possible, outputs)
            if limit is not None:
                length = possible[0].source_width or samples.encoder_length(outputs[0])
                for request in possible:
                    request.limit = min(limit(length), longest)

        submission = Submission([each for each in requests if each not in errors], encode)
        count = min(self.caller.nbest or self.beam_size, self.beam_size)
        labels = list(zip(sources, names, samples.numbers(sample), strict=True))

        def row(index: int) -> Row:
            outcome = errors.get(requests[index]) or submission.outcomes[requests[index]]
            return self.hypotheses.row(outcome, requests[index].prefix, count, *labels[index])

        how = self.caller.limits, source.device, observers
        with builder.scheduler_for(members, settings, *how) as scheduler:
            pending = Pending(scheduler, submission, row, len(requests))
            is_lazy = self.caller.reads_lazily and scheduler.backend.can_refill
            return pending if is_lazy else pending.rows

    def _named_models(self) -> list[tuple[str, Any]]:
        """Return those that count: the ensemble's members, and then the language model."""
        named = engines.counted(self.model.models, self.member_weights)
        uses_lm = attributes.fuses_lm(self)
        return [*named, ("the language model", self.lm_model)] if uses_lm else named

    def _find_members(self) -> list[builder.Member]:
        if attributes.fuses_lm(self):
            attributes.keep_beside(self.lm_model, self.model)
        return find_members(self._named_models(), self.options, self.caller, unsupported_reason)
