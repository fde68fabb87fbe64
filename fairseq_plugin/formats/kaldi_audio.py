"""Reads the audio that a line of `wav.scp` and a line of `segments` describe."""

import contextlib
import io
import os
import re
import subprocess
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.extras import require

# Kaldi's `wav-copy` archives have an offset, and fairseq's zip files a length too.
SLICE = re.compile(r"(.+?):(\d+)(?::(\d+))?")
# libsndfile reads what there is of a WAV that was cut short, and says so only in its log.
SHORT_DATA = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
UNKNOWN_SIZE = 0x7FFF0000  # and above: what a program that cannot seek puts in a header
LONGEST_OVERSHOOT = 0.5  # seconds by which Kaldi lets a segment pass the recording's end


class Clip(NamedTuple):
    source: str
    is_command: bool = False
    start: float = 0
    end: float | None = None
    channel: int | None = None


class AudioReader:
    def __init__(self, sample_rate: int):
        self.soundfile = require("soundfile", "speech")
        self.sample_rate = sample_rate
        self.last_output = ("", b"")  # a recording's segments usually follow each other

    def length(self, clip: Clip, owner: str) -> int:
        """In samples, from the header. Errors name `owner`."""
        with self._open(clip, owner) as audio:
            return len(self._span(audio, clip))

    def read(self, clip: Clip, owner: str) -> np.ndarray:
        """Samples from -1 to 1."""
        with self._open(clip, owner) as audio:
            span = self._span(audio, clip)
            if span.start:
                audio.seek(span.start)
            # In blocks, since a FLAC from a pipe may not know its length.
            blocks, left = [np.zeros(0, np.float32)], len(span)
            while len(block := audio.read(min(left, 2**20), "float32", always_2d=True)):
                blocks.append(block[:, clip.channel or 0])
                left -= len(block)
            samples = np.concatenate(blocks)
            if left and audio.frames < UNKNOWN_SIZE:
                raise ValueError("is damaged: it ends before its header says")
            if not np.isfinite(samples).all():
                raise ValueError("is damaged: it holds NaN or infinity")
            return samples

    def _span(self, audio: Any, clip: Clip) -> range:
        rate, channels = audio.samplerate, audio.channels
        if rate != self.sample_rate:
            raise ValueError(f"is sampled at {rate} Hz, but the model needs {self.sample_rate} Hz")
        if clip.channel is None and channels > 1:
            raise ValueError(f"has {channels} channels, but the model needs mono")
        if not 0 <= (clip.channel or 0) < channels:
            raise ValueError(f"has no channel {clip.channel}: they count from 0")
        short = SHORT_DATA.search(audio.extra_info)
        if short and int(short[2]) < int(short[1]) < UNKNOWN_SIZE:
            raise ValueError("is damaged: it ends before its header says")
        seconds = audio.frames / rate
        if clip.start > seconds or (clip.end or 0) > seconds + LONGEST_OVERSHOOT:
            raise ValueError(f"ends at {seconds:.2f} s, before the segment does")
        end = audio.frames if clip.end is None else min(audio.frames, round(clip.end * rate))
        return range(round(clip.start * rate), end)

    @contextlib.contextmanager
    def _open(self, clip: Clip, owner: str) -> Iterator[Any]:
        try:
            with self._file(clip) as file, self.soundfile.SoundFile(file) as audio:
                yield audio
        except OSError as error:
            raise UsageError(f"{owner}: cannot read {clip.source}: {error.strerror}") from None
        except self.soundfile.LibsndfileError as error:
            cause = f"is damaged, or is not WAV or FLAC: {error.error_string}"
            raise UsageError(f"{owner}: {clip.source} {cause}") from None
        except ValueError as error:
            raise UsageError(f"{owner}: {clip.source} {error}") from None

    def _file(self, clip: Clip) -> BinaryIO:
        if clip.is_command:
            if self.last_output[0] != clip.source:
                self.last_output = (clip.source, _output_of(clip.source[:-1]))
            return io.BytesIO(self.last_output[1])
        part = SLICE.fullmatch(clip.source)
        if part is None or os.path.exists(clip.source):
            return open(clip.source, "rb")
        with open(part[1], "rb") as file:
            file.seek(int(part[2]))
            head = file.read(8)
            size = int(part[3] or 8 + int.from_bytes(head[4:], "little"))
            return io.BytesIO(head + file.read(min(size - 8, os.path.getsize(part[1]))))


def _output_of(command: str) -> bytes:
    done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()[-200:]
        raise ValueError(f"exited with {done.returncode}: {complaint}".removesuffix(": "))
    return done.stdout
