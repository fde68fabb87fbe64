"""The plugin's options. Each field is both a `--flag` and a `generation.` key in Hydra."""

import dataclasses
import math
import re
from argparse import Namespace
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fairseq.dataclass.configs import GenerationConfig

from fairseq_plugin.errors import UsageError
from fairseq_plugin.notices import warn
from fairseq_plugin.options.fields import choice, flag, option
from fairseq_plugin.options.guided import GuidedOptions
from fairseq_plugin.options.job import JobOptions
from fairseq_plugin.options.scopes import FAIRSEQ_SCOPES, ON_FRAMES, OUR_ENTRIES, Scope, Where
from fairseq_plugin.options.speech import SpeechOptions

WIDEST_BEAM = 10_000  # this many hypotheses of 32,000 words have over a gigabyte of logits
MOST_ITERATIONS = 10_000
RERANKED = (Where.SEARCH, Where.REFINEMENT, Where.CTC_SEARCH)
STOCK_LIMIT = {"max_len_a": 0, "max_len_b": 200}


@dataclass
class GenerationOptions(SpeechOptions, JobOptions, GuidedOptions, GenerationConfig):
    generator: str = option(
        "auto", "what decodes: auto, beam, greedy, score, refine, ctc, logprobs or stock"
    )
    engine: str = choice(
        "what computes the models' steps", "auto fast generic", is_beyond_stock=True
    )
    quantize: str = choice(
        "round the fast engine's weights, on a CPU",
        "none int8",
        Where.SEARCH,
        Where.SCORING,
        *ON_FRAMES,
        is_beyond_stock=True,
    )
    ensemble_mode: str = choice("what an ensemble averages", "probs logprobs", is_beyond_stock=True)
    ensemble_weights: Any = option(
        None,
        "one number for each model in --path, such as 2,1 (default: equal)",
        is_beyond_stock=True,
    )
    length_limit: str = choice(
        "whether it grows with the source, unless --max-len-a or --max-len-b is given",
        "auto fixed",
        Where.SEARCH,
    )
    split_sentences: str = choice(
        "translate a line's sentences apart; auto does for raw text and a translation model",
        "auto on off",
        *OUR_ENTRIES,
        Where.TEXT,
        Where.SEARCH,
        Where.REFINEMENT,
    )
    length_beam: str = choice(
        "which lengths refinement tries", "window likeliest", Where.REFINEMENT, is_beyond_stock=True
    )
    rerank_mbr: bool = option(
        False, "rerank hypotheses by minimum Bayes risk under chrF", *RERANKED
    )
    rerank_weight: float = option(
        1.0, "the reranker's share of a score, from 0 to 1; the rest is the model's", *RERANKED
    )
    for_validation: bool = option(
        False,
        "in Python, the greedy generator's `decode` returns log-probabilities",
        Where.SEARCH,
        needs="generator",
    )
    no_cuda_graph: bool = option(
        False, "on a GPU, launch each step instead of replaying a graph", Where.SEARCH
    )

    @classmethod
    def read(cls, arguments: Any) -> "GenerationOptions":
        """Read and check a config or a namespace. The hub's and --eval-bleu's lack some fields."""
        names = (each.name for each in dataclasses.fields(cls))
        own = without_script_flags(arguments)
        given = {name: getattr(own, name, None) for name in names}
        options = cls(**{name: value for name, value in given.items() if value is not None})
        # A namespace without this option holds only what was chosen.
        if not hasattr(arguments, "length_limit") and names_stock_limit(given, given):
            options.length_limit = "fixed"
        options.check()
        return options

    @property
    def reranks(self) -> bool:
        return self.rerank_mbr or self.iter_decode_with_external_reranker

    @property
    def needs_attention(self) -> bool:
        users = (self.replace_unk, self.lattice_file, self.plot_attention)
        return bool(self.print_alignment) or any(each is not None for each in users)

    def changed(self, *names: str) -> list[str]:
        """Return the flags, among these fields, that are not at their defaults."""
        fields = self.__dataclass_fields__
        return [flag(name) for name in names if getattr(self, name) != fields[name].default]

    def in_use(self) -> Iterator[tuple[str, Scope]]:
        """Yield the name and the scope of each option that is not at its default."""
        for name, each in self.__dataclass_fields__.items():
            if getattr(self, name) != each.default:
                yield name, scope_of(name)

    def unused(self, *places: Where) -> list[str]:
        """Return the flags in use that apply in none of these places, which share an aspect."""
        return sorted(flag(name) for name, scope in self.in_use() if not scope.covers(*places))

    def beyond_stock(self, *tolerated: str) -> list[str]:
        """Return the flags in use that fairseq's own generators lack."""
        ours = (name for name, scope in self.in_use() if scope.is_beyond_stock)
        return [flag(name) for name in ours if name not in tolerated]

    def warn_of_unused(self, generator: Where | None) -> None:
        """Name the options that have no effect on this kind of generator, or on each other."""
        unused = self.unused(generator) if generator else []
        if generator and unused:
            warn(f"{', '.join(unused)}: no effect {generator.words}")
        for name, scope in self.in_use():
            if scope.needs and not self.changed(scope.needs):
                warn(f"{flag(name)}: no effect without {flag(scope.needs)}")
            elif (others := self.changed(*scope.overridden_by)) and flag(name) not in unused:
                warn(f"{flag(name)}: no effect with {others[0]}")
        ranking = self.changed("lenpen", "length_penalty_beta", "brevity_penalty_type")
        if ranking and self.search_style == "caffe2":
            warn(
                f"{', '.join(ranking)}: no effect in Caffe2's search, which ranks by the plain sum"
            )
        if self.no_early_stop:
            warn("--no-early-stop: no effect, as in fairseq")
        if self.changed("rerank_weight") and not self.reranks:
            warn("--rerank-weight: no effect without a reranker")

    def check(self) -> None:
        for each in dataclasses.fields(self):
            value, choices = getattr(self, each.name), each.metadata.get("choices")
            if choices and value not in choices:
                raise UsageError(f"{flag(each.name)} {value} is not one of {', '.join(choices)}")
            if isinstance(value, str) and isinstance(each.default, int | float):
                raise UsageError(f"{flag(each.name)} cannot be the text {value!r:.60}")
            if isinstance(value, float) and math.isnan(value):
                raise UsageError(f"{flag(each.name)} must be a number")
        for name in ("beam", "nbest", "temperature", "iter_decode_with_beam"):
            if getattr(self, name) <= 0:
                raise UsageError(f"{flag(name)} must be greater than 0")
        widths = dict.fromkeys(("beam", "iter_decode_with_beam"), WIDEST_BEAM)
        for name, most in {**widths, "iter_decode_max_iter": MOST_ITERATIONS}.items():
            if getattr(self, name) > most:
                raise UsageError(f"{flag(name)} is at most {most:,}")
        for name in (
            "max_len_a",
            "min_len",
            "prefix_size",
            "no_repeat_ngram_size",
            "iter_decode_max_iter",
        ):
            if getattr(self, name) < 0:
                raise UsageError(f"{flag(name)} cannot be negative")
        penalties = ("lenpen", "diverse_beam_strength", "diversity_rate")
        for name in ("max_len_a", "lm_weight", "temperature", *penalties):
            if math.isinf(getattr(self, name)):
                raise UsageError(f"{flag(name)} must be finite")
        if self.min_len > self.max_len_b and not (self.max_len_a or self.match_source_len):
            raise UsageError(f"--min-len {self.min_len} is more than --max-len-b {self.max_len_b}")
        if not 0 <= self.rerank_weight <= 1:
            raise UsageError("--rerank-weight must be from 0 to 1")
        if self.rerank_mbr and self.iter_decode_with_external_reranker:
            raise UsageError("--rerank-mbr and --iter-decode-with-external-reranker: choose one")
        searches = self.changed(
            "sampling", "diverse_beam_groups", "diversity_rate", "match_source_len", "constraints"
        )
        searches += self.changed("search_style")
        if len(searches) > 1 and self.changed("diverse_beam_groups", "diversity_rate"):
            raise UsageError(f"{' and '.join(searches)} are different searches: choose one")
        if self.allowed_outputs and self.prefix_size:
            raise UsageError("--allowed-outputs and --prefix-size both set the output: choose one")
        if self.diverse_beam_groups > 0 and self.beam % self.diverse_beam_groups:
            groups = self.diverse_beam_groups
            raise UsageError(
                f"--beam {self.beam} is not a multiple of --diverse-beam-groups {groups}"
            )
        for name, scope in self.in_use():
            if scope.requires and getattr(self, scope.requires[0]) != scope.requires[1]:
                other, value = scope.requires
                needed = flag(other) if value is True else f"{flag(other)} {value}"
                raise UsageError(f"{flag(name)} needs {needed}")
        self.check_guided()
        self.check_job()
        self.check_speech()

    def check_length_beam(self, model: Any) -> None:
        lengths = self.iter_decode_with_beam
        if lengths > 1 and not getattr(model, "allow_length_beam", False):
            name = type(model).__name__
            raise UsageError(f"--iter-decode-with-beam {lengths}: a {name} predicts no length")
        if self.nbest > lengths:
            raise UsageError(f"--nbest {self.nbest} is more than --iter-decode-with-beam {lengths}")

    def member_weights(self, members: int) -> tuple[float, ...]:
        """Return `--ensemble-weights`, scaled to sum to one."""
        given = self.ensemble_weights
        if given is None:
            return (1 / members,) * members
        try:
            parts = re.split(r"[,:\s]+", given.strip("[]() ")) if isinstance(given, str) else given
            weights = [float(part) for part in parts]
        except (TypeError, ValueError):
            raise UsageError(f"--ensemble-weights {given} is not a list of numbers") from None
        if len(weights) != members:
            raise UsageError(
                f"--ensemble-weights has {len(weights)} number(s) for {members} model(s)"
            )
        if not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise UsageError("--ensemble-weights must be finite, not negative, and not all zero")
        return tuple(weight / sum(weights) for weight in weights)


def names_stock_limit(values: Mapping[str, Any], named: Container[str]) -> bool:
    """Say whether the user named a length limit that its value cannot tell from the default."""
    is_default = all(values.get(name) in (None, usual) for name, usual in STOCK_LIMIT.items())
    return is_default and any(
        name in named and values.get(name) is not None for name in STOCK_LIMIT
    )


def scope_of(name: str) -> Scope:
    declared = GenerationOptions.__dataclass_fields__.get(name)
    own = declared and declared.metadata.get("scope")
    return own or FAIRSEQ_SCOPES.get(name, Scope())  # A fork of fairseq may have more options.


def without_script_flags(flags: Any) -> Any:
    """Leave out a script's own flags that have the names of our options, such as `--lexicon`."""
    if not (isinstance(flags, Namespace) and (names := getattr(flags, "script_flags", ()))):
        return flags
    return Namespace(**{key: value for key, value in vars(flags).items() if key not in names})
