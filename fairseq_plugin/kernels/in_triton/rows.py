"""Rows of many tables, moved by one transfer and one kernel.

A staging buffer starts with a `Copy` for each table. Then come the rows' indices, and any values.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import MovableTable, Rows
from fairseq_plugin.kernels.transfers import Download, upload

BYTES_PER_PROGRAM = 1024
WORD = 8  # every part of a buffer starts at a multiple of this many bytes
HOST_TYPES = {torch.long: np.int64, torch.float32: np.float32, torch.bool: np.bool_}

Direction = Literal["write", "read", "swap"]


class Copy(NamedTuple):
    """One table's part. All but the count are in bytes."""

    address: int
    stride: int
    width: int
    rows: int
    indices_start: int
    packed_start: int  # of the values in their buffer; for a swap, of the other rows' indices
    packed_stride: int
    period: int  # after which a row's packed bytes repeat


class _Staging:
    def __init__(self, tables: int):
        self.copies: list[Copy] = []
        self.parts: list[bytes] = []
        self.size = tables * len(Copy._fields) * WORD

    def append(self, array: np.ndarray) -> int:
        """Return where in the buffer the array will start."""
        self.parts.append(array.tobytes().ljust(_in_whole_words(array.nbytes), b"\0"))
        self.size += len(self.parts[-1])
        return self.size - len(self.parts[-1])

    def add(self, rows: Rows, *packed: int) -> None:
        table, indices = rows
        if not table[0].is_contiguous():
            raise ValueError("expected a table whose rows are contiguous")
        layout = table.data_ptr(), table.stride(0) * table.itemsize, _width(table), len(indices)
        self.copies.append(Copy(*layout, self.append(indices.astype(np.int64)), *packed))

    def run(self, direction: Direction, device: torch.device, packed: Tensor | None = None) -> None:
        buffer = bytearray().join([np.array(self.copies, dtype=np.int64).tobytes(), *self.parts])
        staged = upload(np.frombuffer(buffer, np.uint8), device)
        most = max(each.rows * each.width for each in self.copies)
        copy_rows(staged, staged if packed is None else packed, len(self.copies), most, direction)


def _width(table: Tensor) -> int:
    return table.shape[1:].numel() * table.itemsize


def _in_whole_words(size: int) -> int:
    return -(-size // WORD) * WORD


def write_rows(writes: Sequence[tuple[Rows, np.ndarray]]) -> None:
    staging = _Staging(len(writes))
    for rows, given in writes:
        values: np.ndarray = given.astype(HOST_TYPES[rows.table.dtype])
        stride = values.nbytes // len(values) if values.ndim else 0
        staging.add(rows, staging.append(values), stride, stride or values.itemsize)
    staging.run("write", writes[0][0].table.device)


def swap_rows(tables: Sequence[Tensor], first: np.ndarray, second: np.ndarray) -> None:
    staging = _Staging(len(tables))
    others = staging.append(second.astype(np.int64))
    for table in tables:
        staging.add(Rows(table, first), others, 0, 1)
    staging.run("swap", tables[0].device)


def read_rows(reads: Sequence[Rows]) -> Download:
    staging, size, layouts = _Staging(len(reads)), 0, []
    for table, indices in reads:
        width = _width(table)
        staging.add(Rows(table, indices), size, width, width)
        layouts.append(((len(indices), *table.shape[1:]), HOST_TYPES[table.dtype], size))
        size += _in_whole_words(len(indices) * width)
    packed = reads[0].table.new_empty(size, dtype=torch.uint8)
    staging.run("read", packed.device, packed)
    return Download(
        [packed], lambda flat: [np.ndarray(shape, kind, flat, at) for shape, kind, at in layouts]
    )


def copy_rows(staged: Tensor, packed: Tensor, tables: int, most: int, direction: Direction) -> None:
    """Carry out a staging buffer's copies, of which the largest has `most` bytes."""
    copy_rows_kernel[(triton.cdiv(most, BYTES_PER_PROGRAM), tables)](
        staged, packed, DIRECTION=direction, BYTES=BYTES_PER_PROGRAM
    )


@triton.jit
def copy_rows_kernel(
    staged: tl.tensor, packed: tl.tensor, DIRECTION: tl.constexpr, BYTES: tl.constexpr
) -> None:
    words = staged.to(tl.pointer_type(tl.int64))
    copy = words + tl.program_id(1) * 8
    stride, width, count = tl.load(copy + 1), tl.load(copy + 2), tl.load(copy + 3)
    first = tl.program_id(0).to(tl.int64) * BYTES
    if first < count * width:
        places = first + tl.arange(0, BYTES)
        rows, columns, inside = places // width, places % width, places < count * width
        table, packed_start = tl.load(copy).to(staged.dtype) + columns, tl.load(copy + 5)
        entries = table + tl.load(words + tl.load(copy + 4) // 8 + rows, inside, 0) * stride
        if DIRECTION == "swap":
            others = table + tl.load(words + packed_start // 8 + rows, inside, 0) * stride
        else:
            others = packed + packed_start + rows * tl.load(copy + 6) + columns % tl.load(copy + 7)
        ours = tl.load(entries, inside & (DIRECTION != "write"))
        theirs = tl.load(others, inside & (DIRECTION != "read"))
        tl.store(entries, theirs, inside & (DIRECTION != "read"))
        tl.store(others, ours, inside & (DIRECTION != "write"))


def put_rows(table: MovableTable, indices: Tensor, values: Tensor) -> None:
    (rows, width), stride = values.shape, table.rows.stride(0)
    put_rows_kernel[(rows, triton.cdiv(width, 128))](
        table.address, indices.contiguous(), values.contiguous(), stride, width, PASS=128
    )


@triton.jit(do_not_specialize=["stride", "width"])
def put_rows_kernel(
    address: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    PASS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PASS + tl.arange(0, PASS)
    target = tl.load(address).to(values.dtype) + tl.load(indices + row) * stride + columns
    tl.store(target, tl.load(values + row * width + columns, columns < width), columns < width)
