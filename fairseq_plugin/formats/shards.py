"""The label beside a shard's output, from which `merge` knows what the file holds."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.drafts import draft_of

FORMAT = "fairseq-plugin shard"
VERSION = 1
SUFFIX = ".shard"


class Label(NamedTuple):
    shard: int  # holds the input's lines shard, shard + shards, and so on, counted from 0
    shards: int
    input_lines: int
    settings: dict[str, Any]


def write_label(output: str, label: Label) -> None:
    with draft_of(output + SUFFIX) as draft:
        content = {"format": FORMAT, "version": VERSION, **label._asdict()}
        draft.write_text(json.dumps(content, indent=1) + "\n")


def read_label(output: str) -> Label:
    path = output + SUFFIX
    try:
        content = json.loads(Path(path).read_bytes())
        if (content["format"], content["version"]) == (FORMAT, VERSION):
            shard, shards, lines = (int(content[name]) for name in Label._fields[:3])
            if 0 <= shard < shards:
                return Label(shard, shards, lines, dict(content["settings"]))
            raise ValueError
        cause = f"has format version {content['version']}, and this plugin reads {VERSION}"
    except OSError as error:
        raise UsageError(f"{output} is not a finished shard: {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        cause = "is damaged"
    raise UsageError(f"{path} {cause}")


def digest(path: str | Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            content.update(block)
    return f"sha256:{content.hexdigest()}"


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """The names of the settings that differ."""
    return ", ".join(name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
