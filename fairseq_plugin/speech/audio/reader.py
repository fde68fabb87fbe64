"""Reads a clip as mono samples: a file, a part of an archive, a pipe, or a segment of one."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.extras import require
from fairseq_plugin.speech.audio.files import BLOCK, UNKNOWN_LENGTH, AudioFile, Sound

logger = logging.getLogger("fairseq_plugin")

# Kaldi's `wav-copy` archives have an offset, and fairseq's zip files a length too.
SLICE = re.compile(r"(.+?):(\d+)(?::(\d+))?")
LONGEST_OVERSHOOT = 0.5  # seconds by which Kaldi lets a segment pass the recording's end
RATES = range(1000, 768_001)  # in Hz. Any other comes from a damaged header.
HOW_TO_CONVERT = "--convert-audio resamples and mixes down"

Blocks = Callable[[], Iterator[np.ndarray]]  # Each call starts from the beginning.


class SizeError(UsageError):
    """An utterance that --skip-invalid-size-inputs-valid-test leaves out."""


class Clip(NamedTuple):
    source: str
    is_command: bool = False
    start: float = 0
    end: float | None = None
    channel: int | None = None

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe of any kind, which can be read only once."""
        is_named_pipe = os.path.exists(self.source) and Path(self.source).is_fifo()
        return self.is_command or self.source == "-" or is_named_pipe

    def files(self) -> list[str]:
        """Return what it may read. For a command, that is each of its words."""
        if not self.is_command:
            part = None if os.path.exists(self.source) else SLICE.fullmatch(self.source)
            return [part[1] if part else self.source]
        lexer = shlex.shlex(self.source, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:  # The shell will report the unclosed quote.
            words = self.source.split()
        expanded = (os.path.expanduser(os.path.expandvars(word)) for word in words)
        # A name may also follow `ark:` or `--input=`, and have an offset after it.
        return [
            name for word in expanded for name in dict.fromkeys([word, *re.split("[:=]", word)])
        ]


class AudioReader:
    """Reads clips in blocks, at one sample rate and in mono.

    Unless it `converts`, it refuses another rate or several channels. Errors name `owner`.
    """

    def __init__(self, sample_rate: int, converts: bool = False):
        require("soundfile", "speech")
        self.sample_rate, self.converts = sample_rate, converts
        self.has_converted = False
        # A recording's segments usually follow each other, so the last recording is kept.
        self.last: dict[str, AudioFile] = {}

    def length(self, clip: Clip, owner: str) -> int | None:
        """Check the header, and return the number of samples if it says."""
        with _naming(owner, clip), self._file(clip).open() as sound:
            self._check_format(sound, clip.channel)
            if sound.length is None:
                return None
            return round(len(_span(sound, clip)) * self.sample_rate / sound.rate)

    def read(self, clip: Clip, owner: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self.blocks(clip, owner)()])

    def blocks(self, clip: Clip, owner: str) -> Blocks:
        """Return the samples, from -1 to 1. A command is run now, and only once."""
        with _naming(owner, clip):
            file = self._file(clip)
            if clip.start or clip.end:
                with file.open() as sound:
                    if sound.length is None:
                        file = self.last[clip.source] = file.seekable_copy()

        def read_blocks() -> Iterator[np.ndarray]:
            with _naming(owner, clip), file.open() as sound:
                self._check_format(sound, clip.channel)
                span = _span(sound, clip)
                blocks = sound.blocks(span.start, span.stop)
                yield from self._converted(blocks, sound.rate, sound.channels, clip.channel, owner)

        return read_blocks

    def blocks_of_array(self, samples: np.ndarray, rate: int, owner: str) -> Blocks:
        """Convert `[samples, channels]` just as a file that holds them is converted."""
        if rate not in RATES:
            raise UsageError(f"{owner}: {rate} Hz is not a sample rate of audio")
        scale = 1.0 if samples.dtype.kind == "f" else -1 / np.iinfo(samples.dtype).min

        def parts() -> Iterator[np.ndarray]:
            most = BLOCK // samples.shape[1]
            for start in range(0, len(samples), most):
                block = (samples[start : start + most] * scale).astype(np.float32, order="C")
                if not np.isfinite(block).all():
                    raise UsageError(f"{owner}: it holds NaN or infinity")
                yield block

        return lambda: self._converted(parts(), rate, samples.shape[1], None, owner)

    def _converted(
        self,
        blocks: Iterable[np.ndarray],
        rate: int,
        channels: int,
        channel: int | None,
        owner: str,
    ) -> Iterator[np.ndarray]:
        mixes = channel is None and channels > 1
        if (mixes or rate != self.sample_rate) and not self.has_converted:
            self.has_converted = True
            found = f"{owner} has {channels} channel(s) at {rate} Hz"
            logger.info("audio is converted to mono at %d Hz: %s", self.sample_rate, found)
        weights = np.full(channels, 1 / channels, np.float32)
        mono = (block @ weights if mixes else block[:, channel or 0] for block in blocks)
        if rate == self.sample_rate:
            yield from mono
            return
        resampler = require("soxr", "speech").ResampleStream(rate, self.sample_rate, 1)
        yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in mono)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _check_format(self, sound: Sound, channel: int | None) -> None:
        if sound.rate not in RATES:
            raise ValueError(f"is damaged: its header gives a rate of {sound.rate} Hz")
        if sound.rate != self.sample_rate and not self.converts:
            needs = f"the model needs {self.sample_rate} Hz ({HOW_TO_CONVERT})"
            raise ValueError(f"is sampled at {sound.rate} Hz, but {needs}")
        if channel is None and sound.channels > 1 and not self.converts:
            needs = f"the model needs mono ({HOW_TO_CONVERT})"
            raise ValueError(f"has {sound.channels} channels, but {needs}")
        if not 0 <= (channel or 0) < sound.channels:
            raise ValueError(f"has no channel {channel}: they count from 0")

    def _file(self, clip: Clip) -> AudioFile:
        if clip.source not in self.last:
            self.last = {clip.source: _spooled(clip) if clip.is_stream else _stored(clip.source)}
        return self.last[clip.source]


