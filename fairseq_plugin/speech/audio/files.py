"""Decodes WAV, FLAC, MP3 and Ogg in blocks, through libsndfile, and notices what is cut short."""

import contextlib
import functools
import io
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from fairseq_plugin.extras import require
from fairseq_plugin.speech.audio import headers as audio_headers

BLOCK = 2**18  # numbers
UNKNOWN_LENGTH = 2**62  # and above: libsndfile's number of frames, if the header has none
STREAMED_SIZE = 0x7FFF0000  # and above: what a program that cannot seek puts in a WAV's header
# libsndfile reads what there is of a WAV that was cut short, and says so only in its log.
SHORT_DATA = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
CUT_SHORT = "is damaged: it ends before its header says"
MP3_SLACK = 4608  # samples by which encoders' counts may be off: four frames


class AudioFile:
    """Encoded audio, which any number of readers may open at once. Faults raise ValueError."""

    def __init__(self, file: IO[bytes], start: int = 0, is_stream: bool = False):
        """Open the audio.

        `is_stream` says that the file holds a pipe's output, whose header may be wrong.
        """
        file.flush()
        self.file, self.start, self.is_stream = file, start, is_stream
        self.size = max(0, os.fstat(file.fileno()).st_size - start)

    def __del__(self) -> None:
        self.file.close()

    def read(self, position: int, size: int) -> bytes:
        size = min(size, self.size - position)
        return os.pread(self.file.fileno(), size, self.start + position) if size > 0 else b""

    @contextlib.contextmanager
    def open(self) -> Iterator["Sound"]:
        if not self.size:
            raise ValueError("is empty")
        audio_headers.check_ogg_pages(self.read, self.size)
        soundfile, first_frame = require("soundfile", "speech"), audio_headers.mp3_start(self.read)
        try:
            with contextlib.ExitStack() as stack:
                if first_frame is None:
                    patches = audio_headers.length_patches(self.read, self.size, self.is_stream)
                    source: Any = _View(self, patches)
                else:
                    # From a file, libsndfile would guess the length of an MP3 that states none,
                    # and stop at its guess.
                    view = _View(self, {})
                    view.seek(first_frame)
                    source = stack.enter_context(_through_pipe(view))
                decoder = stack.enter_context(_sequential(soundfile)(source, closefd=False))
                yield Sound(decoder, self.is_stream, None if first_frame is None else source)
        except soundfile.LibsndfileError as error:
            cause = f"is damaged, or is not WAV, FLAC, MP3 or Ogg: {error.error_string}"
            raise ValueError(cause) from None

    def seekable_copy(self) -> "AudioFile":
        """Decode it to a temporary file of known length, from which segments can be cut."""
        copy, soundfile = tempfile.TemporaryFile(), require("soundfile", "speech")  # noqa: SIM115
        with self.open() as sound:
            shape = (sound.rate, sound.channels)
            with soundfile.SoundFile(copy, "w", *shape, "FLOAT", format="RF64") as writer:
                for block in sound.blocks():
                    writer.write(block)
        return AudioFile(copy)


class Sound:
    """An open decoder. Its `length` is in samples, or None if only reading it all would tell."""

    def __init__(self, decoder: Any, is_stream: bool, mp3_pipe: int | None):
        self.decoder, self.mp3_pipe = decoder, mp3_pipe
        self.rate: int = decoder.samplerate
        self.channels: int = decoder.channels
        self.promised = 0 if is_stream or decoder.frames >= UNKNOWN_LENGTH else decoder.frames
        is_known = mp3_pipe is None and decoder.frames < UNKNOWN_LENGTH
        self.length: int | None = decoder.frames if is_known else None
        short = SHORT_DATA.search(decoder.extra_info)
        if short and int(short[2]) < int(short[1]) < STREAMED_SIZE:
            raise ValueError(CUT_SHORT)

    def blocks(self, start: int = 0, end: int = UNKNOWN_LENGTH) -> Iterator[np.ndarray]:
        """Yield `[samples, channels]`, from -1 to 1. A `start` needs a known length."""
        if start:
            self.decoder.seek(start)
        most = BLOCK // self.channels
        while len(block := self.decoder.read(min(most, end - start), "float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise ValueError("is damaged: it holds NaN or infinity")
            start += len(block)
            yield block
        if start + (0 if self.mp3_pipe is None else MP3_SLACK) < min(end, self.promised):
            raise ValueError(CUT_SHORT)
        if self.mp3_pipe is not None and start < end and _has_more_frames(self.mp3_pipe):
            raise ValueError(audio_headers.JOINED)


def _has_more_frames(pipe: int) -> bool:
    with open(pipe, "rb", closefd=False) as file:
        rest = file.read(2**16)
    # An ID3v1 tag and a few frames are no loss, and nor is an APE tag of any size.
    return len(rest) > 2**12 and b"APETAGEX" not in rest[: 2**12]


@functools.cache
def _sequential(soundfile: Any) -> Any:
    class Sequential(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Keep soundfile from seeking after each read, which fails in a streamed FLAC."""
            return False

    return Sequential


class _View(io.RawIOBase):
    """An AudioFile as a file object with its own position, and with some bytes replaced."""

    def __init__(self, audio: AudioFile, patches: audio_headers.Patches):
        self.audio, self.position = audio, 0
        self.patched = {
            where + offset: byte for where in patches for offset, byte in enumerate(patches[where])
        }

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, (0, self.position, self.audio.size)[whence] + offset)
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = bytearray(self.audio.read(self.position, len(buffer)))
        for where, byte in self.patched.items():
            if 0 <= where - self.position < len(data):
                data[where - self.position] = byte
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


@contextlib.contextmanager
def _through_pipe(file: Any) -> Iterator[int]:
    """Give the descriptor of a pipe that a thread fills from the file."""
    reading, writing = os.pipe()

    def feed() -> None:
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
            shutil.copyfileobj(file, pipe)

    threading.Thread(target=feed, daemon=True).start()
    try:
        yield reading
    finally:
        os.close(reading)
