"""A long waveform is cut at its pauses, and elsewhere with overlap. No frame is lost or doubled."""

import pytest
import torch

from fairseq_plugin.speech.acoustic import chunks
from fairseq_plugin.speech.acoustic.acoustic import Geometry

WAV2VEC, RATE, FRAMES_A_SECOND = Geometry(320, 80), 16000, 50


def recording(*parts):
    """Noise, from pairs of seconds and loudness."""
    seeded = torch.Generator().manual_seed(0)
    return torch.cat([gain * torch.randn(round(s * RATE), generator=seeded) for s, gain in parts])


def cut(samples):
    source = chunks.LongInput.measure(lambda: iter(samples.split(7000)))
    frames = WAV2VEC.frames(len(samples))
    framing = chunks.Framing(0, 0, 0, 0).for_long_input(source, frames, FRAMES_A_SECOND)
    return list(chunks.cut(source, WAV2VEC, framing))


def frames_of(samples):
    return samples.unfold(0, sum(WAV2VEC), WAV2VEC.stride)


def test_a_cut_lies_inside_each_pause_and_has_no_overlap():
    found = cut(recording((5, 1), (0.6, 0.001), (7, 0.1), (1, 0), (3, 1)))
    lengths = [len(frames_of(chunk.values)) for chunk in found]
    first, second, _ = (torch.tensor(lengths).cumsum(0) / FRAMES_A_SECOND).tolist()
    assert 5.1 < first < 5.5
    assert 12.7 < second < 13.5
    assert lengths == [len(frames_of(chunk.values)[chunk.kept]) for chunk in found]


@pytest.mark.parametrize(
    "parts",
    [[(45, 1)], [(45, 0)], [(9, 1), (0.2, 0), (35.8, 1)], [(9, 1), (9, 0.01), (27, 1)]],
    ids=["steady", "silent", "a short stop", "a quiet speaker"],
)
def test_without_a_pause_chunks_are_equal_and_overlap(parts):
    lengths = [len(frames_of(chunk.values)) for chunk in cut(recording(*parts))]
    assert lengths == [850, 950, 849]


@pytest.mark.parametrize("seed", range(8))
def test_the_kept_frames_are_those_of_the_whole(seed):
    draws = torch.rand(6, 2, generator=torch.Generator().manual_seed(seed)).tolist()
    samples = recording(*(part for a, b in draws for part in [(30 * a**2, 1), (b, 0.001)]))
    kept = [frames_of(chunk.values)[chunk.kept] for chunk in cut(samples)]
    assert torch.equal(torch.cat(kept), frames_of(samples))
