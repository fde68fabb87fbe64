"""Audio is mixed down, resampled and normalized without `sox_effects`, if torchaudio lacks it."""

from typing import Any

import numpy as np
import torch
from fairseq.data.audio import audio_utils
from fairseq.models.speech_to_text import hub_interface

from fairseq_plugin.compat import optional_audio


def apply() -> bool:
    with_sox = audio_utils.convert_waveform

    def convert_waveform(*args: Any, **kwargs: Any) -> tuple[Any, int]:
        convert = with_sox if optional_audio.torchaudio_has("sox_effects") else _without_sox
        return convert(*args, **kwargs)

    audio_utils.convert_waveform = hub_interface.convert_wav = convert_waveform
    return True


def _without_sox(
    waveform: Any,  # [channels, samples], an array or a tensor
    sample_rate: int,
    normalize_volume: bool = False,
    to_mono: bool = False,
    to_sample_rate: int | None = None,
) -> tuple[Any, int]:
    samples = np.asarray(waveform)
    if normalize_volume and samples.any():
        samples = samples / np.abs(samples).max()
    if to_sample_rate not in (None, sample_rate):
        samples = optional_audio.require("soxr").resample(samples.T, sample_rate, to_sample_rate).T
    if to_mono and len(samples) > 1:
        samples = samples.mean(axis=0, keepdims=True)
    converted = torch.from_numpy(samples) if torch.is_tensor(waveform) else samples
    return converted, to_sample_rate or sample_rate
