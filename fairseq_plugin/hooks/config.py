"""Turns parsed flags into fairseq's config. fairseq has Hydra do that, which takes seconds."""

import ast
import dataclasses
import inspect
import re
from argparse import ArgumentParser, Namespace
from enum import Enum
from typing import Any

from fairseq import models, registry, tasks
from fairseq.dataclass import FairseqDataclass
from fairseq.dataclass import utils as conversion
from fairseq.dataclass.configs import FairseqConfig
from omegaconf import OmegaConf

from fairseq_plugin.options import without_script_flags

VERBATIM = "fairseq_plugin_verbatim"
GROUPS = "|".join(FairseqConfig.__dataclass_fields__)
REFERENCE = re.compile(rf"\$\{{(?:(?:{GROUPS})\.[\w.]+|(?:oc\.)?env:[^}}]*)\}}")
# A choice of one of these that has no dataclass gets all the flags, as a namespace.
TAKE_ALL_FLAGS = ("task", "model", "optimizer", "lr_scheduler", "criterion")


def install() -> None:
    register = getattr(OmegaConf, "register_new_resolver", None) or OmegaConf.register_resolver
    register(VERBATIM, lambda code: bytes.fromhex(code[1:]).decode(errors="surrogateescape"))


def decodes(parser: ArgumentParser) -> bool:
    """Say whether a parser has the flags of generation."""
    return parser.get_default("ensemble_mode") is not None


def config_of(flags: Namespace) -> Any:
    """Return what fairseq's `convert_namespace_to_omegaconf` would."""
    groups: dict[str, Any] = {"_name": None}
    for name, field in FairseqConfig.__dataclass_fields__.items():
        own = without_script_flags(flags) if name == "generation" else flags
        groups[name] = _group(field.type, own) if _is_group(field.type) else None
    without_dataclass = {}
    for name, (choice, kind, owner) in _choices(flags).items():
        if kind is not None:
            groups[name] = _group(kind, flags) | {"_name": choice}
        elif name in TAKE_ALL_FLAGS and choice:
            groups[name], without_dataclass[name] = None, (choice, owner)
        else:
            groups[name] = choice
    cfg = OmegaConf.create({name: _resolved(group, groups) for name, group in groups.items()})
    with conversion.omegaconf_no_object_check():
        for name, (choice, owner) in without_dataclass.items():
            cfg[name] = Namespace(**vars(flags))
            conversion._set_legacy_defaults(cfg[name], owner)
            cfg[name]._name = choice
    OmegaConf.set_struct(cfg, True)
    return cfg


def _choices(flags: Namespace) -> dict[str, tuple[Any, Any, Any]]:
    """Return, for each registry, the chosen name, its dataclass if it has one, and its class."""
    task, arch = getattr(flags, "task", None), getattr(flags, "arch", None)
    model = models.ARCH_MODEL_REGISTRY.get(arch)
    found = {
        "task": (task, tasks.TASK_DATACLASS_REGISTRY.get(task), tasks.TASK_REGISTRY.get(task)),
        "model": (arch, getattr(model, "__dataclass", None), model),
    }
    for name, known in registry.REGISTRIES.items():
        choice = getattr(flags, name, None)
        found[name] = choice, known["dataclass_registry"].get(choice), known["registry"].get(choice)
    return found


def _is_group(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, FairseqDataclass)


def _group(kind: Any, flags: Namespace) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        default = field.default_factory() if callable(field.default_factory) else field.default
        is_given = hasattr(flags, field.name) and not field.name.startswith("_")
        value = getattr(flags, field.name) if is_given else default
        if isinstance(value, FairseqDataclass):
            values[field.name] = _group(type(value), flags)
        elif isinstance(value, str) and value == default and value.startswith(("${", "???")):
            values[field.name] = value
        else:
            values[field.name] = _typed(value, conversion.interpret_dc_type(field.type))
    return values


def _typed(value: Any, kind: Any) -> Any:
    is_text = kind is str or (inspect.isclass(kind) and issubclass(kind, Enum))
    if isinstance(value, str) and not is_text and not REFERENCE.match(value):
        value = ast.literal_eval(value)
    if isinstance(value, list | tuple):
        return [_typed(each, str) for each in value]
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str):
        return as_verbatim(value)
    return kind(value) if kind in (int, float, bool) and value is not None else value


def as_verbatim(value: str) -> str:
    """Keep OmegaConf from taking a path for a missing value, or for a reference to another key."""
    if "${" in REFERENCE.sub("", value):
        return f"${{{VERBATIM}:x{value.encode(errors='surrogateescape').hex()}}}"
    return "./???" if value == "???" else value


def _resolved(value: Any, groups: dict[str, Any]) -> Any:
    """Replace the defaults that name another key, which may change later, by that key's value."""
    if isinstance(value, dict):
        return {key: _resolved(each, groups) for key, each in value.items()}
    if isinstance(value, str) and (whole := re.fullmatch(r"\$\{(\w+)\.(\w+)\}", value)):
        return _resolved((groups.get(whole[1]) or {}).get(whole[2]), groups)
    return value
