"""The settings of a job, as `.resume` and `.shard` files record them."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

# These change at most the rounding, or say how the output is scored. They make no other job.
INCIDENTAL = re.compile(
    r"--(batch-size|max-tokens|required-batch-size-multiple|window-lines|search-workers"
    r"|engine|no-cuda-graph|no-beamable-mm"
    r"|scoring|pad|eos|unk|ter|chrf.*|sacrebleu.*|wer-.*)|the device|the number of ranks"
)
# Version 1 does not say which values were defaults. These are its defaults that have changed since.
DEFAULTS_OF_VERSION_1 = {"--max-len-a": 0, "--max-len-b": 200}
RECORDINGS = "the recordings"  # a digest of a shard's own audio
SAMPLE_BYTES = 2**13
# Earlier releases did not record these, so their jobs match any value.
SINCE_VERSION_3 = ("--length-limit", RECORDINGS)


class Settings(NamedTuple):
    values: dict[str, Any]  # by flag; a file's digest stands for its name
    at_default: Collection[str] = ()  # the flags whose values are their defaults

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Settings":
        """Read them from a file of any version."""
        values = dict(content["settings"])
        if values.get("--task") == "text_translation":  # an earlier name, for the same results
            values["--task"] = "translation"
        known = [name for name, value in DEFAULTS_OF_VERSION_1.items() if values.get(name) == value]
        at_default = {*content.get("at_default", known), *SINCE_VERSION_3 - values.keys()}
        return cls(values, at_default).essential()

    def as_json(self) -> dict[str, Any]:
        return {"settings": self.values, "at_default": sorted(self.at_default)}

    def with_values(self, more: dict[str, Any]) -> "Settings":
        return self._replace(values=self.values | more)

    def essential(self) -> "Settings":
        """Return those on which the output depends."""
        values = {
            name: each for name, each in self.values.items() if not INCIDENTAL.fullmatch(name)
        }
        return Settings(values, {*self.at_default} - (self.values.keys() - values.keys()))

    def differences(self, other: "Settings") -> str:
        """Name the settings that differ.

        An option that only one side knows comes from a later release. It counts only if it is set.
        Nor does one count that both sides leave at its default, which a release may have changed.
        """
        ours, theirs = self.values, other.values
        unset = {*self.at_default, *other.at_default} - (ours.keys() & theirs.keys())
        unset |= {*self.at_default} & {*other.at_default}
        names = (name for name in ours | theirs if name not in unset)
        return ", ".join(name for name in names if ours.get(name) != theirs.get(name))


def sampled_digest(paths: Iterable[str]) -> str:
    """Digest the start, the middle and the end of each file, where all would take too long."""
    content = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            for start in (0, size // 2, max(0, size - SAMPLE_BYTES)):
                content.update(os.pread(file.fileno(), SAMPLE_BYTES, start))
    return f"sha256:{content.hexdigest()}"


def digest(path: str | Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            content.update(block)
    return f"sha256:{content.hexdigest()}"
