"""Finds the audio files in a folder, and gives each its key."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from fairseq_plugin.errors import UsageError
from fairseq_plugin.speech.audio.headers import FILE_START
from fairseq_plugin.speech.audio.reader import Clip

READABLE = re.compile(
    r"\.(wave?|flac|mp[23]|mpga|og[ga]|opus|aif[fc]?|au|snd|sph|nist|caf|w64|rf64|bwf|voc|avr|paf"
    r"|pvf|8?svx|sd[2s]|sf|ircam|wve|mp[1a]|xi)$",
    re.IGNORECASE,
)
# libsndfile cannot decode these. They are listed, so that each fails by name and is not lost.
UNREADABLE = re.compile(
    r"\.(aac|m4[abprv]|mp4|mov|web[am]|mk[av]|avi|wm[av]|asf|flv|ogv|mpe?g|m2?ts|3g(pp?|a|2)|amr"
    r"|awb|r[am]|vob|mxf|aax?|qcp|silk"
    r"|e?ac3|dts|ape|wv[12]?|shn|tta|mpc|spx|gsm|ds[s2f]|dff|alac|raw|pcm|[au]law|vox)$",
    re.IGNORECASE,
)
OTHER_START = re.compile(rb"OggS|ID3[\x02-\x04]|NIST_1A|....ftyp|\x1aE\xdf\xa3", re.DOTALL)


def holds_audio(path: str) -> bool:
    if os.path.isdir(path):
        return next(_audio_under(path), None) is not None
    return _is_audio(path) or (os.path.exists(path) and Path(path).is_fifo())


def clips(path: str, keeps_spaces: bool = True) -> dict[str, Clip]:
    """Key a folder's files by their paths in it, or one file by its name, without extensions."""
    if path == "-":
        return {"stdin": Clip(path)}
    if not os.path.exists(path):
        raise UsageError(f"there is no audio file or data folder at {path}")
    if not os.path.isdir(path):
        return {_key(os.path.basename(path), keeps_spaces): Clip(path)}
    found: dict[str, Clip] = {}
    for file in sorted(_audio_under(path), key=lambda name: not READABLE.search(name)):
        key = _key(os.path.relpath(file, path), keeps_spaces)
        if key in found and not READABLE.search(file):  # as a video beside its own sound is
            key += os.path.splitext(file)[1]
        if key in found:
            both = f"{found[key].source} and {file}"
            raise UsageError(f"{both} would both have the key {key}: move or rename one")
        found[key] = Clip(file)
    if not found:
        raise UsageError(f"{path} has no audio file, and no wav.scp or feats.scp")
    return found


def without_spaces(key: str) -> str:
    """Return the key as Kaldi's tables and CTM can hold it."""
    return re.sub(r"\s", "_", key)


def _key(name: str, keeps_spaces: bool) -> str:
    """Escape the bytes of a name that is not UTF-8, and line breaks, so that it can be written."""
    key = os.fsencode(os.path.splitext(name)[0]).decode(errors="backslashreplace")
    key = key.translate({code: f"\\x{code:02x}" for code in range(32)})
    return key if keeps_spaces else without_spaces(key)


def _is_audio(name: str) -> bool:
    if os.path.splitext(name)[1] or not (os.path.isfile(name) and os.access(name, os.R_OK)):
        return bool(READABLE.search(name) or UNREADABLE.search(name))
    with open(name, "rb") as file:  # Downloads and uploads often have no extension.
        start = file.read(16)
    return bool(FILE_START.match(start) or OTHER_START.match(start))


def _audio_under(folder: str) -> Iterator[str]:
    """Follow links, but not in circles. Skip hidden names, such as macOS's `._talk.wav`."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = os.path.realpath(parent) not in seen
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        names = (name for name in sorted(files) if is_new and not name.startswith("."))
        yield from filter(_is_audio, (os.path.join(parent, name) for name in names))
