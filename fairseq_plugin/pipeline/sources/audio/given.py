"""The paths and arrays that Python code hands to `transcribe`."""

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.pipeline.sources.audio.corpora import AudioCorpus
from fairseq_plugin.pipeline.sources.audio.front_end import FrontEnd
from fairseq_plugin.speech.audio import folders as audio_folders
from fairseq_plugin.speech.audio.reader import Blocks

MOST_CHANNELS = 64


class Samples(NamedTuple):
    values: np.ndarray  # `[samples, channels]`
    rate: int


class GivenAudio(AudioCorpus):
    """A caller's recordings. They are keyed by number, since two files may have the same name."""

    keeps_going = True

    def __init__(
        self, loaded: LoadedModels, front_end: FrontEnd, audio: Any, sample_rate: int | None
    ):
        super().__init__(loaded, front_end, converts=True)
        found: list[tuple[Any, Any]] = []
        for each in _listed(audio):
            if isinstance(each, str | os.PathLike):
                found += sorted(audio_folders.clips(os.fsdecode(each)).items())
            else:
                values, rate = each if _is_pair(each) else (each, sample_rate)
                found.append((len(found), _samples(values, rate, f"utterance {len(found)}")))
        self.numbers = {str(number): number for number in range(len(found))}
        self.ids = {key: found[number][0] for key, number in self.numbers.items()}
        self.entries = {key: found[number][1] for key, number in self.numbers.items()}

    def _blocks(self, entry: Any, owner: str) -> Blocks:
        if isinstance(entry, Samples):
            return self.reader.blocks_of_array(*entry, owner)
        return super()._blocks(entry, owner)


def _listed(audio: Any) -> Iterable[Any]:
    is_one = isinstance(audio, str | bytes | Mapping | np.ndarray | torch.Tensor) or _is_pair(audio)
    return audio if isinstance(audio, Iterable) and not is_one else [audio]


def _is_pair(value: Any) -> bool:
    is_two = isinstance(value, tuple | list) and len(value) == 2
    return is_two and isinstance(value[1], numbers.Real)


def _samples(values: Any, rate: Any, owner: str) -> Samples:
    """Take soundfile's `[samples, channels]`, torchaudio's `[channels, samples]`, or mono."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    if not isinstance(values, np.ndarray):
        raise UsageError(f"{owner} is a {type(values).__name__}, not a path or an array")
    if rate is None:
        raise UsageError(f"{owner} needs its rate: pass (array, rate), or sample_rate=")
    if not isinstance(rate, numbers.Real) or not float(rate).is_integer():
        raise UsageError(f"{owner}: {rate!r} is not a whole number of Hz")
    if values.dtype.kind != "f" and values.dtype not in (np.int16, np.int32):
        raise UsageError(f"{owner} holds {values.dtype}: audio is floats, int16 or int32")
    shaped = values.reshape(-1, 1) if values.ndim == 1 or not values.size else values
    shaped = shaped.T if shaped.ndim == 2 and 0 < len(shaped) < shaped.shape[1] else shaped
    if shaped.ndim != 2 or shaped.shape[1] > MOST_CHANNELS:
        shape = " x ".join(map(str, values.shape)) or "one number"
        raise UsageError(f"{owner} is {shape}, not samples by up to {MOST_CHANNELS} channels")
    return Samples(shaped, round(float(rate)))
