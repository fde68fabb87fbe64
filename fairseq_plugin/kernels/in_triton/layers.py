"""The parts of a layer other than attention."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import Activation, Norm, SplitWeight

ACTIVATIONS: dict[Activation | None, str] = {functional.relu: "relu", functional.gelu: "gelu"}
# For up to so many rows, a product's tile has these rows, outputs and warps.
TILES = ((32, (16, 32, 2)), (1024, (64, 64, 4)), (torch.inf, (128, 128, 8)))
TILE_DEPTH = 64


def embed(table: Tensor, tokens: Tensor, scale: float, positions: Tensor, steps: Tensor) -> Tensor:
    width = table.size(1)
    hidden = table.new_empty(tokens.numel(), width)
    embed_kernel[tuple(tokens.shape)](
        *(table.contiguous(), tokens, float(scale), positions.contiguous(), steps, hidden),
        tokens.stride(0),
        WIDTH=width,
        PADDED=triton.next_power_of_2(width),
    )
    return hidden


@triton.jit(do_not_specialize=["tokens_stride"])
def embed_kernel(
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    hidden: tl.tensor,
    tokens_stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    sentence, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    units, row = tl.arange(0, PADDED), sentence * tl.num_programs(1) + member
    token, step = tl.load(tokens + sentence * tokens_stride + member), tl.load(steps + sentence)
    word = tl.load(table + token * WIDTH + units, units < WIDTH).to(tl.float32)
    position = tl.load(positions + step * WIDTH + units, units < WIDTH).to(tl.float32)
    tl.store(hidden + row * WIDTH + units, word * scale + position, units < WIDTH)


def add_norm(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = update.shape
    normed = torch.empty_like(update)
    add_norm_kernel[(rows,)](
        update, residual, *norm, normed, WIDTH=width, PADDED=triton.next_power_of_2(width)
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
    PADDED: tl.constexpr,
) -> None:
    units = tl.arange(0, PADDED)
    inside = units < WIDTH
    entries = tl.program_id(0).to(tl.int64) * WIDTH + units
    total = tl.load(update + entries, inside, 0.0).to(tl.float32)
    total += tl.load(residual + entries, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # In a narrow row, several warps read each number that one overwrites.
    tl.store(update + entries, total, inside)
    centred = tl.where(inside, total - tl.sum(total, 0) / WIDTH, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + epsilon)
    scaled *= tl.load(weight + units, inside, 0.0).to(tl.float32)
    tl.store(normed + entries, scaled + tl.load(bias + units, inside, 0.0).to(tl.float32), inside)


def split_linear(
    inputs: Tensor, weight: SplitWeight, activation: Activation | None, out: Tensor | None = None
) -> Tensor:
    rows, (outputs, depth) = len(inputs), weight.high.shape
    out = inputs.new_empty(rows, outputs) if out is None else out
    tile_rows, tile_outputs, warps = next(tile for most, tile in TILES if rows <= most)
    split_linear_kernel[(triton.cdiv(rows, tile_rows) * triton.cdiv(outputs, tile_outputs),)](
        *(inputs.contiguous(), weight.high, weight.high if weight.low is None else weight.low),
        *(weight.scales, weight.bias, out, rows, outputs),
        DEPTH=depth,
        HAS_LOW=weight.low is not None,
        ACTIVATION=ACTIVATIONS.get(activation, "none"),
        ROWS=tile_rows,
        OUTPUTS=tile_outputs,
        PASS=TILE_DEPTH if tile_rows < 128 else TILE_DEPTH // 2,
        num_warps=warps,
    )
    return out if activation is None or activation in ACTIVATIONS else activation(out)


@triton.jit(do_not_specialize=["row_count"])
def split_linear_kernel(
    inputs: tl.tensor,
    high_weights: tl.tensor,
    low_weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    output_count: tl.tensor,
    DEPTH: tl.constexpr,
    HAS_LOW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """Compute one tile. The inputs are split in registers, so that this is a single launch.

    Tensor cores round their sums toward zero (Ootomo and Yokota, 2022). So they sum only one pass,
    with its small terms first, and the passes are added up outside them.
    """
    # Neighbouring programs share their weights, which then come from the cache.
    row_tiles = (row_count + ROWS - 1) // ROWS
    rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    outputs = (tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    is_row, is_output = rows < row_count, outputs < output_count
    totals = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for start in range(0, DEPTH, PASS):
        units = start + tl.arange(0, PASS)
        values = tl.load(inputs + rows * DEPTH + units[None, :], is_row & (units < DEPTH), 0.0)
        # A power of two brings each row's largest value to between 2^13 and 2^14.
        largest = tl.max(tl.abs(values), 1)[:, None]
        exponents = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) & 255, 15)
        values *= ((267 - exponents) << 23).to(tl.float32, bitcast=True)
        high = values.to(tl.float16)
        low = (values - high.to(tl.float32)).to(tl.float16)

        entries = outputs.to(tl.int64) * DEPTH + units[:, None]
        wanted = is_output & (units[:, None] < DEPTH)
        weights = tl.load(high_weights + entries, wanted, 0.0)
        sums = tl.dot(low, weights)
        if HAS_LOW:
            sums = tl.dot(high, tl.load(low_weights + entries, wanted, 0.0), sums)
        sums = tl.dot(high, weights, sums)
        totals += sums * ((exponents - 13) << 23).to(tl.float32, bitcast=True)
    totals = totals * tl.load(scales + outputs, is_output) + tl.load(bias + outputs, is_output)
    if ACTIVATION == "relu":
        totals = tl.where(totals < 0, 0.0, totals)
    elif ACTIVATION == "gelu":
        totals *= 0.5 + 0.5 * tl.erf(totals * 0.7071067811865476)
    tl.store(out + rows * output_count + outputs, totals, is_row & is_output)
