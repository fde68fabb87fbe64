"""Which items a shard holds, and the label beside its output that tells `merge` so."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.atomic import atomic_write
from fairseq_plugin.formats.settings import Settings

FORMAT = "fairseq-plugin shard"
VERSION = 2
SUFFIX = ".shard"

# Strided shards need no count of the input. Blocks of sorted keys concatenate in Kaldi's order.
Layout = Literal["strided", "blocks"]


class Shard(NamedTuple):
    number: int = 0
    of: int = 1

    def positions(self, layout: Layout, size: int) -> range:
        """Return the positions, from 0, of this shard's items among `size` of them."""
        if layout == "strided":
            return range(self.number, size, self.of)
        return range(size * self.number // self.of, size * (self.number + 1) // self.of)


class Label(NamedTuple):
    shard: Shard
    layout: Layout
    input_lines: int  # of the whole job
    output_lines: int  # of this shard
    settings: Settings


def write_label(output: str, label: Label) -> None:
    content = {"format": FORMAT, "version": VERSION, **label._asdict(), **label.settings.as_json()}
    content |= {"shard": label.shard.number, "shards": label.shard.of}
    with atomic_write(output + SUFFIX) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n")
        shutil.copymode(output, draft)  # whoever may read the shard may merge it


def read_label(output: str) -> Label:
    path = output + SUFFIX
    try:
        content = json.loads(Path(path).read_bytes())
        if content["format"] == FORMAT and content["version"] in (1, VERSION):
            shard, size = (
                Shard(int(content["shard"]), int(content["shards"])),
                content["input_lines"],
            )
            layout = content.get("layout", "strided")
            if not 0 <= shard.number < shard.of or layout not in ("strided", "blocks"):
                raise ValueError
            lines = int(content.get("output_lines", len(shard.positions(layout, size))))
            return Label(shard, layout, size, lines, Settings.from_json(content))
        cause = f"has format version {content['version']}, and this plugin reads 1 and {VERSION}"
    except OSError as error:
        raise UsageError(f"{output} is not a finished shard: {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        cause = "is damaged"
    raise UsageError(f"{path} {cause}")


def has_label(output: str) -> bool:
    """Return whether a label lies beside `output`, and not someone's own file of that name."""
    if os.path.isfile(output + SUFFIX):
        with contextlib.suppress(OSError), open(output + SUFFIX, "rb") as file:
            return f'"format": "{FORMAT}"'.encode() in file.read(100)
    return False
