"""Audio files and pipes as their users' tools write them."""

import io
import os
import threading

import numpy as np
import pytest
import soundfile
import soxr

from fairseq_plugin.errors import UsageError
from fairseq_plugin.speech.audio import files as audio_files
from fairseq_plugin.speech.audio import folders as audio_folders
from fairseq_plugin.speech.audio.reader import AudioReader, Clip, SizeError


def tone(rate, seconds=2):
    times = np.arange(rate * seconds) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 300 * times) * times)).astype(np.float32)


def encoded(kind, samples=None, rate=16000, **how):
    file = io.BytesIO()
    soundfile.write(file, tone(rate) if samples is None else samples, rate, format=kind, **how)
    return file.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_files, "BLOCK", 5000)

    def read_bytes(data, piped=False, converts=False, **segment):
        (path := tmp_path / "audio").write_bytes(data)
        clip = Clip(f"cat {path} |" if piped else str(path), piped, **segment)
        return AudioReader(16000, converts).read(clip, "u")

    return read_bytes


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_blocks_are_converted_as_the_whole_would_be(read, kind, caplog):
    data = encoded(kind, np.stack([tone(44100), 0.5 * tone(44100)], 1), 44100)
    whole = soxr.resample(soundfile.read(io.BytesIO(data))[0].mean(1), 44100, 16000)
    np.testing.assert_allclose(read(data, converts=True), whole, atol=1e-5)
    assert np.abs(whole - 0.75 * tone(16000))[500:-500].max() < 0.05
    assert caplog.text.count("converted to mono at 16000 Hz: u has 2 channel(s) at 44100") == 1
    with pytest.raises(UsageError, match=r"44100 Hz.*--convert-audio"):
        read(data)


def with_length(kind, samples):
    """The audio of two seconds, under the header of another length."""
    data, other = bytearray(encoded(kind)), encoded(kind, np.zeros(samples))
    if kind == "FLAC":
        data[22:26] = samples.to_bytes(4, "big")
    else:
        header = len(other) - 2 * samples
        data[:header] = other[:header]
    return bytes(data)


@pytest.mark.parametrize("estimate", [0, 20000, 50000])
@pytest.mark.parametrize("kind", ["WAV", "FLAC", "AIFF", "AU"])
def test_a_pipe_is_read_to_its_end_whatever_its_header_says(read, kind, estimate):
    whole, data = read(encoded(kind)), with_length(kind, estimate)
    assert len(whole) == 32000
    np.testing.assert_array_equal(read(data, piped=True), whole)
    np.testing.assert_array_equal(read(data, piped=True, start=1.5, end=1.75), whole[24000:28000])
    with pytest.raises(SizeError, match=r"ends at 2\.00 s"):
        read(data, piped=True, start=1, end=3)


@pytest.mark.parametrize("total", [0, 36, 2**32 - 1])
def test_a_saved_stream_whose_header_says_0(read, total):
    data = bytearray(with_length("WAV", 0))
    data[4:8] = total.to_bytes(4, "little")
    np.testing.assert_array_equal(read(data), read(encoded("WAV")))


def test_tags_after_a_piped_files_samples_are_not_audio(read):
    data = bytearray(encoded("WAV") + b"LIST\x04\0\0\0INFO")
    data[4:8] = (len(data) - 8).to_bytes(4, "little")
    assert len(read(data, piped=True)) == 32000


def test_a_named_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[with_length("WAV", 9)], daemon=True).start()
    blocks = AudioReader(16000).blocks(Clip(str(path)), "u")
    assert [sum(map(len, blocks())) for _ in range(2)] == [32000, 32000]


def test_an_mp3_that_states_no_length_is_read_to_its_end(read):
    """Its loud start makes any guess from the first frame's size too low."""
    samples = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 8000), np.zeros(80000)])
    data = encoded("MP3", samples, bitrate_mode="VARIABLE", compression_level=0)
    data = data[data.index(data[:2], 100) :]  # without the frame that holds the length
    assert soundfile.info(io.BytesIO(data)).frames < len(samples) <= len(read(data))
    assert len(read(data, start=5, end=5.5)) == 8000


def test_an_mp3s_tags_are_skipped(read):
    data, cover = encoded("MP3"), b"ID3\3\0\0\0\x08\0\0" + b"\xff" * 2**17
    np.testing.assert_array_equal(read(cover + bytes(50) + data + b"TAG" + bytes(125)), read(data))


NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 64000)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_file_that_is_cut_short_is_damaged(read, kind):
    data = encoded(kind, NOISE)
    for size in (3, 30, len(data) * 2 // 3):
        with pytest.raises(UsageError, match=r"^u: .* is damaged"):
            read(data[:size])


@pytest.mark.parametrize("kind", ["MP3", "OGG"])
def test_joined_files_do_not_lose_their_later_parts_in_silence(read, kind):
    with pytest.raises(UsageError, match="joined"):
        read(encoded(kind, NOISE) + encoded(kind, NOISE))


def test_other_faults(read):
    with pytest.raises(UsageError, match="is empty"):
        read(b"")
    with pytest.raises(UsageError, match="a rate of 1 Hz"):
        read(encoded("WAV", NOISE, rate=1), converts=True)


def test_keys_are_paths_without_extensions(tmp_path):
    names = ["b.WAV", "a/c d.v2.mp3", "a/._c.mp3", ".git/e.wav", "notes.txt", "f\n\udcff.ogg"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert sorted(audio_folders.clips(str(tmp_path))) == ["a/c d.v2", "b", r"f\x0a\xff"]
    assert list(audio_folders.clips(str(tmp_path / names[1]))) == ["c d.v2"]
    (tmp_path / "b.flac").touch()
    with pytest.raises(UsageError, match="would both have the key b"):
        audio_folders.clips(str(tmp_path))
