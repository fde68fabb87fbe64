"""Reads the parts of audio headers over which libsndfile would lose audio in silence.

A program that writes to a pipe cannot go back to its header, so it leaves 0, a huge number or an
estimate there. libsndfile believes an estimate, and would drop the audio after it.
"""

import re
from collections.abc import Callable
from typing import Literal

Read = Callable[[int, int], bytes]  # takes a position and a size
Patches = dict[int, bytes]  # by position

# For each container of chunks: the order of its bytes, and the chunk that holds the samples.
CHUNKED: dict[bytes, tuple[Literal["little", "big"], bytes]] = {
    b"RIFF": ("little", b"data"),
    b"FORM": ("big", b"SSND"),
}
MOST_CHUNKS = 100  # before the samples
JOINED = "goes on after its stated end, as files that were joined with cat do: encode it again"
OGG_LAST_PAGE = 4  # a flag
FILE_START = re.compile(
    rb"fLaC[\0\x80]\0\0\x22|\.snd\0\0\0|caff\0\x01\0\0|R(IFF|F64)....WAVE|FORM....AIF", re.DOTALL
)
NAME_OR_PADDING = re.compile(rb"\0?[A-Za-z][A-Za-z0-9]{2}|\0*\Z")  # A chunk or a tag has a name.
READ_AHEAD = 2**16  # A decoder stops within this many bytes of its audio's end.


def length_patches(read: Read, size: int, is_stream: bool) -> Patches:
    """Return the bytes that make the audio run to the end. A file's header may be stale."""
    kind = read(0, 4)
    if kind in CHUNKED:
        return _chunk_patches(read, size, is_stream, *CHUNKED[kind])
    if is_stream and kind == b"fLaC" and size > 26:
        # The number of samples is 36 bits wide, and 0 means unknown.
        return {21: bytes([read(21, 1)[0] & 0xF0, 0, 0, 0, 0])}
    return {8: b"\xff" * 4} if is_stream and kind == b".snd" else {}


def _chunk_patches(
    read: Read, size: int, is_stream: bool, order: Literal["little", "big"], samples: bytes
) -> Patches:
    def number(position: int) -> int:
        return int.from_bytes(read(position, 4), order)

    # A header with the right total was not streamed, and tags may follow its samples.
    if size - 8 - number(4) in (0, 1):
        return {}
    position = 12
    for _ in range(MOST_CHUNKS):
        length = number(position + 4)
        if read(position, 4) == samples and size >= position + 8:
            # A recorder that is killed leaves samples after the length that it last wrote.
            following = read(position + 8 + length, READ_AHEAD)
            if length and not is_stream and NAME_OR_PADDING.match(following):
                break
            if size >= 2**32:
                raise ValueError("is a stream of more than 4 GB, which its format cannot hold")
            sizes = {4: size - 8, position + 4: size - position - 8}
            return {where: value.to_bytes(4, order) for where, value in sizes.items()}
        position += 8 + length + length % 2
    return {}


def check_end(read: Read, position: int) -> None:
    """Raise ValueError if another file starts about where a decoder has stopped."""
    if FILE_START.search(read(max(16, position - READ_AHEAD), 2 * READ_AHEAD)):
        raise ValueError(JOINED)


def check_ogg_pages(read: Read, size: int) -> None:
    """Raise ValueError for an Ogg that ends inside a page, or has a second part after its end."""
    position, has_ended = 0, False
    while (page := read(position, 27 + 255)).startswith(b"OggS"):
        if has_ended:
            raise ValueError(JOINED)
        segments = int.from_bytes(page[26:27], "big")
        position += 27 + segments + sum(page[27 : 27 + segments])
        if position > size:
            raise ValueError("is damaged: it ends in the middle of a page")
        has_ended = bool(page[5] & OGG_LAST_PAGE)
