"""Reads the tables of a Kaldi data folder."""

import math
import os

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lines import numbered_lines, place
from fairseq_plugin.speech.audio.reader import Clip

TABLES = ("wav.scp", "segments", "feats.scp", "cmvn.scp", "utt2spk", "text")


def is_data_folder(path: str) -> bool:
    return any(os.path.lexists(os.path.join(path, name)) for name in ("wav.scp", "feats.scp"))


class DataFolder:
    def __init__(self, path: str, allow_pipes: bool):
        self.path = path
        self.allow_pipes = allow_pipes

    def has(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self.path, name))

    def table(self, name: str, may_be_empty: bool = False) -> dict[str, str]:
        """Map each line's key to the rest of the line."""
        path = os.path.join(self.path, name)
        table: dict[str, str] = {}
        for number, line in numbered_lines(path):
            if not line.strip():
                continue
            key, *rest = line.strip().split(maxsplit=1)
            if "\r" in line.strip():
                raise UsageError(f"{place(path, number)}: lines end in CR; save them with LF")
            if not key.isprintable() or "\0" in line:
                raise UsageError(f"{place(path, number)}: {key[:60]!r} has a control character")
            if key in table:
                raise UsageError(f"{place(path, number)}: the key {key} is repeated")
            if not (rest or may_be_empty):
                raise UsageError(f"{place(path, number)}: {key} has nothing after it")
            table[key] = "".join(rest)
        return table

    def matrices(self, name: str) -> dict[str, str]:
        table = self.table(name)
        for key, location in table.items():
            if location.endswith("|"):
                raise UsageError(f"{name}: {key} is a command; write it out with copy-feats first")
        return table

    def clips(self) -> dict[str, Clip]:
        recordings = {
            key: Clip(source, is_command=source.endswith("|"))
            for key, source in self.table("wav.scp").items()
        }
        for key, clip in recordings.items():
            if clip.is_command and not self.allow_pipes:
                raise UsageError(
                    f"wav.scp: {key} is a command, which only --allow-pipes runs: {clip.source}"
                )
        if not self.has("segments"):
            return recordings
        segments = self.table("segments")
        return {key: _segment(key, line, recordings) for key, line in segments.items()}


def _segment(key: str, line: str, recordings: dict[str, Clip]) -> Clip:
    recording, *numbers = line.split()
    try:
        start, end = map(float, numbers[:2])
        (channel,) = [int(each) for each in numbers[2:]] or [None]  # type: ignore[list-item]
    except ValueError:
        raise UsageError(
            f"segments: {key} needs a recording, a start and an end in seconds, not {line!r}"
        ) from None
    if not (0 <= start < math.inf and (end == -1 or start < end < math.inf)):
        raise UsageError(f"segments: {key} cannot run from {start:g} s to {end:g} s")
    if recording not in recordings:
        raise UsageError(f"segments: {key} is in the recording {recording}, which wav.scp lacks")
    return recordings[recording]._replace(
        start=start, end=None if end == -1 else end, channel=channel
    )