def _span(sound: Sound, clip: Clip) -> range:
    if sound.length is None:
        return range(UNKNOWN_LENGTH)
    seconds = sound.length / sound.rate
    if clip.start > seconds or (clip.end or 0) > seconds + LONGEST_OVERSHOOT:
        raise SizeError(f"ends at {seconds:.2f} s, before the segment does")
    end = sound.length if clip.end is None else min(sound.length, round(clip.end * sound.rate))
    return range(round(clip.start * sound.rate), end)


@contextlib.contextmanager
def _naming(owner: str, clip: Clip) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{owner}: cannot read {clip.source}: {error.strerror}") from None
    except ValueError as error:
        kind = SizeError if isinstance(error, SizeError) else UsageError
        raise kind(f"{owner}: {clip.source} {error}") from None


def _stored(source: str) -> AudioFile:
    part = None if os.path.exists(source) else SLICE.fullmatch(source)
    file = open(source if part is None else part[1], "rb")  # noqa: SIM115 (AudioFile closes it)
    if part is None:
        return AudioFile(file)
    rest = AudioFile(file, int(part[2]))
    rest.size = min(rest.size, int(part[3] or 8 + int.from_bytes(rest.read(4, 4), "little")))
    return rest


def _spooled(clip: Clip) -> AudioFile:
    """Save a pipe's output in a temporary file, so that memory does not grow with it."""
    with contextlib.ExitStack() as stack:
        spool = stack.enter_context(tempfile.TemporaryFile())
        if clip.is_command:
            command, nothing = clip.source[:-1], subprocess.DEVNULL
            done = subprocess.run(
                command, shell=True, stdin=nothing, stdout=spool, stderr=subprocess.PIPE
            )
            if done.returncode:
                complaint = done.stderr.decode(errors="replace").strip()[-200:]
                raise ValueError(f"exited with {done.returncode}: {complaint}".removesuffix(": "))
        elif clip.source == "-":
            shutil.copyfileobj(sys.stdin.buffer, spool)
        else:
            with open(clip.source, "rb") as pipe:
                shutil.copyfileobj(pipe, spool)
        stack.pop_all()
    return AudioFile(spool, is_stream=True)
