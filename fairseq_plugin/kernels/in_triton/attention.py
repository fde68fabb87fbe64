"""Attention of one step, with an online softmax, straight from the paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import MovableTable, PastView, SourceView

# A warp holds this many numbers of a head's past at a time, which fit in its registers.
PAST_TILE = 1024
SOURCE_POSITIONS = 32
SMALLEST_DOT = 16  # tensor cores take no fewer rows or columns


def attend_to_past(projected: Tensor, memory: MovableTable, past: PastView) -> Tensor:
    rows, width = projected.size(0), projected.size(1) // 3
    head_block = triton.next_power_of_2(width // past.heads)
    mixed = projected.new_empty(rows, width)
    past_kernel[(rows, past.heads)](
        *(projected.contiguous(), memory.address, past.indirection, past.steps, past.cache_slots),
        *(projected if past.bias is None else past.bias, mixed),
        *(*past.indirection.stride()[:2], past.cache_slots.stride(0), past.cache_slots.size(1)),
        (width // past.heads) ** -0.5,
        WIDTH=width,
        HEADS=past.heads,
        HEAD_BLOCK=head_block,
        HAS_BIAS=past.bias is not None,
        POSITIONS=max(1, min(16, PAST_TILE // head_block)),
        num_warps=1,
    )
    return mixed


# Each specialisation costs a compilation, which a short run would notice.
@triton.jit(do_not_specialize=["sentence_stride", "beam_stride", "slots_stride", "beam_size"])
def past_kernel(
    projected: tl.tensor,
    address: tl.tensor,
    indirection: tl.tensor,
    steps: tl.tensor,
    cache_slots: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    sentence_stride: tl.tensor,
    beam_stride: tl.tensor,
    slots_stride: tl.tensor,
    beam_size: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """Attend with one head of one hypothesis.

    Each row of the tile keeps a softmax of its own, so rows meet only once, after the loop.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sentence, member = row // beam_size, row % beam_size
    memory = tl.multiple_of(tl.load(address).to(projected.dtype), 16)
    own_rows = indirection + sentence * sentence_stride + member * beam_stride
    step = tl.load(steps + sentence).to(tl.int32)
    lanes, in_head = tl.arange(0, POSITIONS), tl.arange(0, HEAD_BLOCK) < WIDTH // HEADS
    units = head * (WIDTH // HEADS) + tl.arange(0, HEAD_BLOCK)

    own = projected + row * (3 * WIDTH) + units
    query = tl.load(own, in_head, 0.0).to(tl.float32) * scale
    key, value = tl.load(own + WIDTH, in_head, 0.0), tl.load(own + 2 * WIDTH, in_head, 0.0)
    entry = memory + tl.load(cache_slots + sentence * slots_stride + member) * (2 * WIDTH) + units
    tl.store(entry, key, in_head)
    tl.store(entry + WIDTH, value, in_head)

    latest = tl.sum(query * key.to(tl.float32), 0)
    if HAS_BIAS:
        latest += tl.load(bias + head)
    peaks = tl.where(lanes == 0, latest, -1e38)  # finite, since a row may see no position
    masses = tl.where(lanes == 0, 1.0, 0.0)
    totals = tl.where(lanes[:, None] == 0, value.to(tl.float32)[None, :], 0.0)
    start = tl.full((), 0, tl.int32)
    while start < step:
        positions = start + lanes
        visible = positions < step
        entries = tl.load(own_rows + positions, visible, 0)[:, None] * (2 * WIDTH) + units[None, :]
        wanted = visible[:, None] & in_head[None, :]
        keys = tl.load(memory + entries, wanted, 0.0).to(tl.float32)
        values = tl.load(memory + entries + WIDTH, wanted, 0.0).to(tl.float32)
        scores = tl.sum(keys * query[None, :], 1)
        if HAS_BIAS:
            scores += tl.load(bias + (step - positions) * HEADS + head, visible, 0.0)
        scores = tl.where(visible, scores, float("-inf"))
        new_peaks = tl.maximum(peaks, scores)
        weights, decay = tl.exp(scores - new_peaks), tl.exp(peaks - new_peaks)
        masses = masses * decay + weights
        totals = totals * decay[:, None] + weights[:, None] * values
        peaks = new_peaks
        start += POSITIONS
    shares = tl.exp(peaks - tl.max(peaks, 0))
    result = tl.sum(totals * shares[:, None], 0) / tl.sum(masses * shares, 0)
    tl.store(mixed + row * WIDTH + units, result, in_head)


def attend_to_source(
    queries: Tensor, memory: MovableTable, source: SourceView, wants_weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    (rows, width), sentences = queries.shape, len(source.slots)
    size, mixed, scores = rows // sentences, queries.new_empty(rows, width), None
    if wants_weights:
        shape = (sentences, size, source.heads, source.rows.size(1))
        scores = queries.new_full(shape, -torch.inf, dtype=torch.float32)
    source_kernel[(sentences, source.heads, triton.cdiv(size, SMALLEST_DOT))](
        *(queries.contiguous(), memory.address, source.rows, source.lengths, source.slots),
        *(mixed, mixed if scores is None else scores),
        *(source.rows.stride(0), source.rows.size(1), size, (width // source.heads) ** -0.5),
        WIDTH=width,
        HEADS=source.heads,
        HEAD_BLOCK=max(SMALLEST_DOT, triton.next_power_of_2(width // source.heads)),
        KEEPS_SCORES=wants_weights,
        MEMBERS=SMALLEST_DOT,
        POSITIONS=SOURCE_POSITIONS,
        num_warps=4 if queries.dtype == torch.float32 else 2,
    )
    return mixed, None if scores is None else scores.softmax(3).mean(2)


@triton.jit(do_not_specialize=["rows_stride", "source_width", "beam_size"])
def source_kernel(
    queries: tl.tensor,
    address: tl.tensor,
    source_rows: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    mixed: tl.tensor,
    kept_scores: tl.tensor,
    rows_stride: tl.tensor,
    source_width: tl.tensor,
    beam_size: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEEPS_SCORES: tl.constexpr,
    MEMBERS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """Attend with one head of a sentence's whole beam, which reads its keys and values once."""
    sentence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members = tl.program_id(2) * MEMBERS + tl.arange(0, MEMBERS)
    rows, in_beam = (sentence * beam_size + members)[:, None], (members < beam_size)[:, None]
    memory = tl.multiple_of(tl.load(address).to(queries.dtype), 16)
    slot = tl.load(slots + sentence)
    length = tl.minimum(tl.load(lengths + slot).to(tl.int32), source_width)
    in_head = (tl.arange(0, HEAD_BLOCK) < WIDTH // HEADS)[None, :]
    units = (head * (WIDTH // HEADS) + tl.arange(0, HEAD_BLOCK))[None, :]
    query = tl.load(queries + rows * WIDTH + units, in_beam & in_head, 0.0)

    peaks = tl.full((MEMBERS,), float("-inf"), tl.float32)
    masses = tl.zeros((MEMBERS,), tl.float32)
    totals = tl.zeros((MEMBERS, HEAD_BLOCK), tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < length:
        positions = start + tl.arange(0, POSITIONS)
        visible = positions < length
        own_rows = tl.load(source_rows + slot * rows_stride + positions, visible, 0)
        entries = memory + own_rows[:, None] * (2 * WIDTH) + units
        keys = tl.load(entries, visible[:, None] & in_head, 0.0)
        values = tl.load(entries + WIDTH, visible[:, None] & in_head, 0.0)
        # By default, Triton would round fp32 operands to ten bits.
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if KEEPS_SCORES:
            columns = (rows * HEADS + head) * source_width + positions[None, :]
            tl.store(kept_scores + columns, scores, in_beam & visible[None, :])
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peaks[:, None]), tl.exp(peaks - new_peaks)
        masses = masses * decay + tl.sum(weights, 1)
        totals = tl.dot(
            weights.to(values.dtype), values, totals * decay[:, None], input_precision="ieee"
        )
        peaks = new_peaks
        start += POSITIONS
    tl.store(mixed + rows * WIDTH + units, totals / masses[:, None], in_beam & in_head)
