"""Reads the keywords of `load` and of a call."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from fairseq import options as parsers
from fairseq import utils
from fairseq.dataclass.utils import interpret_dc_type

from fairseq_plugin.engine.submission import Limits
from fairseq_plugin.errors import UsageError
from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.hooks.config import as_verbatim
from fairseq_plugin.options import GenerationOptions, names_stock_limit, scope_of
from fairseq_plugin.options.fields import flag
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.pipeline.settings import map_files

FIELDS = GenerationOptions.__dataclass_fields__
LIMITS = ("batch_size", "max_tokens")  # in the order of `Limits`

Keywords = Mapping[str, Any]


def config_of_load(path: Any, data: Any, keywords: Keywords) -> Any:
    """Return fairseq's config. Only its parser knows each task's and each tokenizer's flags."""
    _refuse_misplaced(keywords, Where.LOAD)
    paths = _as_text(path, os.pathsep)
    if data is None:
        first = utils.split_paths(paths)[0]
        data = first if os.path.isdir(first) else os.path.dirname(first)
    parser = parsers.get_generation_parser()
    parser.error = _refuse
    words = [os.path.abspath(data), f"--path={paths}", *_as_flags(keywords)]
    cfg = as_config(parsers.parse_args_and_arch(parser, words))
    cfg.generation.no_seed_provided = "seed" not in keywords  # The caller's state is theirs.
    for name in cfg.generation:
        # Later calls may read these again, from another working directory.
        if scope_of(name).reads_files and isinstance(given := cfg.generation[name], str):
            cfg.generation[name] = as_verbatim(map_files(given, os.path.abspath))
    return cfg


def generation_of_call(loaded: Any, keywords: Keywords, scores: bool) -> Any:
    """Return `load`'s generation options, with a call's keywords in their place."""
    _refuse_misplaced(keywords, Where.CALL)
    generation = copy.deepcopy(loaded)
    for name, declared in FIELDS.items():
        # The options that `load` was given for its search mean nothing to scoring.
        if scores and not scope_of(name).covers(Where.SCORING):
            generation[name] = declared.default
    for name, value in keywords.items():
        if name in FIELDS:
            generation[name] = _value(name, value)
        elif name not in LIMITS:
            raise UsageError(f"{name} is not an option of one call: see fairseq-generate --help")
    if names_stock_limit(keywords, keywords):
        generation.length_limit = "fixed"
    generation.score_reference = scores
    if generation.sampling and "nbest" not in keywords:
        generation.nbest = generation.beam
    return generation


def limits_of_call(keywords: Keywords) -> Limits | None:
    limits = Limits(*(_number(name, keywords.get(name), int) for name in LIMITS))
    if any(limit is not None and limit < 1 for limit in limits):
        raise UsageError("batch_size and max_tokens must be greater than 0")
    return limits if any(limits) else None


def _refuse_misplaced(keywords: Keywords, entry: Where) -> None:
    for name in keywords:
        if not (scope := scope_of(name)).covers(entry):
            place = Where.LOAD if scope.covers(Where.LOAD) else scope.among("entry")[0]
            raise UsageError(f"{name} is for {place.words}, and not for {entry.words}")


def _value(name: str, given: Any) -> Any:
    """Check a keyword against its option's type. As with a flag, None and False leave it out."""
    declared, given = FIELDS[name], _switched(name, given)
    kind = interpret_dc_type(declared.type)
    if given is None or given is False:
        return declared.default
    if given is True and (kind is bool or "argparse_const" in declared.metadata):
        return declared.metadata.get("argparse_const", True)
    if kind is bool or given is True:
        raise UsageError(f"{name} cannot be {given!r:.60}")
    if kind in (int, float):
        return _number(name, given, kind)
    text = _as_text(given, ",")
    if hasattr(kind, "__members__") and text not in kind.__members__:
        raise UsageError(f"{name}={given!r:.60} is not one of {', '.join(kind.__members__)}")
    return as_verbatim(text)


def _switched(name: str, given: Any) -> Any:
    """Read True and False as "on" and "off", for an option that has those values."""
    choices = FIELDS[name].metadata.get("choices", ()) if name in FIELDS else ()
    return ("on" if given else "off") if isinstance(given, bool) and "off" in choices else given


def _number(name: str, given: Any, kind: type) -> Any:
    try:
        return None if given is None else kind(str(given))
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise UsageError(f"{name} must be {wanted}, not {given!r:.60}") from None


def _as_flags(keywords: Keywords) -> Iterator[str]:
    for name, given in keywords.items():
        if (value := _switched(name, given)) is True:
            yield flag(name)
        elif value is not None and value is not False:
            yield f"{flag(name)}={_as_text(value, ',')}"


def _as_text(value: Any, separator: str) -> str:
    if isinstance(value, list | tuple):
        return separator.join(_as_text(each, separator) for each in value)
    if isinstance(value, Mapping):
        return separator.join(f"{key}={_as_text(each, separator)}" for key, each in value.items())
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)
