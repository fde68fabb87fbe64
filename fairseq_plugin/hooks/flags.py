"""Puts our options in place of fairseq's."""

import functools
import sys
from argparse import Action, ArgumentParser, Namespace
from typing import Any

from fairseq import options as parsers
from fairseq.dataclass.configs import FairseqConfig
from fairseq.dataclass.initialize import hydra_init
from hydra.core.config_store import ConfigStore

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options import STOCK_LIMIT, GenerationOptions, flag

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
    parsers.add_generation_args = functools.partial(_add_flags, parsers.add_generation_args)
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


def _add_flags(add_generation_args: Any, parser: ArgumentParser) -> Any:
    group = add_generation_args(parser)
    parser._option_string_actions["--reference-file"].__class__ = _Repeatable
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
    arguments: dict[str, Any] = vars(parsed[0] if isinstance(parsed, tuple) else parsed)
    limits = [arguments.get(name) for name in STOCK_LIMIT]
    if limits == [*STOCK_LIMIT.values()] and not given.isdisjoint(map(flag, STOCK_LIMIT)):
        arguments["length_limit"] = "fixed"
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
