"""Kaldi's matrices and vectors: binary, compressed and text.

The tests hold these to Kaldi's own programs. kaldiio's licence allows only evaluation.
kaldi-native-io writes only to files, where a journal and other ranks need bytes, and its reader
runs any location that ends in `|`, which only `--allow-pipes` may do.
"""

import codecs
import io
import math
import os
import re
import struct
from typing import BinaryIO

import numpy as np

from fairseq_plugin.errors import UsageError

# A file, a byte offset in it, and inclusive ranges of rows and columns.
LOCATION = re.compile(r"(.*?)(?::(\d+))?(?:\[([\d:, ]*)\])?", re.DOTALL)
PLAIN = {b"FM": ("<f4", 2), b"DM": ("<f8", 2), b"FV": ("<f4", 1), b"DV": ("<f8", 1)}
EVENLY_QUANTISED = {b"CM2": "<u2", b"CM3": "u1"}
# A compressed column's bytes run linearly between its minimum, its quartiles and its maximum.
QUARTILE_BYTES = (0, 64, 192, 255)
TOP = 2**16 - 1


def read(location: str, owner: str) -> np.ndarray:
    """Return the array at `FILE`, `FILE:OFFSET` or `FILE:OFFSET[ROWS,COLUMNS]`.

    Errors name `owner`.
    """
    path, offset, ranges = LOCATION.fullmatch(location).groups()  # type: ignore[union-attr]
    try:
        with open(path, "rb") as file:
            file.seek(int(offset or 0))
            values = _select(parse(file), ranges)
    except OSError as error:
        raise UsageError(f"{owner}: cannot read {path}: {error.strerror}") from None
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise UsageError(f"{owner}: {location} is damaged or not Kaldi's: {error}") from None
    if not np.isfinite(values).all():
        raise UsageError(f"{owner}: {location} holds NaN or infinity")
    return values


def parse(file: BinaryIO) -> np.ndarray:
    start = file.tell()
    if file.read(2) != b"\0B":
        file.seek(start)
        return _parse_text(file)
    kind = file.read(3).strip()
    if kind in PLAIN:
        dtype, axes = PLAIN[kind]
        return _array(file, dtype, *(struct.unpack("<xi", file.read(5))[0] for _ in range(axes)))
    if kind in EVENLY_QUANTISED:
        file.read(1)
    elif kind != b"CM":
        raise ValueError("expected a matrix or a vector of real numbers")
    least, span, rows, columns = struct.unpack("<ffii", file.read(16))
    if kind in EVENLY_QUANTISED:
        codes = _array(file, EVENLY_QUANTISED[kind], rows, columns)
        return (least + span / np.iinfo(codes.dtype).max * codes).astype(np.float32)
    quartiles = least + span / TOP * _array(file, "<u2", columns, 4)
    values = np.empty((rows, columns) if columns else (0, 0), np.float32)
    for column, codes in enumerate(_array(file, "u1", columns, rows)):
        values[:, column] = np.interp(codes, QUARTILE_BYTES, quartiles[column])
    return values


def _array(file: BinaryIO, dtype: str, *shape: int) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if min(shape) < 0 or size > os.fstat(file.fileno()).st_size - file.tell():
        raise ValueError("it ends too soon")
    return np.frombuffer(bytearray(file.read(size)), dtype).reshape(shape)


def _parse_text(file: BinaryIO) -> np.ndarray:
    rows: list[list[str]] | None = None
    for line in file:
        text = line.removeprefix(codecs.BOM_UTF8).decode(errors="replace").strip()
        if rows is None and text:
            if not text.startswith("["):
                break
            rows, text = [], text[1:]
        numbers, end, _ = text.partition("]")
        if rows is not None and numbers.split():
            rows.append(numbers.split())
        if end and rows is not None:
            if len(set(map(len, rows))) > 1:
                raise ValueError("its rows differ in length")
            return np.array(rows, np.float64).reshape(len(rows), len(rows[0]) if rows else 0)
    raise ValueError("expected numbers between [ and ]")


def _select(values: np.ndarray, ranges: str | None) -> np.ndarray:
    for axis, text in enumerate(ranges.split(",") if ranges else ()):
        if text.strip() != ":":
            first, last = map(int, text.split(":"))
            # Kaldi lets rows overshoot by two, as segments' rounded times do.
            if not first <= last < values.shape[axis] + (3 if axis == 0 else 0):
                raise ValueError(f"it has no range {text}")
            values = values[first : last + 1] if axis == 0 else values[:, first : last + 1]
    return values


def as_binary(values: np.ndarray) -> bytes:
    rows, columns = values.shape
    return b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns) + values.astype("<f4").tobytes()


def as_text(values: np.ndarray) -> bytes:
    lines = io.BytesIO()
    np.savetxt(lines, values, "%.9g")
    return b" [\n" + lines.getvalue()[:-1] + b" ]\n"


def as_compressed(values: np.ndarray) -> bytes:
    rows, columns = values.shape
    least = float(values.min())
    span = float(np.float32(values.max() - least)) or 1.0
    header = struct.pack("<ffii", least, span, rows, columns)
    scaled = (values.astype(np.float64) - least) * (TOP / span)
    if rows <= 8:  # as Kaldi does: the columns' headers would cost more than they save
        return b"\0BCM2 " + header + scaled.round().clip(0, TOP).astype("<u2").tobytes()
    quartiles = np.sort(scaled, axis=0)[[0, rows // 4, 3 * (rows // 4), -1]].round().T
    steps = np.arange(4)  # the four must rise strictly
    quartiles = np.maximum.accumulate(quartiles - steps, axis=1).clip(0, TOP - 3) + steps
    pairs = zip(scaled.T, quartiles, strict=True)
    codes = np.array([np.interp(column, points, QUARTILE_BYTES) for column, points in pairs])
    body = quartiles.astype("<u2").tobytes() + codes.round().astype("u1").tobytes()
    return b"\0BCM " + header + body
