"""Everything that a job's output depends on, for `--resume` and `merge` to compare."""

import glob
import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from fairseq import utils
from omegaconf import OmegaConf

from fairseq_plugin.formats.shards import digest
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
UNHEEDED = ("resume", "quiet", "results_path", "data", "input_format", "output_format", *WRITTEN)
# These are words, even where a file happens to have the same name.
NAMES = ("--source-lang", "--target-lang", "--gen-subset", "--generator", "--task", "--scoring")
# These change only rounding, so shards may differ in them.
BATCHING = ("--batch-size", "--max-tokens", "--required-batch-size-multiple", "--window-lines")


def describe(cfg: Any, options: GenerationOptions) -> dict[str, Any]:
    """A file stands here by its content, so it may be moved."""
    names = {*NAMES, *(flag(each.name) for each in fields(options) if "choices" in each.metadata)}
    settings = {name: each if name in names else _by_content(each) for name, each in _flags(cfg)}
    settings["--input-format"] = "jsonl" if options.reads_json else "text"
    settings["--output-format"] = "jsonl" if options.writes_json else "text"
    suffix = cfg.checkpoint.checkpoint_suffix
    if suffix or cfg.checkpoint.checkpoint_shard_count > 1:  # fairseq reads other files than these
        stems = (
            glob.escape(path[:-3] + suffix) for path in utils.split_paths(cfg.common_eval.path)
        )
        parts = (part for stem in stems for part in sorted(glob.glob(f"{stem}*.pt")))
        settings["--path"] = list(map(digest, parts))
    subset = () if options.input_file else (cfg.dataset.gen_subset,)
    for folder in utils.split_paths(getattr(cfg.task, "data", None) or ""):
        for path in sorted(Path(folder).glob("*")):
            if _is_data(path, subset, options):
                settings[path.name] = settings.get(path.name, "") + digest(path)
    return json.loads(json.dumps(settings, default=str))


def _flags(cfg: Any) -> Iterator[tuple[str, Any]]:
    groups = {name: _as_dict(cfg[name]) for name in cfg if name != "model"}
    if isinstance(cfg.task, Namespace):  # a task with no dataclass holds every flag there is
        others = {key for name, group in groups.items() if name != "task" for key in group}
        groups["task"] = {key: value for key, value in groups["task"].items() if key not in others}
    for name in (*CHOSEN_KEYS, *WHOLE_GROUPS):
        group = groups.get(name, {})
        for key in CHOSEN_KEYS.get(name, group):
            if key not in UNHEEDED and group.get(key) is not None:
                yield flag(name if key == "_name" else key), group[key]


def _as_dict(group: Any) -> Any:
    if OmegaConf.is_dict(group):
        return OmegaConf.to_container(group, resolve=True, enum_to_str=True)
    return vars(group) if isinstance(group, Namespace) else {"_name": group}


def _by_content(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_by_content, value))
    if isinstance(value, dict):
        return {key: _by_content(each) for key, each in value.items()}
    return _with_digests(value, ":,='\"") if isinstance(value, str) else value


def _with_digests(text: str, separators: str) -> str:
    """For a file, an ensemble, a list of named files, or files in `--model-overrides`."""
    if os.path.isfile(text.strip()) and not is_stream(text.strip()):
        return digest(text.strip())
    if not separators:
        return text
    parts = text.split(separators[0], 1 if separators[0] == "=" else -1)
    return separators[0].join(_with_digests(part, separators[1:]) for part in parts)


def _is_data(path: Path, subset: tuple[str, ...], options: GenerationOptions) -> bool:
    """Dictionaries and the subset, but not an output that lies among them."""
    written = (os.path.realpath(each) for name in WRITTEN if (each := getattr(options, name)))
    if not path.is_file() or str(path.resolve()).startswith(tuple(written)):
        return False
    if path.name.startswith("dict") or path.suffix == ".yaml":
        return True
    is_raw = re.fullmatch(r".*\.([^.]+)-([^.]+)\.(\1|\2)", path.name)
    return path.name.startswith(subset) and bool(is_raw or path.suffix in (".bin", ".idx", ".tsv"))
