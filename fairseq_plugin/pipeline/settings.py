"""All that a job's output depends on: its flags, and the files that they name.

`--resume`, `merge` and torchrun's ranks compare it, and no output may replace one of its files.
"""

import argparse
import dataclasses
import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fairseq import registry, tasks, utils
from fairseq.dataclass.configs import FairseqConfig
from omegaconf import OmegaConf

from fairseq_plugin.formats.settings import Settings, digest
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.fields import flag
from fairseq_plugin.options.job import WRITTEN

# Every key of these groups counts, so a new option needs no entry here.
WHOLE_GROUPS = ("generation", "common_eval", "task", "tokenizer", "bpe", "scoring")
CHOSEN_KEYS = {
    "common": ("seed", "fp16", "bf16"),
    "checkpoint": ("checkpoint_suffix", "checkpoint_shard_count"),
    "dataset": (
        *("gen_subset", "dataset_impl", "skip_invalid_size_inputs_valid_test"),
        *("batch_size", "max_tokens", "required_batch_size_multiple"),
    ),
}
NOT_COMPARED = (
    *("resume", "quiet", "results_path", "data", "input_format", "output_format", "wspecifier"),
    *WRITTEN,
)
# These are words, even where a file happens to have the same name.
NAMES = (
    *("--source-lang", "--target-lang", "--gen-subset", "--generator", "--task", "--scoring"),
    *("--langs", "--lang-pairs", "--labels", "--bpe", "--tokenizer", "--post-process"),
)


def describe(cfg: Any) -> Settings:
    """Describe the job. A file stands there by its content, so it may be moved."""
    options, values, at_default = GenerationOptions.read(cfg.generation), {}, []
    for name, value, default in _flags(cfg):
        values[name] = value if _is_word(name) else map_files(value, digest)
        if _as_json(values[name]) == _as_json(default):
            at_default.append(name)
    values["--input-format"] = "jsonl" if options.reads_json else "text"
    values["--output-format"] = "jsonl" if options.writes_json else "text"
    if options.writes_ctm:
        values["--output-format"] = "ctm"
    if parts := _checkpoint_parts(cfg):
        values["--path"] = list(map(digest, parts))
    written = tuple(os.path.realpath(each) for name in WRITTEN if (each := getattr(options, name)))
    for path in _data_files(cfg, "*", "dict*"):
        if not str(path.resolve()).startswith(written):  # an output may lie among them
            values[path.name] = values.get(path.name, "") + digest(path)
    return Settings(_as_json(values), at_default)


def input_files(cfg: Any) -> Iterator[tuple[str, str]]:
    """Yield the flag and the path of each file that the job's flags make it read."""
    for name, value, _ in _flags(cfg):
        if not _is_word(name):
            yield from ((name, path) for path in named_files(value))
    options = GenerationOptions.read(cfg.generation)
    if "-" in (options.input_file, *options.reference_files):
        yield "standard input", "-"
    if interactive := cfg.get("interactive"):
        yield from [("--input", interactive.input)] * (interactive.buffer_size > 0)
    yield from (("--path", path) for path in _checkpoint_parts(cfg))
    for pattern in ("*", "*/*"):  # each factor has a folder of its own
        yield from (("the data's", str(path)) for path in _data_files(cfg, pattern, "dict*.txt"))


def piped_flag(cfg: Any) -> str | None:
    """Return a flag that names a stream, whose content `describe` cannot record."""
    given = [(name, value) for name, value, _ in _flags(cfg) if not _is_word(name)]
    for name, value in [*given, ("the data", getattr(cfg.task, "data", None))]:
        for each in map(str, value if isinstance(value, list) else [value]):
            paths = [each, *re.split("[:,=]", each)]
            if any(is_stream(path) and path != os.devnull for path in paths):
                return name
    return None


def named_files(value: Any, folder: str | Path = "") -> list[str]:
    """Return the files that a value names, from the working directory or from `folder`."""
    if folder and isinstance(value, dict):
        return [path for each in value.values() for path in named_files(each, folder)]
    found: list[str] = []
    map_files(value, lambda path: found.append(path) or path)  # type: ignore[func-returns-value]
    return found + (
        named_files(os.path.join(folder, value)) if folder and type(value) is str else []
    )


