"""The operations in Triton. Lengths are read on the device, so a CUDA graph serves any step."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import Norm, in_pytorch

POSITIONS_PER_PASS = 32
LOGITS_PER_PASS = 4096

top_k = in_pytorch.top_k


class Plan(NamedTuple):
    cells: Tensor
    lengths: Tensor
    heads: int
    bias: Tensor | None


def plan_attention(
    cells: Tensor, lengths: Tensor, heads: int, memory: Tensor, bias: Tensor | None = None
) -> Plan:
    return Plan(cells, lengths, heads, bias)


def attend(queries: Tensor, memory: Tensor, plan: Plan) -> Tensor:
    rows, width = queries.shape
    head_width = width // plan.heads
    mixed = queries.new_empty(rows, width)
    attend_kernel[(rows, plan.heads)](
        queries,
        memory,
        plan.cells,
        plan.lengths,
        queries if plan.bias is None else plan.bias,
        mixed,
        queries.stride(0),
        plan.cells.stride(0),
        plan.cells.stride(1),
        plan.cells.size(1),
        head_width**-0.5,
        WIDTH=width,
        HEAD_WIDTH=head_width,
        HEAD_BLOCK=triton.next_power_of_2(head_width),
        HAS_BIAS=plan.bias is not None,
        POSITIONS=POSITIONS_PER_PASS,
        num_warps=2,
    )
    return mixed


# Each specialisation costs a compilation, which a short run would notice.
@triton.jit(do_not_specialize=["sentence_stride", "beam_stride", "beam_size"])
def attend_kernel(
    queries: tl.tensor,
    memory: tl.tensor,
    cells: tl.tensor,
    lengths: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    query_stride: tl.tensor,
    sentence_stride: tl.tensor,
    beam_stride: tl.tensor,
    beam_size: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    POSITIONS: tl.constexpr,
) -> None:
    """One head of one hypothesis, with a running softmax."""
    row = tl.program_id(0).to(tl.int64)
    sentence = row // beam_size
    own_cells = cells + sentence * sentence_stride + row % beam_size * beam_stride
    length = tl.load(lengths + sentence).to(tl.int32)
    in_head = tl.arange(0, HEAD_BLOCK) < HEAD_WIDTH
    units = tl.program_id(1) * HEAD_WIDTH + tl.arange(0, HEAD_BLOCK)
    query = tl.load(queries + row * query_stride + units, in_head, 0.0).to(tl.float32) * scale

    peak = tl.full((), float("-inf"), tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    total = tl.zeros((HEAD_BLOCK,), tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < length:
        positions = start + tl.arange(0, POSITIONS)
        visible = positions < length
        entries = tl.load(own_cells + positions, visible, 0)[:, None] * (2 * WIDTH) + units[None, :]
        wanted = visible[:, None] & in_head[None, :]
        keys = tl.load(memory + entries, wanted, 0.0).to(tl.float32)
        values = tl.load(memory + entries + WIDTH, wanted, 0.0).to(tl.float32)
        scores = tl.sum(keys * query[None, :], 1)
        if HAS_BIAS:
            rows = (length - 1 - positions) * (WIDTH // HEAD_WIDTH)
            scores += tl.load(bias + rows + tl.program_id(1), visible, 0.0)
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights = tl.exp(scores - new_peak)
        decay = tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 0)
        total = total * decay + tl.sum(weights[:, None] * values, 0)
        peak = new_peak
        start += POSITIONS
    tl.store(mixed + row * WIDTH + units, total / mass, in_head)


def add_norm(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = update.shape
    normed = torch.empty_like(update)
    add_norm_kernel[(rows,)](
        update, residual, *norm, normed, WIDTH=width, BLOCK=triton.next_power_of_2(width)
    )
    return update, normed


@triton.jit
def add_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    normed: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    units = tl.arange(0, BLOCK)
    inside = units < WIDTH
    entries = tl.program_id(0).to(tl.int64) * WIDTH + units
    total = tl.load(update + entries, inside, 0.0).to(tl.float32)
    total += tl.load(residual + entries, inside, 0.0).to(tl.float32)
    tl.store(update + entries, total, inside)
    centred = tl.where(inside, total - tl.sum(total, 0) / WIDTH, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + epsilon)
    scaled *= tl.load(weight + units, inside, 0.0).to(tl.float32)
    tl.store(normed + entries, scaled + tl.load(bias + units, inside, 0.0).to(tl.float32), inside)


def normalise(logits: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    normaliser = logits.new_empty(rows, dtype=torch.float32)
    normalise_kernel[(rows,)](
        logits, normaliser, VOCABULARY=vocabulary, BLOCK=LOGITS_PER_PASS, num_warps=8
    )
    return normaliser


@triton.jit
def normalise_kernel(
    logits: tl.tensor, normaliser: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full((), -1e38, tl.float32)  # finite, since a whole block may be -inf
    mass = tl.full((), 0.0, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        block = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, float("-inf"))
        block = block.to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(block, 0))
        mass = mass * tl.exp(peak - new_peak) + tl.sum(tl.exp(block - new_peak), 0)
        peak = new_peak
    tl.store(normaliser + row, peak + tl.log(mass))
