"""`--generator beam`: fairseq's beam search, on our engine."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor, nn

from fairseq_plugin.engine import engines, locks, samples
from fairseq_plugin.engine.encoding import Member
from fairseq_plugin.engine.engine import Engine, Plan, run_here
from fairseq_plugin.engine.fast.model import FastModel
from fairseq_plugin.engine.generic import shared_factor_dictionaries
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.engine.support import unsupported_reason
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import attributes
from fairseq_plugin.generators.annotations import Annotator
from fairseq_plugin.generators.base import Generator, note_nan
from fairseq_plugin.generators.members import find_members
from fairseq_plugin.generators.processors import build_processors
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.generators.takeover import foreign_part, replaceable_stock
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import STOCK_LIMIT
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.request import DEFAULT_START, Request
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.text.constraints import constraints_of
from fairseq_plugin.text.guides import RecordReader

logger = logging.getLogger(__name__)

# Unless the user sets a limit, an output may be this many times as long as its source.
LONGEST_RATIO = 3
_PLAIN_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}
_NOTHING = torch.empty(0)

# fairseq's callers build a generator for each call, so their engine lives as long as the weights.
_engines: WeakKeyDictionary[FastModel, Engine] = WeakKeyDictionary()


@register_generator("beam", auto=True)
def build_beam(request: GeneratorRequest) -> "BeamGenerator":
    return BeamGenerator(replaceable_stock(request, "beam"), request)


class BeamGenerator(SequenceGenerator, Generator):
    """Takes over a task's generator. A script may change its attributes, as it may fairseq's."""

    kind = Where.SEARCH

    def __init__(self, stock: SequenceGenerator, request: GeneratorRequest):
        self.__dict__.update(vars(stock))
        self._stock_attributes = list(vars(stock))
        self.options = options = request.options
        self.context = context = request.context
        self.match_source_len = stock.match_source_len or options.match_source_len
        self.search = attributes.search_of(options, stock)
        models = self.model.models
        self.realigns = bool(options.print_alignment) and any(
            getattr(model, "full_context_alignment", False) for model in models
        )
        if self.realigns:  # That takes the models' own `forward`, so their weights have to stay.
            self.context = context = dataclasses.replace(context, frees_models=False)
        self.member_weights = options.member_weights(len(models))
        self.processors = build_processors(request)
        stripped = self.symbols_to_strip_from_output
        self.constraints = constraints_of(
            request.task, options, self.eos, stripped, context.subwords
        )
        self.factor_dictionaries = factors = shared_factor_dictionaries(models)
        self.annotator = Annotator(request.task, self.eos, options.print_alignment, factors)
        self.is_fast = engines.choose_fast(self._named_models(), options.engine, unsupported_reason)
        attributes.check(self)
        self._setup: tuple[list[Member], RecordReader] | None = None
        if context.owns_models:
            self._setup = self._set_up()
            self.is_asynchronous = not self.realigns
            self.takes_tokens = self.is_asynchronous and all(m.takes_tokens for m in self._setup[0])

    @property
    def style(self) -> Any:
        return self.options.search_style

    def __prepare_scriptable__(self) -> SequenceGenerator:
        """Give `torch.jit.script` fairseq's generator, since ours cannot be scripted."""
        if flags := self.options.beyond_stock("engine", "quantize"):
            raise UsageError(f"fairseq's scriptable generator has no {flags[0]}")
        stock = SequenceGenerator.__new__(SequenceGenerator)
        stock.__dict__.update({name: vars(self)[name] for name in self._stock_attributes})
        return stock

    def submit(self, submission: Submission[Request]) -> None:
        plan = self.plan(submission)
        home = submission.members[0].fast
        if self.context.engine and self.is_asynchronous:
            self.context.engine.submit(submission, plan)
        elif home and plan.can_refill:
            engine = self.context.engine or _engines.get(home)
            (engine or _engines.setdefault(home, Engine())).submit(submission, plan)
        else:
            run_here(submission, plan)

    def plan(self, submission: Submission[Request]) -> Plan:
        """Add to each request what the options and its record ask, and say how to search."""
        members, reader = self._setup or self._set_up()
        requests, settings, device = submission.requests, reader.settings, members[0].device
        if submission.sample is not None:
            self._read_sample(requests, submission.sample, members)
            reader = reader.with_encoding(submission.sample.get("subwords"))
            # A GPU can then encode several samples in one call. Attention needs a sample's padding.
            if device.type == "cuda" and self.takes_tokens and not settings.wants_attention:
                submission.is_only_tokens = submission.sample["net_input"].keys() <= _PLAIN_INPUTS
        self._apply_options(requests, settings, reader.longest)
        for request in requests:
            if request.record or request.required or reader.guides_every_request:
                try:
                    reader.constrain(request)
                except UsageError as error:
                    request.error = str(error)
        if device.type == "cuda":  # The engine's stream will read what this one has written.
            torch.cuda.current_stream(device).synchronize()
        submission.members = members
        submission.complete = functools.partial(self._complete, settings)
        return Plan(
            [fast.weights if fast else model for model, fast in members],
            settings,
            self.context.limits,
            device,
            can_refill=all(member.fast for member in members),
            has_phrases=any(request.required or request.avoided for request in requests),
            has_shortlist=bool(self.constraints.shortlists),
        )

    def _generate(
        self,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> list[list[dict[str, Any]]]:
        if part := foreign_part(self):
            if flags := self.options.beyond_stock("engine", "quantize"):
                raise UsageError(f"{flags[0]} cannot be combined with {part}")
            notice(f"using fairseq's own generator: --generator beam does not cover {part}")
            with locks.exclusive(self.model.models):
                return super()._generate(sample, prefix_tokens, constraints, bos_token)
        self._setup = None  # Whoever makes fairseq's call may have changed the attributes.
        return Generator.generate(self, (), sample, prefix_tokens, constraints, bos_token)

    def dicts_of(self, request: Request) -> list[dict[str, Any]]:
        dicts = super().dicts_of(request)
        return dicts * self._count if request.error else dicts

    def dict_of(self, hypothesis: Hypothesis) -> dict[str, Any]:
        result = super().dict_of(hypothesis) | {"steps": len(hypothesis.tokens)}
        return result | {key: _NOTHING for key in ("attention", "alignment") if result[key] is None}

    @property
    def _count(self) -> int:
        return min(self.context.nbest or self.beam_size, self.beam_size)

    def _named_models(self) -> list[tuple[str, nn.Module]]:
        """Return those that count: the ensemble's members, and then the language model."""
        named = engines.counted(self.model.models, self.member_weights)
        uses_lm = attributes.fuses_lm(self)
        return [*named, ("the language model", self.lm_model)] if uses_lm else named

    def _set_up(self) -> tuple[list[Member], RecordReader]:
        if attributes.fuses_lm(self):
            attributes.move_to_device_of(self.lm_model, self.model)
        members = find_members(self._named_models(), self.options, self.context, unsupported_reason)
        settings, longest = attributes.settings_of(self), attributes.longest(self)
        return members, RecordReader(self.constraints, settings, longest, self.factor_dictionaries)

    def _read_sample(
        self, requests: Sequence[Request], sample: dict[str, Any], members: Sequence[Member]
    ) -> None:
        net_input, pad = sample["net_input"], self.pad
        tokens = samples.host_tokens(net_input)
        if tokens is None and (
            flags := self.options.changed("print_alignment", "match_source_len")
        ):
            raise UsageError(f"{flags[0]} needs a source of tokens")
        for member in members:
            samples.check_source(member.model, net_input, tokens)
        sources = [None] * len(requests) if tokens is None else tokens.tolist()
        sizes = samples.source_lengths(net_input, pad)
        for request, source, size in zip(requests, sources, sizes, strict=True):
            request.source, request.size = source, size
            while request.prefix[-1:] == (pad,):
                request.prefix = request.prefix[:-1]
            # On a GPU, an index out of range would end every request of the process.
            start = () if request.start_token == DEFAULT_START else (request.start_token,)
            for token in (t for each in (start, request.prefix, *request.required) for t in each):
                if not 0 <= token < self.vocab_size:
                    raise UsageError(f"the target dictionary has no token {token}")

    def _apply_options(
        self, requests: Sequence[Request], settings: SearchSettings, longest: int
    ) -> None:
        options, seed = self.options, self.context.seed
        if seed is None:
            seed = int(torch.randint(2**31, ())) if settings.sampling else 0
        start = None if options.start_token is None else self.tgt_dict.index(options.start_token)
        ask = getattr(self.search, "prefix_allowed_tokens_fn", None)
        slope, offset, grows = self.max_len_a, self.max_len_b, self._limit_grows
        for request in requests:
            limit = int(slope * request.size + offset)
            if settings.exact_length:
                uncounted = sum(map((request.source or []).count, {self.pad, self.eos}))
                limit = len(request.source or ()) - uncounted
            elif options.num_steps:
                limit = options.num_steps - 1
            elif grows:
                limit = max(limit, LONGEST_RATIO * request.size)
            elif limit < self.min_len:
                warn("--min-len: no effect on a sentence whose length limit is lower")
            request.limit = max(0, min(limit, longest))
            if start is not None or request.start_token == DEFAULT_START:
                request.start_token = self.eos if start is None else start
            request.allowed_tokens = ask and functools.partial(ask, request.number)
            request.seed = (request.part * 2**48 + seed * 2**32 + request.number) % 2**63
            request.expected_length = options.brevity_penalty_constant_length_ratio * request.size
            request.predicts_length = options.brevity_penalty_type == "learned"

    @property
    def _limit_grows(self) -> bool:
        is_default = (self.max_len_a, self.max_len_b) == tuple(STOCK_LIMIT.values())
        return is_default and self.options.length_limit == "auto"

    def _complete(self, settings: SearchSettings, submission: Submission[Request]) -> None:
        is_annotated = self.options.print_alignment or self.factor_dictionaries
        for request in submission.requests:
            if request.saw_nan:
                note_nan(request)
            if not request.hypotheses:
                request.error = request.error or "every token was ruled out"
                continue
            for each in request.hypotheses:
                is_longest = len(each.tokens) > request.limit and not self.match_source_len
                each.is_cut = is_longest and (
                    settings.forces_end or int(each.tokens[-1]) != self.eos
                )
            is_own_limit = self.options.num_steps or "max_output_length" in request.record
            if request.hypotheses[0].is_cut and self._limit_grows and not is_own_limit:
                logger.warning("%s: its output is cut at %d tokens", request.name, request.limit)
            if is_annotated or request.lattice:
                self.annotator.annotate(request)
            # fairseq repeats the one hypothesis that a prefix with EOS leaves, and scripts count.
            if len(request.hypotheses) == 1 and self.eos in request.prefix:
                request.hypotheses = [*request.hypotheses] * self._count
        if self.realigns and submission.sample:
            sources = submission.sample["net_input"]["src_tokens"]
            self.annotator.realign(submission.requests, self.model.models, sources)
