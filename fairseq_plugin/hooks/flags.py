"""Puts our options in place of fairseq's, and says when a flag will have no effect."""

import functools
import inspect
import sys
from argparse import Action, ArgumentParser, Namespace
from typing import Any

from fairseq import options as parsers
from fairseq.dataclass.configs import FairseqConfig, GenerationConfig
from fairseq.dataclass.initialize import hydra_init
from fairseq.iterative_refinement_generator import IterativeRefinementGenerator
from fairseq.sequence_generator import SequenceGenerator
from fairseq.sequence_scorer import SequenceScorer
from hydra.core.config_store import ConfigStore

from fairseq_plugin.errors import UsageError
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions, flag
from fairseq_plugin.options.guided import GUIDED_NAMES

SEARCH = (
    "beam",
    "constraints",
    "diverse_beam_groups",
    "diversity_rate",
    "lenpen",
    "lm_path",
    "match_source_len",
    "max_len_a",
    "max_len_b",
    "min_len",
    "no_repeat_ngram_size",
    "prefix_size",
    "sampling",
    "temperature",
    "unkpen",
    "unnormalized",
    *GUIDED_NAMES,
)
REFINEMENT = (
    "decoding_format",
    "iter_decode_eos_penalty",
    "iter_decode_force_max_iter",
    "iter_decode_max_iter",
    "iter_decode_with_beam",
    "length_beam",
    "retain_iter_history",
)
UNUSED_BY = {
    SequenceGenerator: ("in a beam search", REFINEMENT),
    IterativeRefinementGenerator: (
        "in iterative refinement",
        (*SEARCH, "quantize", "score_reference"),
    ),
    SequenceScorer: ("with --score-reference", SEARCH + REFINEMENT),
}
OVERRIDDEN_BY = {
    "match_source_len": ("max_len_a", "max_len_b", "min_len", "num_steps"),
    "num_steps": ("max_len_a", "max_len_b"),
    "unnormalized": ("lenpen", "length_penalty_beta"),
}
NEEDS = {
    "lm_path": "lm_weight",
    "lm_weight": "lm_path",
    "diverse_beam_strength": "diverse_beam_groups",
    "retain_dropout_modules": "retain_dropout",
    "shortlist_topk": "shortlist",
    "brevity_penalty_weight": "brevity_penalty_type",
}
HELP_TITLES = {
    "GenerationOptions": "generators and engines",
    "GuidedOptions": "guided search",
    "JobOptions": "files and long jobs",
    "SpeechOptions": "speech",
}
# fairseq knows each of these flags only after another choice, which it therefore implies.
IMPLIES = {
    "--fixed-dictionary": ("task", "translation_multi_simple_epoch"),
    "--lang-dict": ("task", "translation_multi_simple_epoch"),
    "--add-data-source-prefix-tags": ("task", "translation_multi_simple_epoch"),
    "--sacrebleu-char-level": ("scoring", "sacrebleu"),
    "--sacrebleu-lowercase": ("scoring", "sacrebleu"),
    "--sacrebleu-tokenizer": ("scoring", "sacrebleu"),
}


def install() -> None:
    parsers.GenerationConfig = GenerationOptions
    field = FairseqConfig.__dataclass_fields__["generation"]
    field.type = FairseqConfig.__annotations__["generation"] = GenerationOptions
    field.default = FairseqConfig.generation = GenerationOptions()
    ConfigStore.load = functools.partialmethod(_load_config, ConfigStore.load)  # type: ignore
    parsers.add_generation_args = functools.partial(_add_in_groups, parsers.add_generation_args)
    parsers.parse_args_and_arch = functools.partial(_parse, parsers.parse_args_and_arch)


# Storing fairseq's schema again takes a tenth of a second, so it waits until Hydra wants one.
_store_schema = functools.cache(hydra_init)


def _load_config(store: ConfigStore, load: Any, *arguments: Any, **keywords: Any) -> Any:
    _store_schema()
    return load(store, *arguments, **keywords)


class _Repeatable(Action):
    """Stores one value as it is, and several as a list. argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Namespace, value: Any, name: Any = None) -> None:
        if earlier := getattr(namespace, self.dest, None):
            value = [*([earlier] if isinstance(earlier, str) else earlier), value]
        setattr(namespace, self.dest, value)


def _add_in_groups(add_generation_args: Any, parser: ArgumentParser) -> Any:
    """Add the flags as fairseq does, and then move ours to sections of their own in `--help`."""
    group = add_generation_args(parser)
    parser._option_string_actions["--reference-file"].__class__ = _Repeatable
    for kind in GenerationOptions.__mro__:
        if kind.__module__.startswith("fairseq_plugin."):
            names = inspect.get_annotations(kind).keys() - GenerationConfig.__dataclass_fields__
            title = HELP_TITLES.get(kind.__name__, kind.__module__.rpartition(".")[2])
            section = parser.add_argument_group(f"fairseq-plugin: {title}")
            for action in [each for each in group._group_actions if each.dest in names]:
                group._group_actions.remove(action)
                section._group_actions.append(action)
    return group


def _parse(
    parse: Any, parser: ArgumentParser, input_args: Any = None, *more: Any, **how: Any
) -> Any:
    words = sys.argv[1:] if input_args is None else input_args
    given = {str(word).partition("=")[0] for word in words}
    if parser.get_default("generator"):  # it is the parser of a command that decodes
        for name, (key, value) in IMPLIES.items():
            if name in given:
                parser.set_defaults(**{key: value})
    parsed = parse(parser, input_args, *more, **how)
    arguments = vars(parsed[0] if isinstance(parsed, tuple) else parsed)
    if parser.get_default("generator") and "sacrebleu_tokenizer" in arguments:
        # 13a is also fairseq's default, so only the words show whether it was asked for.
        arguments["sacrebleu_by_language"] = not any(n.startswith("--sacrebleu-t") for n in given)
    languages = (arguments.get("source_lang", "en"), arguments.get("target_lang", "en"))
    if (
        parser.get_default("generator")
        and arguments.get("tokenizer") == "moses"
        and None in languages
    ):
        raise UsageError("--tokenizer moses needs the languages: pass -s and -t, as in -s en -t de")
    return parsed


def warn_of_unused(options: GenerationOptions, generator: Any) -> None:
    for kind, (where, names) in UNUSED_BY.items():
        if isinstance(generator, kind) and (unused := options.changed(*names)):
            warn(f"{', '.join(unused)}: no effect {where}")
    for name, needed in NEEDS.items():
        if (unused := options.changed(name)) and not options.changed(needed):
            warn(f"{unused[0]}: no effect without {flag(needed)}")
    ranking = options.changed("lenpen", "length_penalty_beta", "brevity_penalty_type")
    if ranking and options.search_style == "caffe2":
        warn(f"{', '.join(ranking)}: no effect in Caffe2's search, which ranks by the plain sum")
    if options.no_early_stop:
        warn("--no-early-stop: no effect, as in fairseq")
    if options.changed("rerank_weight") and not options.reranks:
        warn("--rerank-weight: no effect without a reranker")
    if isinstance(generator, SequenceGenerator):
        if options.nbest > generator.beam_size:
            warn(
                f"--nbest {options.nbest}: a beam of {generator.beam_size} gives no more than that"
            )
        for name, names in OVERRIDDEN_BY.items():
            if options.changed(name) and (unused := options.changed(*names)):
                warn(f"{', '.join(unused)}: no effect with {flag(name)}")
        if options.eos_token and generator.tgt_dict[generator.eos] != options.eos_token:
            warn("--eos-token: no effect on this task")
