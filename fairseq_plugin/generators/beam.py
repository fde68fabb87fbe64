"""`--generator beam`: fairseq's beam search, on our step."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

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
from fairseq_plugin.generators import assembly, cache, engines, failures, samples
from fairseq_plugin.generators.goals import Goals, sentences_of
from fairseq_plugin.generators.guide import guide_of
from fairseq_plugin.generators.parts import Settings
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.generators.results import Results
from fairseq_plugin.kernels.linear import Route
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.guided import GUIDED_NAMES
from fairseq_plugin.scorers.admission import obstacle
from fairseq_plugin.scorers.generic import shared_factor_dictionaries
from fairseq_plugin.scorers.source import source_width
from fairseq_plugin.search.endings import Ranking
from fairseq_plugin.search.rules import Rule
from fairseq_plugin.search.state import Batch, Goal
from fairseq_plugin.search.step import Outcome

NOT_COVERED = ("score_reference", "diverse_beam_groups", "diversity_rate")
NEED_TOKENS = ("print_alignment", "match_source_len")
# Ours, in any combination. fairseq would refuse to build a generator with two of them.
OWN_SEARCHES = {
    "sampling": False,
    "sampling_topk": -1,
    "sampling_topp": -1.0,
    "match_source_len": False,
    "constraints": None,
}


@register_generator("beam", auto=True)
def build_beam(request: GeneratorRequest) -> "BeamGenerator":
    return BeamGenerator(replaceable_stock(request, "beam"), request)


def replaceable_stock(request: GeneratorRequest, name: str) -> SequenceGenerator:
    """The task's own generator, if our search can do all that it would."""
    ours = f"--generator {name}"
    if any(map(samples.is_refined, request.models)):
        raise UnsupportedError(f"{ours} cannot run a non-autoregressive model")
    if flags := request.options.changed(*NOT_COVERED):
        raise UnsupportedError(f"{ours} does not cover {flags[0]}")
    stock = request.build_stock(**OWN_SEARCHES)
    if type(stock) not in (SequenceGenerator, SequenceGeneratorWithAlignment):
        raise UnsupportedError(f"{ours} cannot replace the task's {type(stock).__name__}")
    if part := _foreign_part(stock):
        raise UnsupportedError(f"{ours} does not cover {part}")
    if request.options.print_alignment and any(
        getattr(model, "full_context_alignment", False) for model in request.models
    ):
        raise UnsupportedError(f"{ours} does not cover full-context alignment")
    return stock


def _foreign_part(generator: SequenceGenerator) -> str | None:
    """What a task or a script has put in the generator that our search would pass over."""
    if type(generator.model) not in (EnsembleModel, EnsembleModelWithAlignment):
        return type(generator.model).__name__
    if type(generator.search) is not search.BeamSearch:
        return type(generator.search).__name__
    if getattr(generator, "token_indices_to_suppress", None) is not None:
        return "tokens_to_suppress"
    return None


