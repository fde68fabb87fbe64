import sys

import numpy as np
import pytest
import torch
from fairseq.data.audio import audio_utils

from fairseq_plugin.compat import audio_reading, optional_audio
from fairseq_plugin.errors import UsageError

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("soxr")
pytest.importorskip("kaldi_native_fbank")


@pytest.fixture(autouse=True)
def no_torchaudio(monkeypatch):
    for module in ("torchaudio", "torchaudio.sox_effects", "torchaudio.compliance.kaldi"):
        monkeypatch.setitem(sys.modules, module, None)
    optional_audio.torchaudio_has.cache_clear()
    yield
    optional_audio.torchaudio_has.cache_clear()


def tone(rate):
    return np.sin(2 * np.pi * 1000 * np.arange(rate) / rate).astype(np.float32)


@pytest.fixture
def stereo_file(tmp_path):
    path = str(tmp_path / "tone.wav")
    soundfile.write(path, np.stack([0.5 * tone(16000), 0.1 * tone(16000)], axis=1), 16000)
    return path


def test_audio_is_mixed_down_and_resampled(stereo_file):
    waveform, rate = audio_utils.get_waveform(stereo_file, output_sample_rate=8000)
    assert (waveform.shape, rate) == ((1, 8000), 8000)
    np.testing.assert_allclose(waveform[0, 100:-100], 0.3 * tone(8000)[100:-100], atol=1e-3)


def test_volume_is_normalized_and_a_tensor_stays_one():
    waveform, _ = audio_utils.convert_waveform(torch.tensor([[0.25, -0.5]]), 8000, True)
    torch.testing.assert_close(waveform, torch.tensor([[0.5, -1.0]]))


def test_filterbank_features_find_a_tone_and_have_no_dither(stereo_file):
    features = audio_utils.get_fbank(stereo_file)
    assert (features.shape, features.dtype) == ((98, 80), np.float32)
    low, pitch, high = 1127 * np.log1p(np.array([20, 1000, 8000]) / 700)
    assert set(features.argmax(axis=1)) == {round((pitch - low) / (high - low) * 81) - 1}
    np.testing.assert_array_equal(features, audio_utils.get_fbank(stereo_file))


@pytest.mark.parametrize("missing", ["soundfile", "kaldi_native_fbank"])
def test_without_the_extra_the_error_says_what_to_install(stereo_file, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(audio_utils, "get_waveform", audio_utils.get_waveform)  # undone afterwards
    audio_reading.apply()
    with pytest.raises(UsageError, match="pip install soundfile soxr kaldi-native-fbank"):
        audio_utils.get_fbank(stereo_file)
