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

    def read_bytes(data, piped=False, converts=False, name="audio", **segment):
        (path := tmp_path / name).write_bytes(data)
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


NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 64000)
COVER = b"ID3\3\0\0\0\x08\0\0" + np.random.default_rng(0).bytes(2**17)
AROUND_AN_MP3 = {
    "stray bytes": (b"junk", b""),
    "a cover": (COVER, b"TAG" + bytes(125)),
    "a padded cover": (COVER + bytes(50), b""),
    "a footer": (b"ID3\4\0\x10\0\0\0\x20" + bytes(32) + b"3DI\4\0\x10\0\0\0\x20", b""),
    "zeros": (b"", bytes(20000)),
    "lyrics": (b"", b"LYRICSBEGIN" + b"la " * 3000 + b"LYRICS200"),
    "an appended tag": (b"", COVER),
}


def without_length(samples):
    """An MP3 whose loud start makes any guess from its first frame's size too low."""
    data = encoded("MP3", samples, bitrate_mode="VARIABLE", compression_level=0)
    return data[data.index(data[:2], 100) :]


def test_an_mp3_that_states_no_length_is_read_to_its_end(read):
    data = without_length(samples := np.concatenate([NOISE[:8000], np.zeros(80000)]))
    assert soundfile.info(io.BytesIO(data)).frames < len(samples) <= len(read(data))
    assert len(read(data, start=5, end=5.5)) == 8000
    assert len(read(data[301:], name="cut in mid-frame.mp3")) == len(read(data)) - 2 * 576


@pytest.mark.parametrize("states_length", [True, False])
@pytest.mark.parametrize("case", AROUND_AN_MP3)
def test_what_lies_around_an_mp3s_frames_is_skipped(read, case, states_length):
    samples, (before, after) = np.concatenate([NOISE[:8000], np.zeros(40000)]), AROUND_AN_MP3[case]
    data = encoded("MP3", samples) if states_length else without_length(samples)
    np.testing.assert_array_equal(read(before + data + after, name="a.MP3"), read(data))


@pytest.mark.parametrize("between", [b"", b"TAG" + bytes(125) + COVER], ids=["nothing", "tags"])
def test_joined_mp3s_are_read_whole(read, between):
    first, second = encoded("MP3", NOISE), encoded("MP3")
    expected = np.concatenate([read(first), read(second)])
    np.testing.assert_array_equal(read(first + between + second), expected)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG", "AIFF", "AU", "NIST", "W64", "RF64"])
def test_a_file_that_is_cut_short_is_damaged(read, kind):
    data = encoded(kind, NOISE)
    for size in (3, 30, len(data) * 2 // 3):
        with pytest.raises(UsageError, match=r"^u: .* is damaged"):
            read(data[:size])


@pytest.mark.parametrize(("kind", "rate"), [("MP3", 44100), ("OGG", 16000)])
def test_joined_files_do_not_lose_their_later_parts_in_silence(read, kind, rate):
    with pytest.raises(UsageError, match="joined"):
        read(encoded(kind, NOISE) + encoded(kind, NOISE, rate))


@pytest.mark.parametrize("kind", ["FLAC", "AU", "CAF", "RF64"])
def test_a_file_after_the_stated_end_is_noticed(read, kind):
    with pytest.raises(UsageError, match="joined"):
        read(encoded(kind, np.tile(NOISE, 9)) + encoded(kind))


@pytest.mark.parametrize("ending", [bytes(999), b"TAG" + bytes(125)], ids=["zeros", "tag"])
def test_samples_after_a_stale_length_are_read_and_a_tag_is_not(read, ending):
    whole, early = encoded("WAV", NOISE), encoded("WAV", NOISE[:100])
    np.testing.assert_array_equal(read(early + whole[len(early) :]), read(whole))
    np.testing.assert_array_equal(read(whole + ending), read(whole))


def test_audio_with_no_extension_is_found(tmp_path):
    for name, data in {"a": encoded("WAV"), "b": encoded("OGG"), "text": b"a hello"}.items():
        (tmp_path / name).write_bytes(data)
    assert list(audio_folders.clips(str(tmp_path))) == ["a", "b"]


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