def _flags(cfg: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each flag that is set, with its value and its default."""
    groups = {name: _as_dict(cfg[name]) for name in cfg if name != "model"}
    if isinstance(cfg.task, argparse.Namespace):  # a task with no dataclass holds every flag
        others = {key for name, group in groups.items() if name != "task" for key in group}
        groups["task"] = {key: value for key, value in groups["task"].items() if key not in others}
    for name in (*CHOSEN_KEYS, *WHOLE_GROUPS):
        group = groups.get(name, {})
        defaults = _defaults(name, group.get("_name"))
        for key in CHOSEN_KEYS.get(name, group):
            if key not in NOT_COMPARED and group.get(key) is not None:
                yield flag(name if key == "_name" else key), group[key], defaults.get(key, False)


def _defaults(group: str, name: Any) -> dict[str, Any]:
    if (
        group == "task"
        and name in tasks.TASK_REGISTRY.keys() - tasks.TASK_DATACLASS_REGISTRY.keys()
    ):
        parser = argparse.ArgumentParser()
        tasks.TASK_REGISTRY[name].add_args(parser)
        return {action.dest: action.default for action in parser._actions}
    if group == "task":
        kind = tasks.TASK_DATACLASS_REGISTRY.get(name)
    elif group in registry.REGISTRIES:
        kind = registry.REGISTRIES[group]["dataclass_registry"].get(name)
    else:
        kind = FairseqConfig.__dataclass_fields__[group].type
    return vars(kind()) if kind else {}


def _is_word(name: str) -> bool:
    field = GenerationOptions.__dataclass_fields__.get(name[2:].replace("-", "_"))
    return name in NAMES or (isinstance(field, dataclasses.Field) and "choices" in field.metadata)


def _as_dict(group: Any) -> Any:
    if OmegaConf.is_dict(group):
        return OmegaConf.to_container(group, resolve=True, enum_to_str=True)
    return vars(group) if isinstance(group, argparse.Namespace) else {"_name": group}


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def map_files(value: Any, change: Callable[[str], str], separators: str = ":,='\"") -> Any:
    """Change each file's name: alone, in an ensemble, in a list, or in `--model-overrides`."""
    if isinstance(value, list | tuple):
        return [map_files(each, change) for each in value]
    if isinstance(value, dict):
        return {key: map_files(each, change) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    for path in (value, value.strip()):
        if os.path.isfile(path) and not is_stream(path):
            return change(path)
    if not separators:
        return value
    parts = value.split(separators[0], 1 if separators[0] == "=" else -1)
    return separators[0].join(map_files(part, change, separators[1:]) for part in parts)


def _checkpoint_parts(cfg: Any) -> list[str]:
    """Return the files that fairseq reads in place of `--path`, under a suffix or in shards."""
    suffix = cfg.checkpoint.checkpoint_suffix
    if not (suffix or cfg.checkpoint.checkpoint_shard_count > 1):
        return []
    paths = utils.split_paths(cfg.common_eval.path or "")
    stems = (glob.escape(path[:-3] + suffix) for path in paths)
    return [part for stem in stems for part in sorted(glob.glob(f"{stem}*.pt"))]


def _data_files(cfg: Any, pattern: str, dictionaries: str) -> Iterator[Path]:
    """Yield the data folders' dictionaries, configs and the files of the subset."""
    subset = () if cfg.generation.input_file else (cfg.dataset.gen_subset,)
    for folder in utils.split_paths(getattr(cfg.task, "data", None) or ""):
        for path in sorted(Path(folder).glob(pattern)) if folder else ():
            is_raw = re.fullmatch(r".*\.([^.]+)-([^.]+)\.(\1|\2)", path.name)
            is_data = bool(is_raw) or path.suffix in (".bin", ".idx", ".tsv")
            is_shared = path.match(dictionaries) or path.suffix == ".yaml"
            if (is_shared or (is_data and path.name.startswith(subset))) and path.is_file():
                yield path
