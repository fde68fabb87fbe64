"""Finds the pauses in a waveform, where a long recording can be cut without overlap.

A model hears an utterance better alone than beside others. wav2vec 2.0 even normalises over all
that it is given, so one loud speaker makes the next one faint.
"""

import torch
from torch import Tensor
from torch.nn import functional

# A pause is this long, and has this share of the power of the speech on either side (-20 dB).
PAUSE_SECONDS = 0.4
PAUSE_POWER = 0.01
# That speech is looked for within this time, which is thus also the shortest chunk.
SPEECH_SECONDS = 2


def first_pause(samples: Tensor, stride: int, frames_a_second: float) -> int | None:
    """Return the quietest frame of the first pause, if any. A frame is `stride` samples."""
    half, reach = (round(each * frames_a_second) for each in (PAUSE_SECONDS / 2, SPEECH_SECONDS))
    if len(samples) // stride <= 2 * reach:
        return None
    power = samples.float().unfold(0, stride, stride).var(1, correction=0)
    power = functional.avg_pool1d(power[None], 2 * half + 1, 1, half, count_include_pad=False)[0]
    peaks = power.unfold(0, reach + 1, 1).amax(1)  # of each frame and those that follow it
    speech, power = torch.minimum(peaks[:-reach], peaks[reach:]), power[reach:-reach]
    (quiet,) = (power < PAUSE_POWER * speech).nonzero(as_tuple=True)
    if not len(quiet):
        return None
    first = int(quiet[0])
    return reach + first + int(power[first : first + 2 * half + 1].argmin())
