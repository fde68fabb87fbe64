"""The search's bookkeeping, with one program for each sentence.

Barriers keep a thread from writing what another has yet to read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairseq_plugin.kernels import BeamState, Candidates, Endings, Forced, Rules

CACHE_SLOTS_PER_PASS = 1024


def apply_rules(
    logits: Tensor, normaliser: Tensor, beam: BeamState, rules: Rules, may_force: bool
) -> Forced | None:
    sentences, size, vocabulary = logits.shape
    kinds = (torch.bool, torch.long, logits.dtype)
    forced = Forced(*(logits.new_empty(sentences, size, dtype=kind) for kind in kinds))
    rules_kernel[(sentences,)](
        *(logits, normaliser.contiguous(), beam.slots, beam.steps, beam.scores, *forced),
        *rules._replace(unk_penalty=float(rules.unk_penalty)),
        *(size, vocabulary, beam.scores.stride(0), rules.prefixes.size(1)),
        PADDED=triton.next_power_of_2(size),
        num_warps=1,
    )
    return forced if may_force else None


@triton.jit(do_not_specialize=["min_length", "size", "scores_stride", "prefix_width"])
def rules_kernel(
    logits: tl.tensor,
    normaliser: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    scores: tl.tensor,
    forced_rows: tl.tensor,
    forced_tokens: tl.tensor,
    forced_logits: tl.tensor,
    pad: tl.tensor,
    unk: tl.tensor,
    eos: tl.tensor,
    unk_penalty: tl.tensor,
    min_length: tl.tensor,
    limits: tl.tensor,
    prefixes: tl.tensor,
    saw_nan: tl.tensor,
    size: tl.tensor,
    vocabulary: tl.tensor,
    scores_stride: tl.tensor,
    prefix_width: tl.tensor,
    PADDED: tl.constexpr,
) -> None:
    sentence, members = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside, rows = members < size, sentence * size + members
    slot, step = tl.load(slots + sentence), tl.load(steps + sentence)
    normalisers = tl.load(normaliser + rows, inside, 0.0)
    is_live = tl.load(scores + sentence * scores_stride + members, inside, 0.0) > float("-inf")
    tl.store(saw_nan + slot, 1, tl.max(((normalisers != normalisers) & is_live).to(tl.int32)) > 0)

    token = tl.load(prefixes + slot * prefix_width + tl.minimum(step, prefix_width - 1))
    token = tl.where(step >= tl.load(limits + slot), eos, token)
    own = logits + rows * vocabulary
    penalised = tl.load(own + unk, inside).to(tl.float32) - unk_penalty
    kept = tl.where(token == unk, penalised, tl.load(own + token, inside).to(tl.float32))
    tl.debug_barrier()
    tl.store(own + unk, penalised, inside)
    tl.store(own + pad, float("-inf"), inside)
    tl.store(own + eos, float("-inf"), inside & (step < min_length))
    tl.store(forced_rows + rows, token != pad, inside)
    tl.store(forced_tokens + rows, token, inside)
    tl.store(forced_logits + rows, tl.where(token == pad, float("-inf"), kept), inside)


def keep_first_finished(
    candidates: Candidates, beam: BeamState, endings: Endings, eos: int
) -> tuple[Candidates, Tensor]:
    survivors = Candidates(*(each.new_empty(beam.tokens.shape) for each in candidates))
    done, count = torch.empty_like(beam.done), candidates.scores.size(1)
    finish_kernel[(len(done),)](
        *(each.contiguous() for each in candidates),
        *(beam.slots, beam.steps, *endings, *survivors, done, eos),
        SIZE=beam.tokens.size(1),
        COUNT=count,
        PADDED=triton.next_power_of_2(count),
        num_warps=1,
    )
    return survivors, done


@triton.jit
def finish_kernel(
    scores: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    totals: tl.tensor,
    new_scores: tl.tensor,
    new_tokens: tl.tensor,
    new_parents: tl.tensor,
    done: tl.tensor,
    eos: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    sentence, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside, entries = ranks < COUNT, sentence * COUNT + ranks
    score, token = tl.load(scores + entries, inside, 0.0), tl.load(tokens + entries, inside, 0)
    parent, slot = tl.load(parents + entries, inside, 0), tl.load(slots + sentence)
    is_eos = inside & (token == eos)

    finishing = is_eos & (ranks < SIZE) & (score > float("-inf"))
    count = tl.load(counts + slot)
    columns = slot * (1 + 2 * SIZE) + count + tl.cumsum(finishing.to(tl.int32), 0)
    count += tl.sum(finishing.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(places + columns, tl.load(steps + sentence) * SIZE + parent, finishing)
    tl.store(totals + columns, score, finishing)
    tl.store(counts + slot, count)

    # Those that go on come first, and then those that end, which leave their rows empty.
    ends = tl.cumsum(is_eos.to(tl.int32), 0)
    members = tl.where(is_eos, COUNT - tl.max(ends, 0) + ends - 1, ranks - ends)
    survives, rows = inside & (members < SIZE), sentence * SIZE + members
    is_live = survives & (token != eos) & (score > float("-inf"))
    tl.store(new_scores + rows, tl.where(is_live, score, float("-inf")), survives)
    tl.store(new_tokens + rows, tl.where(is_live, token, eos), survives)
    tl.store(new_parents + rows, parent, survives)
    tl.store(done + sentence, (tl.max(is_live.to(tl.int32), 0) == 0) | (count >= SIZE))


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
