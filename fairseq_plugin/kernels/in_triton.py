"""The operations in Triton. Lengths are read on the device, so a CUDA graph serves any step."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, BeamState, Candidates, Forced, Norm, in_pytorch

POSITIONS_PER_PASS = 32
BLOCKS_PER_PASS = 32
CACHE_SLOTS_PER_PASS = 1024
# Our top-k finds one entry after another, so for more than this many a sort is quicker.
MOST_FUSED_CANDIDATES = 64

embed, apply_rules = in_pytorch.embed, in_pytorch.apply_rules
keep_first_finished = in_pytorch.keep_first_finished
write_rows, swap_rows, read_rows = in_pytorch.write_rows, in_pytorch.swap_rows, in_pytorch.read_rows


class Plan(NamedTuple):
    rows: Tensor
    lengths: Tensor
    heads: int
    bias: Tensor | None


def plan_attention(
    rows: Tensor, lengths: Tensor, heads: int, memory: Tensor, bias: Tensor | None = None
) -> Plan:
    return Plan(rows, lengths, heads, bias)


def attend(queries: Tensor, memory: Tensor, plan: Plan) -> Tensor:
    rows, width = queries.shape
    head_width = width // plan.heads
    mixed = queries.new_empty(rows, width)
    attend_kernel[(rows, plan.heads)](
        queries,
        memory,
        plan.rows,
        plan.lengths,
        queries if plan.bias is None else plan.bias,
        mixed,
        queries.stride(0),
        plan.rows.stride(0),
        plan.rows.stride(1),
        plan.rows.size(1),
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
    seen_rows: tl.tensor,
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
    """Attend with one head of one hypothesis, with an online softmax."""
    row = tl.program_id(0).to(tl.int64)
    sentence = row // beam_size
    own_rows = seen_rows + sentence * sentence_stride + row % beam_size * beam_stride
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
        entries = tl.load(own_rows + positions, visible, 0)[:, None] * (2 * WIDTH) + units[None, :]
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
    tl.store(update + entries, total, inside)
    centred = tl.where(inside, total - tl.sum(total, 0) / WIDTH, 0.0)
    scaled = centred / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + epsilon)
    scaled *= tl.load(weight + units, inside, 0.0).to(tl.float32)
    tl.store(normed + entries, scaled + tl.load(bias + units, inside, 0.0).to(tl.float32), inside)


def normalise(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    rows, blocks = logits.size(0), logits.size(1) // BLOCK
    normaliser = logits.new_empty(rows, dtype=torch.float32)
    maxima = logits.new_empty(rows, blocks, dtype=torch.float32)
    normalise_kernel[(rows,)](
        logits, normaliser, maxima, BLOCKS=blocks, BLOCK=BLOCK, PASS=BLOCKS_PER_PASS, num_warps=8
    )
    return normaliser, maxima


@triton.jit
def normalise_kernel(
    logits: tl.tensor,
    normaliser: tl.tensor,
    maxima: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """Compute one row's log-sum-exp online. No other pass reads all of the logits."""
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full((), -1e38, tl.float32)  # finite, since a whole pass may be -inf
    mass = tl.full((), 0.0, tl.float32)
    for start in range(0, BLOCKS, PASS):
        blocks = start + tl.arange(0, PASS)
        entries = (row * BLOCKS + blocks)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = tl.load(logits + entries, blocks[:, None] < BLOCKS, float("-inf")).to(tl.float32)
        block_maxima = tl.max(tl.where(values == values, values, float("-inf")), 1)
        tl.store(maxima + row * BLOCKS + blocks, block_maxima, blocks < BLOCKS)
        new_peak = tl.maximum(peak, tl.max(block_maxima, 0))
        mass = mass * tl.exp(peak - new_peak) + tl.sum(tl.sum(tl.exp(values - new_peak), 1), 0)
        peak = new_peak
    tl.store(normaliser + row, peak + tl.log(mass))