class BeamGenerator(SequenceGenerator):
    """Takes over a task's generator. Its attributes are read on each call, as fairseq's are."""

    def __init__(self, stock: SequenceGenerator, request: GeneratorRequest):
        self.__dict__.update(vars(stock))
        self.options = options = request.options
        self.match_source_len = stock.match_source_len or options.match_source_len
        self.wants_attention = True
        self.seed: int | None = None  # of sampling; without one, each call draws its own from torch
        self.owned_members: list[assembly.Member] | None = None
        self.member_weights = options.member_weights(len(self.model.models))
        self.guide = guide_of(request.task, options, self.eos, self.symbols_to_strip_from_output)
        factors = shared_factor_dictionaries(self.model.models)
        self.results = Results(request.task, self.eos, options.print_alignment, factors)
        engines.choose_fast(self._named_models(), options.engine, obstacle)
        if self.min_len > (longest := self._longest()):
            raise UsageError(
                f"--min-len {self.min_len} is more than the model's limit of {longest}"
            )
        if options.num_steps > longest + 1:
            raise UsageError(f"--num-steps is more than the model's {longest + 1} positions")
        if options.sampling_topk > self.vocab_size:
            raise UsageError(f"--sampling-topk is more than the {self.vocab_size} tokens")
        if options.start_token is not None and options.start_token not in self.tgt_dict:
            raise UsageError(f"--start-token {options.start_token} is not in the dictionary")

    @property
    def style(self) -> Any:
        return self.options.search_style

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
            if flags := self.options.changed(*GUIDED_NAMES, *OWN_SEARCHES):
                raise UsageError(f"{flags[0]} cannot be combined with {part}")
            notice(f"using fairseq's own generator: --generator beam does not cover {part}")
            return super()._generate(sample, prefix_tokens, constraints, bos_token)
        return self._search(sample, prefix_tokens, constraints, bos_token)

    def _search(
        self,
        sample: dict[str, Any],
        prefix: Tensor | None,
        constraints: Tensor | None,
        start_token: int | None,
        observers: Sequence[Rule] = (),
    ) -> list[list[dict[str, Any]]]:
        source = samples.source(sample["net_input"])
        if flags := not samples.is_text(source) and self.options.changed(*NEED_TOKENS):
            raise UsageError(f"{flags[0]} needs a source of tokens")
        if not len(source):
            return []
        if self.options.start_token is not None:
            start_token = self.tgt_dict.index(self.options.start_token)
        start_token = self.eos if start_token is None else int(start_token)
        sources = source.cpu().numpy() if samples.is_text(source) else [None] * len(source)

        with torch.cuda.device(source.device) if source.is_cuda else contextlib.nullcontext():
            members, settings = (
                self.owned_members or self._members(cache.cache_of),
                self._settings(),
            )
            encodings = [member.encode(sample["net_input"]) for member in members]
            plain = self._plain_goals(sample, encodings, observers)
            sentences = sentences_of(sample, sources, plain, prefix, constraints, self.pad)
            goals = Goals(sentences, self.guide, settings, self._longest())
            widths = (source_width(e) for e, m in zip(encodings, members, strict=True) if m.cache)
            width = max(widths, default=0)
            batch = Batch(encodings, width, goals.goals, start_token, goals.avoided)
            outcomes = assembly.decode(members, settings, batch, source.device, observers)
        return [
            self._hypotheses(sample, row, outcome, goals, sources[row])
            for row, outcome in enumerate(outcomes)
        ]

    def _hypotheses(
        self, sample: dict[str, Any], row: int, outcome: Outcome, goals: Goals, source: Any
    ) -> list[dict[str, Any]]:
        error = goals.errors.get(row)
        found = [] if error else outcome.hypotheses
        cause = error or (failures.GAVE_NAN if outcome.saw_nan else "every token was ruled out")
        if outcome.saw_nan or not found:
            failures.report(sample, row, cause, bool(found))
        if not found:
            return [self.results.placeholder(cause) for _ in range(self.beam_size)]
        # fairseq repeats the one hypothesis that a prefix with EOS leaves, and scripts count lines.
        if len(found) == 1 and self.eos in goals.goals[row].prefix:
            found = found * self.beam_size
        hypotheses = [self.results.hypothesis(each, source) for each in found]
        if outcome.lattice:
            line = self.results.lattice(samples.numbers(sample)[row], outcome.lattice, source)
            hypotheses = [{**each, "lattice": line} for each in hypotheses]
        return hypotheses

    def _plain_goals(
        self, sample: dict[str, Any], encodings: Sequence[Any], observers: Sequence[Rule]
    ) -> list[Goal]:
        """What the flags ask of each sentence."""
        lengths = samples.source_lengths(sample["net_input"], self.pad)
        limits = [int(self.max_len_a * length + self.max_len_b) for length in lengths]
        if self.match_source_len:
            source = samples.source(sample["net_input"])
            limits = (source.ne(self.pad) & source.ne(self.eos)).sum(1).tolist()
        elif self.options.num_steps:
            limits = [self.options.num_steps - 1] * len(lengths)
        elif min(limits) < self.min_len:
            warn("--min-len: no effect on a sentence whose length limit is lower")
        ratios = _length_ratios(self.options, encodings, len(lengths))
        seed = self.seed or 0
        if self.seed is None and self.options.sampling:
            seed = int(torch.randint(2**31, ()))
        longest, rows = (
            self._longest(),
            zip(limits, lengths, ratios, samples.numbers(sample), strict=True),
        )
        return [
            Goal(
                max(0, min(limit, longest)),
                expected_length=ratio * length,
                seed=(seed * 2**32 + number) % 2**63,
            )
            for limit, length, ratio, number in rows
        ]

    def _named_models(self) -> list[tuple[str, Any]]:
        """Those that count: the ensemble's members, and then the language model."""
        named = engines.counted(self.model.models, self.member_weights)
        return [*named, ("the language model", self.lm_model)] if self._fuses_lm() else named

    def _fuses_lm(self) -> bool:
        return self.lm_model is not None and self.lm_weight != 0

    def _members(self, prepare: Callable[[Any, Route], cache.ModelCache]) -> list[assembly.Member]:
        named = self._named_models()
        is_fast = engines.choose_fast(named, self.options.engine, obstacle)
        route: Route = "int8" if self.options.quantize == "int8" else "best"
        if route == "int8" and not any(is_fast):
            raise UsageError("--quantize int8 needs a model on the fast engine")
        return [
            assembly.Member(model, prepare(model, route) if fast else None)
            for (_, model), fast in zip(named, is_fast, strict=True)
        ]

    def _longest(self) -> int:
        """The most tokens before EOS that the models have positions for."""
        positions: int = self.max_len
        if self._fuses_lm():
            table = getattr(getattr(self.lm_model, "decoder", None), "embed_positions", None)
            positions = min(positions, getattr(table, "max_positions", positions))
        return int(positions) - 1

    def _settings(self) -> Settings:
        options, blocker = self.options, self.repeat_ngram_blocker
        ranking = Ranking(
            self.len_penalty if self.normalize_scores else 0,
            options.length_penalty_beta,
            0 if options.brevity_penalty_type == "none" else options.brevity_penalty_weight,
        )
        # These two may end at once, and --min-len is 1 unless it is set.
        may_be_empty = self.style in ("caffe2", "greedy") and self.min_len == 1
        return Settings(
            vocabulary=self.vocab_size,
            pad=self.pad,
            unk=self.unk,
            eos=self.eos,
            beam_size=self.beam_size,
            min_length=0 if may_be_empty else self.min_len,
            ranking=Ranking(0) if self.style == "caffe2" else ranking,
            unk_penalty=self.unk_penalty,
            temperature=self.temperature,
            no_repeat_ngram_size=0 if blocker is None else blocker.no_repeat_ngram_size,
            member_weights=tuple(weight for weight in self.member_weights if weight > 0),
            sums_probabilities=options.ensemble_mode == "probs",
            lm_weight=self.lm_weight if self._fuses_lm() else 0,
            wants_attention=self.wants_attention,
            wants_graph=not options.no_cuda_graph,
            style=self.style,
            stops_at_first=options.beam_search_stop == "first",
            post_eos_penalty=options.post_eos_penalty,
            wants_lattice=options.lattice_file is not None,
            sampling=(options.sampling_topk, options.sampling_topp) if options.sampling else None,
            exact_length=self.match_source_len,
            bans_unk=options.ban_unk,
            rewards=self.guide.rewards,
            phrases_are_ordered=str(options.constraints) == "ordered",
            avoid_list=self.guide.avoid_list,
            continuing_tokens=self.guide.continuing_tokens,
            factor_starts=tuple(each.bos() for each in self.results.factor_dictionaries),
        )


def _length_ratios(options: GenerationOptions, encodings: Sequence[Any], count: int) -> list[float]:
    if options.brevity_penalty_type != "learned":
        return [options.brevity_penalty_constant_length_ratio] * count
    ratios = [
        r for each in encodings if isinstance(each, dict) for r in each.get("length_ratio", ())
    ]
    if not ratios:
        raise UsageError("--brevity-penalty-type learned needs a model with a --length-ratio-head")
    return torch.stack(ratios).float().mean(0).tolist()
