"""The passes over the logits."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, Candidates, Forced, Mixture, in_pytorch

BLOCKS_PER_PASS = 32
# Our top-k finds one entry after another, so for more than this many a sort is quicker.
MOST_FUSED_CANDIDATES = 64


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


def mix(
    members: Sequence[Tensor], normalisers: Sequence[Tensor], mixture: Mixture, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    sentences, size, blocks = *out.shape[:2], out.size(2) // BLOCK
    normaliser, ceilings = out.new_empty(sentences, size), out.new_empty(sentences, size, blocks)
    mix_kernel[(sentences * size, triton.cdiv(blocks, BLOCKS_PER_PASS))](
        tuple(members),
        tuple(each.size(2) for each in members),
        tuple(each.contiguous() for each in normalisers),
        tuple(map(math.log if mixture.sums_probabilities else float, mixture.weights)),
        *(out, normaliser, ceilings, mixture.vocabulary),
        MEMBERS=len(members),
        SUMS_PROBABILITIES=mixture.sums_probabilities,
        BLOCKS=blocks,
        BLOCK=BLOCK,
        PASS=BLOCKS_PER_PASS,
        num_warps=8,
    )
    return normaliser, ceilings


@triton.jit
def mix_kernel(
    members: tl.tensor,
    widths: tl.tensor,
    normalisers: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    normaliser: tl.tensor,
    ceilings: tl.tensor,
    vocabulary: tl.tensor,
    MEMBERS: tl.constexpr,
    SUMS_PROBABILITIES: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """The first four arguments are tuples, with an entry for each member."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * PASS + tl.arange(0, PASS)
    words = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    totals, peaks = tl.zeros((PASS, BLOCK), tl.float32), tl.full((PASS, BLOCK), -1e38, tl.float32)
    check = tl.full((), 0.0, tl.float32)
    for index in tl.static_range(MEMBERS):
        own = tl.load(normalisers[index] + row)
        check += own * 0.0
        entries = members[index] + row * widths[index] + words
        log_probs = tl.load(entries, words < widths[index], 0.0).to(tl.float32) - own
        if SUMS_PROBABILITIES:
            log_probs += weights[index]
            new_peaks = tl.maximum(peaks, log_probs)
            totals = totals * tl.exp(peaks - new_peaks) + tl.exp(log_probs - new_peaks)
            peaks = new_peaks
        else:
            totals += log_probs * weights[index]
    if SUMS_PROBABILITIES:
        totals = peaks + tl.log(totals)
    totals = tl.where(words < vocabulary, totals, float("-inf"))
    tl.store(out + row * (BLOCKS * BLOCK) + words, totals, words < BLOCKS * BLOCK)
    maxima = tl.max(tl.where(totals == totals, totals, float("-inf")), 1)
    tl.store(ceilings + row * BLOCKS + blocks, maxima, blocks < BLOCKS)
    tl.store(normaliser + row, check, tl.program_id(1) == 0)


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
    best = Candidates(*(each.new_empty(sentences, count) for each in (sums, tokens, tokens)))
    merge_kernel[(sentences,)](
        *(sums, tokens, *best),
        OFFERS=rows * count,
        PADDED=triton.next_power_of_2(rows * count),
        COUNT=count,
        num_warps=1 if rows * count <= 256 else 4,
    )
    return best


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


@triton.jit
def merge_kernel(
    sums: tl.tensor,
    tokens: tl.tensor,
    best_sums: tl.tensor,
    best_tokens: tl.tensor,
    best_parents: tl.tensor,
    OFFERS: tl.constexpr,
    PADDED: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Rank the offers of one sentence's rows, of which each made COUNT, and keep the best."""
    sentence, offers = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(sums + sentence * OFFERS + offers, offers < OFFERS, float("-inf"))
    ranks = tl.full((PADDED,), COUNT, tl.int32)
    for rank in range(COUNT):
        top = tl.max(tl.where(ranks == COUNT, values, float("-inf")), 0)
        first = tl.min(tl.where((ranks == COUNT) & (values == top), offers, PADDED), 0)
        ranks = tl.where(offers == first, rank, ranks)
    is_kept, entries = ranks < COUNT, sentence * COUNT + ranks
    tl.store(best_sums + entries, values, is_kept)
    tl.store(best_tokens + entries, tl.load(tokens + sentence * OFFERS + offers, is_kept), is_kept)
    tl.store(best_parents + entries, (offers // COUNT).to(tl.int64), is_kept)
