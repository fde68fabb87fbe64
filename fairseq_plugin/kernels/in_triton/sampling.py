"""Sampling in one kernel, which reads all of a row's logits once, and then only likely blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, Truncation
from fairseq_plugin.kernels.in_triton.vocabulary import BLOCKS_PER_PASS


def draw(
    logits: Tensor,
    parents: Tensor,
    seeds: Tensor,
    steps: Tensor,
    truncation: Truncation,
    ceilings: Tensor | None = None,
) -> Tensor:
    (top_k, top_p, epsilon), blocks = truncation, logits.size(2) // BLOCK
    tokens = torch.empty_like(parents)
    scratch = logits.new_empty(parents.numel(), 2, blocks, dtype=torch.float32)
    draw_kernel[tuple(parents.shape)](
        *(logits, parents, seeds, steps, scratch, tokens, logits.size(1)),
        top_k if top_k > 0 else logits.size(2),
        float(top_p if top_p > 0 else 2),
        float(epsilon),
        HAS_QUOTA=top_k > 0 or top_p > 0,
        IS_WHOLE=top_k <= 0 and top_p <= 0 and not epsilon,
        BLOCKS=blocks,
        BLOCK=BLOCK,
        PASS=BLOCKS_PER_PASS,
    )
    return tokens


@triton.jit
def _hashed(keys: tl.tensor, counters: tl.tensor) -> tl.tensor:
    """SplitMix64, as in `in_pytorch`."""
    bits = keys + (counters + 1).to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    return bits ^ (bits >> 31)


@triton.jit
def _noise(key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    high_bits = _hashed(key, counters).to(tl.int64, bitcast=True) >> 41
    return -tl.log((high_bits.to(tl.float32) + 4194304.5) * (1 / 8388608))


@triton.jit
def _read(row: tl.tensor, blocks: tl.tensor, wanted: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    entries = row + blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(entries, wanted[:, None], float("-inf")).to(tl.float32)
    return tl.where(values == values, values, float("-inf"))


@triton.jit(do_not_specialize=["rows", "top_k"])
def draw_kernel(
    logits: tl.tensor,
    parents: tl.tensor,
    seeds: tl.tensor,
    steps: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    epsilon: tl.tensor,
    HAS_QUOTA: tl.constexpr,
    IS_WHOLE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    sentence, member = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = sentence * tl.num_programs(1) + member
    row = logits + (sentence * rows + tl.load(parents + own)) * (BLOCKS * BLOCK)
    maxima, masses = scratch + own * 2 * BLOCKS, scratch + (own * 2 + 1) * BLOCKS

    peak, mass = tl.full((), -1e38, tl.float32), tl.full((), 0.0, tl.float32)
    for start in range(0, BLOCKS, PASS):
        blocks = start + tl.arange(0, PASS)
        values = _read(row, blocks, blocks < BLOCKS, BLOCK)
        tops = tl.maximum(tl.max(values, 1), -1e38)
        sums = tl.sum(tl.exp(values - tops[:, None]), 1)
        tl.store(maxima + blocks, tops, blocks < BLOCKS)
        tl.store(masses + blocks, sums, blocks < BLOCKS)
        new_peak = tl.maximum(peak, tl.max(tops, 0))
        mass = mass * tl.exp(peak - new_peak) + tl.sum(sums * tl.exp(tops - new_peak), 0)
        peak = new_peak
    tl.debug_barrier()

    # This is the least logit that may be drawn. In fp32, e to the -104 is zero.
    least = peak + tl.minimum(tl.maximum(tl.log(epsilon * mass), -104.0), 0.0)
    if HAS_QUOTA:
        # A token is kept if those above it fill neither quota. Bisect, with ends that snap to the
        # nearest logits: all below `low` are dropped, and `high` is kept.
        low, high = least, peak
        while low < high:
            middle = 0.5 * low + 0.5 * high
            middle = tl.where(middle < high, middle, low)
            count, share = tl.full((), 0, tl.int32), tl.full((), 0.0, tl.float32)
            above, below = high, tl.full((), float("-inf"), tl.float32)
            for start in range(0, BLOCKS, PASS):
                blocks = start + tl.arange(0, PASS)
                tops = tl.load(maxima + blocks, blocks < BLOCKS, float("-inf"))
                below = tl.maximum(below, tl.max(tl.where(tops > middle, float("-inf"), tops), 0))
                if tl.max(tops, 0) > middle:
                    values = _read(row, blocks, tops > middle, BLOCK)
                    is_above = values > middle
                    count += tl.sum(is_above.to(tl.int32))
                    share += tl.sum(tl.where(is_above, tl.exp(values - peak), 0.0))
                    above = tl.minimum(above, tl.min(tl.where(is_above, values, high)))
                    below = tl.maximum(below, tl.max(tl.where(is_above, float("-inf"), values)))
            is_kept = (count < top_k) & (share < top_p * mass)
            low, high = tl.where(is_kept, low, above), tl.where(is_kept, below, high)
        least = tl.maximum(least, high)

    seed = tl.load(seeds + sentence).to(tl.uint64, bitcast=True)
    key = _hashed(_hashed(seed, tl.load(steps + sentence)), member)
    best, block = tl.full((), 0.0, tl.float32), tl.full((), 0, tl.int32)
    for start in range(0, BLOCKS, PASS):
        blocks = start + tl.arange(0, PASS)
        tops = tl.load(maxima + blocks, blocks < BLOCKS, float("-inf"))
        if tl.max(tops, 0) >= least:
            if IS_WHOLE:
                sums = tl.load(masses + blocks, blocks < BLOCKS, 0.0) * tl.exp(tops - peak)
            else:
                values = _read(row, blocks, tops >= least, BLOCK)
                sums = tl.sum(tl.where(values >= least, tl.exp(values - peak), 0.0), 1)
            bids = sums / _noise(key, BLOCK + blocks)
            bid = tl.max(bids, 0)
            winner = tl.min(tl.where(bids == bid, blocks, BLOCKS - 1), 0)
            best, block = tl.maximum(best, bid), tl.where(bid > best, winner, block)

    lanes = tl.arange(0, BLOCK)
    words = tl.load(row + block * BLOCK + lanes).to(tl.float32)
    word_bids = tl.where(words >= least, tl.exp(words - peak), 0.0) / _noise(key, lanes)
    lane = tl.min(tl.where(word_bids == tl.max(word_bids, 0), lanes, BLOCK - 1), 0)
    tl.store(tokens + own, (block * BLOCK + lane).to(tl.int64))