def top_k(
    logits: Tensor,
    offsets: Tensor,
    count: int,
    ceilings: Tensor | None = None,
    forced: Forced | None = None,
) -> Candidates:
    if count > MOST_FUSED_CANDIDATES:
        return in_pytorch.top_k(logits, offsets, count, ceilings, forced)
    sentences, rows, vocabulary = logits.shape
    if ceilings is None:
        ceilings = logits.unflatten(2, (-1, BLOCK)).amax(3)
    sums = logits.new_empty(sentences, rows * count, dtype=torch.float32)
    tokens = torch.empty_like(sums, dtype=torch.long)
    # Without force, these stand in for arguments that the kernel does not read.
    forced_rows, forced_tokens, forced_logits = forced or (offsets, offsets, offsets)
    best_of_row_kernel[(sentences, rows)](
        *(logits, offsets.contiguous(), ceilings, sums, tokens),
        *(forced_rows, forced_tokens, forced_logits.contiguous()),
        *(*forced_rows.stride(), *forced_tokens.stride()),
        HAS_FORCE=forced is not None,
        BLOCK=BLOCK,
        BLOCKS=vocabulary // BLOCK,
        PADDED_BLOCKS=triton.next_power_of_2(vocabulary // BLOCK),
        COUNT=count,
        PADDED_COUNT=triton.next_power_of_2(count),
        num_warps=1 if vocabulary <= 512 * BLOCK else 4,
    )
    best, places = sums.topk(count)
    return Candidates(best, tokens.gather(1, places), places // count)


@triton.jit(
    do_not_specialize=["rows_by_sentence", "rows_by_row", "tokens_by_sentence", "tokens_by_row"]
)
def best_of_row_kernel(
    logits: tl.tensor,
    offsets: tl.tensor,
    ceilings: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    forced_rows: tl.tensor,
    forced_tokens: tl.tensor,
    forced_logits: tl.tensor,
    rows_by_sentence: tl.tensor,
    rows_by_row: tl.tensor,
    tokens_by_sentence: tl.tensor,
    tokens_by_row: tl.tensor,
    HAS_FORCE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
) -> None:
    """Find one row's best tokens, by a best-first search over its blocks.

    Each round reads the block with the highest ceiling. If its best remaining logit reaches that
    ceiling, no other can beat it and it is taken. Either way the ceiling drops to what is left.
    """
    sentence, member = tl.program_id(0), tl.program_id(1)
    row = sentence.to(tl.int64) * tl.num_programs(1) + member
    blocks, lanes, ranks = (
        tl.arange(0, PADDED_BLOCKS),
        tl.arange(0, BLOCK),
        tl.arange(0, PADDED_COUNT),
    )
    tops = tl.load(ceilings + row * BLOCKS + blocks, blocks < BLOCKS, float("-inf")).to(tl.float32)
    tops = tl.where(tops == tops, tops, float("inf"))  # a block with a NaN has to be read
    offset = tl.load(offsets + row)
    best = tl.full((PADDED_COUNT,), float("-inf"), tl.float32)
    best_tokens = tl.zeros((PADDED_COUNT,), tl.int32)
    taken = tl.where(offset > float("-inf"), 0, COUNT).to(tl.int32)
    if HAS_FORCE:
        is_forced = tl.load(forced_rows + sentence * rows_by_sentence + member * rows_by_row) != 0
        token = tl.load(forced_tokens + sentence * tokens_by_sentence + member * tokens_by_row)
        best = tl.where(is_forced & (ranks == 0), tl.load(forced_logits + row).to(tl.float32), best)
        best_tokens = tl.where(is_forced & (ranks == 0), token.to(tl.int32), best_tokens)
        taken = tl.where(is_forced, COUNT, taken).to(tl.int32)

    last, last_token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
    while taken < COUNT:
        top = tl.max(tops, 0)
        block = tl.min(tl.where(tops == top, blocks, PADDED_BLOCKS), 0)
        words = block * BLOCK + lanes
        values = tl.load(logits + row * (BLOCKS * BLOCK) + words).to(tl.float32)
        # Tokens are taken in order, so this leaves out those already taken, and NaN.
        remains = (values < last) | ((values == last) & (words > last_token))
        values = tl.where(remains, values, float("-inf"))
        value = tl.max(values, 0)
        word = tl.min(tl.where(values == value, words, BLOCKS * BLOCK), 0)
        is_next = value >= top
        # This rank is written again in each round, until its token is found.
        best = tl.where(ranks == taken, value, best)
        best_tokens = tl.where(ranks == taken, word, best_tokens)
        last, last_token = tl.where(is_next, value, last), tl.where(is_next, word, last_token)
        taken = tl.where(is_next, taken + 1, taken)
        left = tl.max(tl.where(words == last_token, float("-inf"), values), 0)
        tops = tl.where(blocks == block, left, tops)

    best += offset
    tl.store(sums + row * COUNT + ranks, tl.where(best == best, best, float("-inf")), ranks < COUNT)
    tl.store(tokens + row * COUNT + ranks, best_tokens.to(tl.int64), ranks < COUNT)


def advance_beam(
    beam: BeamState, survivors: Candidates, done: Tensor, trellis: Candidates, width: int
) -> None:
    sentences, size, positions = beam.indirection.shape
    padded = triton.next_power_of_2(size)
    advance_kernel[(sentences,)](
        *beam[1:],
        *(each.contiguous() for each in (*survivors, done)),
        *trellis,
        positions,
        AHEAD=beam.next_pages.size(1),
        SIZE=size,
        PADDED=padded,
        PASS=max(1, CACHE_SLOTS_PER_PASS // padded),
    )


@triton.jit(do_not_specialize=["positions"])
def advance_kernel(
    steps: tl.tensor,
    done: tl.tensor,
    next_pages: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    parents: tl.tensor,
    cache_slots: tl.tensor,
    indirection: tl.tensor,
    new_scores: tl.tensor,
    new_tokens: tl.tensor,
    new_parents: tl.tensor,
    new_done: tl.tensor,
    trellis_scores: tl.tensor,
    trellis_tokens: tl.tensor,
    trellis_parents: tl.tensor,
    positions: tl.tensor,
    AHEAD: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """Advance one sentence's beam in place.

    Barriers keep a thread from writing what another has yet to read.
    """
    sentence = tl.program_id(0).to(tl.int64)
    members = tl.arange(0, PADDED).to(tl.int64)
    inside, rows = members < SIZE, sentence * SIZE + members
    step, was_done = tl.load(steps + sentence), tl.load(done + sentence) != 0
    is_done = was_done | (tl.load(new_done + sentence) != 0)
    page = tl.load(next_pages + sentence * AHEAD + (step + 1) % AHEAD)
    next_slots = tl.where(was_done, 0, page) * SIZE + members
    score, token = tl.load(new_scores + rows, inside, 0.0), tl.load(new_tokens + rows, inside, 0)
    parent = tl.load(new_parents + rows, inside, 0)
    parent_rows = sentence * SIZE + parent
    parent_slots = tl.load(cache_slots + parent_rows, inside, 0)

    start = tl.full((), 0, tl.int64)
    while start <= step:
        columns = (start + tl.arange(0, PASS))[None, :]
        wanted = inside[:, None] & (columns <= step)
        past = tl.load(indirection + parent_rows[:, None] * positions + columns, wanted, 0)
        tl.debug_barrier()
        tl.store(indirection + rows[:, None] * positions + columns, past, wanted)
        start += PASS
    tl.debug_barrier()
    tl.store(indirection + rows * positions + step + 1, next_slots, inside)
    tl.store(trellis_scores + next_slots, score, inside)
    tl.store(trellis_tokens + next_slots, token, inside)
    tl.store(trellis_parents + next_slots, parent_slots, inside)
    tl.store(cache_slots + rows, tl.where(is_done, members, next_slots), inside)
    tl.store(tokens + rows, token, inside)
    tl.store(scores + rows, tl.where(is_done, float("-inf"), score), inside)
    tl.store(parents + rows, parent, inside)
    tl.store(steps + sentence, tl.where(was_done, step, step + 1))
    tl.store(done + sentence, is_done)
