"""Decodes audio in blocks, through libsndfile, and notices what is cut short."""

import contextlib
import functools
import io
import itertools
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from fairseq_plugin.extras import require
from fairseq_plugin.speech.audio import headers as audio_headers

BLOCK = 2**18  # numbers
UNKNOWN_LENGTH = 2**62  # and above: libsndfile's number of frames, if the header has none
STREAMED_SIZE = 0x7F000000  # and above: what a program that cannot seek puts in a header
# libsndfile reads what there is of a file that was cut short, and says so only in its log.
SHORT_DATA = re.compile(r"(?:data|SSND|BODY|Data Size|riff|Riff size) +: (\d+) \(should be (\d+)\)")
SPHERE_LENGTH = re.compile(rb"NIST_1A\n.*?\nsample_count -i (\d+)", re.DOTALL)  # it ignores this
CUT_SHORT = "is damaged: it ends before its header says"
MP3_SLACK = 4608  # samples by which encoders' counts may be off: four frames
GRANULE = 576  # samples, of which an MP3's frame holds one or two
ID3V1_SIZE = 128  # No more than this many bytes at the end can only be a tag.
MP3_SEARCH_STEP = 2**15  # half of the bytes in which libsndfile looks for a first frame
# libsndfile takes a file with no name for an MP3 if it starts so, and then skips these bytes.
MP3_LEAD = b"\xff\xfb\x90\x00"
WIDEST_BITRATE_RATIO = 64  # of an MP3's largest frame to its smallest, with room to spare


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
        soundfile = require("soundfile", "speech")
        patches = audio_headers.length_patches(self.read, self.size, self.is_stream)
        try:
            with contextlib.ExitStack() as stack:
                try:
                    decoder = stack.enter_context(_decoder(_View(self, patches)))
                except soundfile.LibsndfileError:
                    # Given a path, libsndfile too would now go by the name.
                    is_named = str(self.file.name).lower().endswith(".mp3")
                    if not (is_named or self.read(0, 3) == b"ID3"):
                        raise
                    decoder = None
                is_mp3 = decoder is None or decoder.format == "MP3"
                yield Mp3(self, stack) if is_mp3 else Sound(self, decoder)
        except soundfile.LibsndfileError as error:
            cause = f"is damaged, or is of a kind that libsndfile cannot read: {error.error_string}"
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

    def __init__(self, audio: AudioFile, decoder: Any):
        self.audio, self.decoder = audio, decoder
        self.rate: int = decoder.samplerate
        self.channels: int = decoder.channels
        self.promised = 0 if audio.is_stream or decoder.frames >= UNKNOWN_LENGTH else decoder.frames
        self.length: int | None = decoder.frames if decoder.frames < UNKNOWN_LENGTH else None
        short = SHORT_DATA.search(decoder.extra_info)
        if short and int(short[2]) < int(short[1]) < STREAMED_SIZE:
            raise ValueError(CUT_SHORT)
        stated = SPHERE_LENGTH.match(audio.read(0, 1024))
        if stated and not audio.is_stream and decoder.frames < int(stated[1]):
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
        if start < min(end, self.promised):
            raise ValueError(CUT_SHORT)
        if start == self.promised:  # soundfile's `name` is the view that it reads.
            audio_headers.check_end(self.audio.read, self.decoder.name.position)


class Mp3(Sound):
    """All of an MP3's audio, whatever lies before, between and after its frames.

    libsndfile stops at the length that a file states, or else at a guess from the file's size. So
    it is told of a far larger size, and is started again wherever it stops.
    """

    def __init__(self, audio: AudioFile, stack: contextlib.ExitStack):
        self.audio, self.length = audio, None
        self.opened = stack.enter_context(contextlib.ExitStack())
        if not self._open_from(0):
            raise ValueError("is damaged: it holds no MP3 frames")
        self.rate, self.channels = self.decoder.samplerate, self.decoder.channels

    def blocks(self, start: int = 0, end: int = UNKNOWN_LENGTH) -> Iterator[np.ndarray]:
        while True:
            samples, frames = 0, self._frames()
            while block := list(itertools.islice(frames, BLOCK // (GRANULE * self.channels))):
                samples += sum(map(len, block))
                yield np.concatenate(block)
            if samples + MP3_SLACK < self.promised:
                raise ValueError(CUT_SHORT)
            if not self._open_from(max(self.view.start + self.view.position, self.part + 1)):
                return
            if (self.decoder.samplerate, self.decoder.channels) != (self.rate, self.channels):
                raise ValueError(audio_headers.JOINED)

    def _frames(self) -> Iterator[np.ndarray]:
        """Yield a granule at a time, since a read that meets other data loses what it had."""
        with contextlib.suppress(require("soundfile", "speech").LibsndfileError):
            while len(frame := self.decoder.read(GRANULE, "float32", always_2d=True)):
                yield frame

    def _open_from(self, position: int) -> bool:
        """Open the next run of frames, and return whether there is one."""
        self.opened.close()
        for part in range(position, self.audio.size - ID3V1_SIZE, MP3_SEARCH_STEP):
            self.part = part
            for lead in (b"", MP3_LEAD):
                with contextlib.suppress(require("soundfile", "speech").LibsndfileError):
                    stated = self._open(lead, 1).frames
                    if self.decoder.format != "MP3":
                        raise ValueError(audio_headers.JOINED)
                    # Only a guess moves with the size. Past 1%, the library would print a warning.
                    is_guess = self._open(lead, 1.009).frames != stated
                    self._open(lead, WIDEST_BITRATE_RATIO if is_guess else 1)
                    self.promised = 0 if is_guess or self.audio.is_stream else stated
                    return True
        return False

    def _open(self, lead: bytes, stretch: float) -> Any:
        self.view = _View(self.audio, {0: lead}, self.part - len(lead), stretch)
        self.decoder = self.opened.enter_context(_decoder(self.view))
        return self.decoder


def _decoder(view: "_View") -> Any:
    return _sequential(require("soundfile", "speech"))(view)


@functools.cache
def _sequential(soundfile: Any) -> Any:
    class Sequential(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Keep soundfile from seeking after each read, which fails in a streamed FLAC."""
            return False

    if hasattr(
        os, "register_at_fork"
    ):  # soundfile opens under a lock, which a child may find held.
        os.register_at_fork(
            after_in_child=lambda: setattr(soundfile.SoundFile, "_sf_error_lock", threading.Lock())
        )
    return Sequential


class _View(io.RawIOBase):
    """An AudioFile as a file object with its own position, and with some bytes replaced.

    It begins at `start`, which may be negative, and claims to be `stretch` times as long as it is.
    """

    def __init__(
        self, audio: AudioFile, patches: audio_headers.Patches, start: int = 0, stretch: float = 1
    ):
        self.audio, self.start, self.position = audio, start, 0
        self.size = int((audio.size - start) * stretch)
        self.patched = {
            where + offset: byte for where in patches for offset, byte in enumerate(patches[where])
        }

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, (0, self.position, self.size)[whence] + offset)
        return self.position

    def readinto(self, buffer: Any) -> int:
        first = self.start + self.position
        data = bytearray(min(max(0, -first), len(buffer)))
        data += self.audio.read(max(0, first), len(buffer) - len(data))
        if self.start + self.size > self.audio.size and self.position == self.size - ID3V1_SIZE:
            data = bytearray(min(ID3V1_SIZE, len(buffer)))  # The library looks for a tag here.
        for where, byte in self.patched.items():
            if 0 <= where - self.position < len(data):
                data[where - self.position] = byte
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
