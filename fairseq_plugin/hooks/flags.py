"""Puts our options in place of fairseq's."""

import functools
import sys
from argparse import Action, ArgumentParser, Namespace, _ActionsContainer
from typing import Any

from fairseq import options as parsers
from fairseq.dataclass import utils as conversion
from fairseq.dataclass.configs import FairseqConfig, GenerationConfig
from fairseq.dataclass.initialize import hydra_init
from hydra.core.config_store import ConfigStore

from fairseq_plugin.errors import UsageError
from fairseq_plugin.hooks.config import decodes
from fairseq_plugin.options import (
    STOCK_LIMIT,
    GenerationOptions,
    flag,
    names_stock_limit,
    without_script_flags,
)

OURS = GenerationOptions.__dataclass_fields__.keys() - GenerationConfig.__dataclass_fields__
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
    conversion._override_attr = functools.partial(_overrides, conversion._override_attr)
    # argparse finds a `conflict_handler` by this name.
    _ActionsContainer._handle_conflict_give_way = _give_way  # type: ignore[attr-defined]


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
    group = add_generation_args(parser)  # It leaves out any flag that the script has added already.
    for action in group._group_actions:
        action.is_ours = action.dest in OURS
        if action.dest == "reference_file":
            action.__class__ = _Repeatable
    for container in (parser, *parser._action_groups):
        if container.conflict_handler == "error":
            container.conflict_handler = "give_way"
    return group


def _is_ours(action: Action) -> bool:
    return getattr(action, "is_ours", False)


def _give_way(container: _ActionsContainer, new: Action, old: list[tuple[str, Action]]) -> None:
    """Let a script's flag replace one of ours. Any other conflict is still an error."""
    if not all(_is_ours(action) for _, action in old):
        container._handle_conflict_error(new, old)
    container._handle_conflict_resolve(new, old)


def _script_flags(parser: ArgumentParser) -> list[str]:
    """Return the names of our options that a script uses for its own, and remove our flags."""
    taken = {action.dest for action in parser._actions if not _is_ours(action)} & OURS
    for action in [each for each in parser._actions if _is_ours(each) and each.dest in taken]:
        parser._handle_conflict_resolve(action, [(action.option_strings[0], action)])
    return sorted(taken)


def _overrides(override_attr: Any, group: str, kind: Any, flags: Namespace) -> list[str]:
    is_ours = kind is GenerationOptions
    return override_attr(group, kind, without_script_flags(flags) if is_ours else flags)


def _parse(
    parse: Any, parser: ArgumentParser, input_args: Any = None, *more: Any, **how: Any
) -> Any:
    words = sys.argv[1:] if input_args is None else input_args
    given = {str(word).partition("=")[0] for word in words}
    _script_flags(parser)
    if decodes(parser):
        for name, (key, value) in IMPLIES.items():
            if name in given:
                parser.set_defaults(**{key: value})
    parsed = parse(parser, input_args, *more, **how)
    namespace: Namespace = parsed[0] if isinstance(parsed, tuple) else parsed
    arguments = vars(namespace)
    if names := _script_flags(parser):  # A task may have added some.
        arguments["script_flags"] = names
    if names_stock_limit(arguments, [name for name in STOCK_LIMIT if flag(name) in given]):
        arguments["length_limit"] = "fixed"
    if decodes(parser) and "sacrebleu_tokenizer" in arguments:
        # 13a is also fairseq's default, so only the words show whether it was asked for.
        arguments["sacrebleu_by_language"] = not any(n.startswith("--sacrebleu-t") for n in given)
    languages = (arguments.get("source_lang", "en"), arguments.get("target_lang", "en"))
    if decodes(parser) and arguments.get("tokenizer") == "moses" and None in languages:
        raise UsageError("--tokenizer moses needs the languages: pass -s and -t, as in -s en -t de")
    return parsed
