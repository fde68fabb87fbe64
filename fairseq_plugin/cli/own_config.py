"""Lets a user's Hydra config hold only the keys that it changes.

Hydra would take such a file for the whole config, and Hydra 1.0 lets its `defaults` replace its own
values. So its keys become overrides of our defaults.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fairseq_plugin.errors import as_usage_error
from fairseq_plugin.formats.configs import ConfigLoader

ALWAYS_APPLIED = ("config", "generate", "_self_")  # whether or not `defaults` lists them


def read(words: list[str]) -> tuple[list[str], list[Path]]:
    """Return Hydra's arguments, and the configs that they may make it read.

    A config's keys take the place of its name.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-name", "-cn", default="")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp")
    named, others = parser.parse_known_args(words)
    if not (folder := named.config_dir or named.config_path):
        return words, []
    files = [path for depth in range(3) for path in Path(folder).glob("*/" * depth + "*.y*ml")]
    if not (path := _find(folder, named.config_name)):
        return words, files
    keys = _read(path, folder)
    given = {word.lstrip("+~").partition("=")[0] for word in others}
    overrides = [f"{key}={value}" for key, value in keys.items() if key not in given]
    # Hydra wants all of its overrides side by side.
    first = next((n for n, word in enumerate(others) if "=" in word), len(others))
    return ["--config-dir", folder, *others[:first], *overrides, *others[first:]], [path, *files]


def _find(folder: str, name: str) -> Path | None:
    paths = (Path(folder, name + suffix) for suffix in (".yaml", ".yml", ""))
    return next(filter(Path.is_file, paths), None)


def _read(path: Path, folder: str) -> dict[str, str]:
    """Return a config's keys, over those of the configs and the choices in its `defaults`."""
    keys: dict[str, str] = {}
    with as_usage_error(f"cannot read {path}"):
        config = dict(yaml.load(path.read_bytes(), ConfigLoader) or {})
        for each in config.pop("defaults", []):
            if isinstance(each, dict):
                keys |= {k.removeprefix("override "): name or "null" for k, name in each.items()}
            elif (other := _find(folder, each)) and other != path:
                keys |= _read(other, folder)
            elif each not in ALWAYS_APPLIED:
                raise ValueError(f"its defaults name {each}, which is not in {folder}")
        own = list(_keys(config))
        for key, count in Counter(key for key, _ in own).items():
            if count > 1:  # once in its group, and once with a dot
                raise ValueError(f"it repeats the key {key}")
        return keys | dict(own)


def _keys(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if key == "_name" or (not prefix and isinstance(value, str)):  # it chooses, as `bpe=gpt2`
            yield prefix.rstrip(".") or key, value
        elif isinstance(value, dict) and (not prefix or prefix.startswith("hydra.")):
            yield from _keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _written(value)


def _written(value: Any) -> str:
    """Write a value in the grammar of Hydra's overrides."""
    if isinstance(value, dict):  # only `shortlist` takes one, and it takes NAME=FILE too
        value = [f"{key}={each}" for key, each in value.items()]
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'") + "'"
    return "null" if value is None else str(value)
