"""The operations in PyTorch: tuned for fp32 on a CPU, and right everywhere."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import (
    BLOCK,
    Activation,
    BeamState,
    Candidates,
    Endings,
    Forced,
    Mixture,
    MovableTable,
    Norm,
    PastView,
    Rows,
    Rules,
    SourceView,
    SplitWeight,
    Truncation,
)
from fairseq_plugin.kernels.mixing import mix_log_probs
from fairseq_plugin.kernels.transfers import Download, upload

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))

# torch says once that its sparse layout is in beta. Spend that here, not in the user's log.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    torch.zeros(1, 1).to_sparse_csr()


class GatherPlan(NamedTuple):
    rows: Tensor  # [B, K, T]
    hidden: Tensor  # [B, 1, 1, T]
    bias: Tensor | None  # [B, 1, H, T]
    heads: int


class SparsePlan(NamedTuple):
    pattern: Tensor  # CSR [B * K * H, memory rows * 2H]: the bias at a visible key, or -inf
    starts: Tensor  # the pattern's row offsets
    keys: Tensor  # the pattern's columns
    heads: int


def _is_tuned(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


def _hidden(rows: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(rows.size(-1), device=rows.device) >= lengths.view(-1, 1, 1, 1)


def embed(table: Tensor, tokens: Tensor, scale: float, positions: Tensor, steps: Tensor) -> Tensor:
    hidden = table.index_select(0, tokens.reshape(-1)).mul_(scale)
    hidden.view(*tokens.shape, -1).add_(positions.index_select(0, steps).unsqueeze(1))
    return hidden


def attend_to_past(projected: Tensor, memory: MovableTable, past: PastView) -> Tensor:
    width, table = projected.size(1) // 3, memory.rows
    if not past.plans:
        past.plans["past"] = _plan(past.indirection, past.steps + 1, past.heads, table, past.bias)
    table.index_copy_(0, past.cache_slots.reshape(-1), projected[:, width:])
    return _attend(projected[:, :width], table, past.plans["past"])


def attend_to_source(
    queries: Tensor, memory: MovableTable, source: SourceView, wants_weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    table, heads, sentences = memory.rows, source.heads, len(source.slots)
    if not source.plans:
        rows, lengths = (each.index_select(0, source.slots) for each in source[:2])
        by_row = rows.unsqueeze(1).expand(-1, len(queries) // sentences, -1)
        source.plans["source"] = rows, lengths, _plan(by_row, lengths, heads, table)
    (rows, lengths, plan), weights = source.plans["source"], None
    if wants_weights:
        keys, by_sentence = (
            _split_heads(table[rows], heads)[0],
            queries.unflatten(0, (sentences, -1)),
        )
        weights = _weights(by_sentence, keys, _hidden(rows, lengths)).mean(1)
    return _attend(queries, table, plan), weights


def _plan(
    rows: Tensor, lengths: Tensor, heads: int, memory: Tensor, bias: Tensor | None = None
) -> GatherPlan | SparsePlan:
    hidden = _hidden(rows, lengths)
    if bias is not None:
        distances = lengths.view(-1, 1, 1) - 1 - torch.arange(rows.size(2), device=rows.device)
        bias = bias[distances.clamp_(min=0)].mT
    if not _is_tuned(memory):
        return GatherPlan(rows, hidden, bias, heads)
    # [B, K, T] -> [B, K, H, T] rows of the memory, seen as one head's key or value a row
    keys = torch.add(torch.arange(heads).unsqueeze(1), rows.unsqueeze(2), alpha=2 * heads)
    bias = (
        torch.where(hidden, -torch.inf, 0.0 if bias is None else bias).expand_as(keys).reshape(-1)
    )
    keys = keys.reshape(-1)
    starts = torch.arange(0, keys.numel() + 1, rows.size(2))
    size = (starts.numel() - 1, memory.size(0) * 2 * heads)
    pattern = torch.sparse_csr_tensor(starts, keys, bias, size, check_invariants=False)
    return SparsePlan(pattern, starts, keys, heads)


def _attend(queries: Tensor, memory: Tensor, plan: GatherPlan | SparsePlan) -> Tensor:
    if isinstance(plan, SparsePlan):
        return _attend_in_place(queries, memory, plan)
    # [B, K, T, 2D] -> twice [B * K, H, T, D / H]
    keys, values = _split_heads(memory[plan.rows.flatten(0, 1)], plan.heads)
    beam_size = plan.rows.size(1)
    hidden = plan.hidden.repeat_interleave(beam_size, 0)
    bias = None if plan.bias is None else plan.bias.transpose(1, 2).repeat_interleave(beam_size, 0)
    weights = _weights(queries.unsqueeze(1), keys, hidden, bias).to(memory.dtype)
    # A hidden row may hold an earlier batch's NaN, and 0 * NaN is NaN.
    return (weights @ values.masked_fill(hidden.mT, 0)).view(queries.shape)


def _split_heads(entries: Tensor, heads: int) -> tuple[Tensor, ...]:
    # [N, T, 2D] -> twice [N, H, T, D / H]
    return entries.unflatten(2, (2, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def _weights(queries: Tensor, keys: Tensor, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
    # [N, Q, D] -> [N, H, Q, D / H]
    queries = (queries * keys.size(3) ** -0.5).unflatten(2, (keys.size(1), -1)).transpose(1, 2)
    scores = queries @ keys.mT if bias is None else queries @ keys.mT + bias
    return scores.masked_fill_(hidden, -torch.inf).softmax(3, dtype=torch.float32)


def _attend_in_place(queries: Tensor, memory: Tensor, plan: SparsePlan) -> Tensor:
    """Attend by two sparse products, which read only the planned keys and values, in place."""
    head_width = queries.size(1) // plan.heads
    table = memory.view(-1, head_width)
    by_head = queries.reshape(-1, head_width)
    scores = torch.sparse.sampled_addmm(plan.pattern, by_head, table.t(), alpha=head_width**-0.5)
    weights = scores.values().view(by_head.size(0), -1).softmax(1)
    values = table[plan.heads :]  # each value lies H rows after its key
    mixed, *_ = torch.embedding_bag(
        values,
        plan.keys,
        plan.starts,
        per_sample_weights=weights.view(-1),
        include_last_offset=True,
        scale_grad_by_freq=False,
        mode=0,
        sparse=False,
    )
    return mixed.view(queries.shape)


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep cuDNN out of torch's attention, since it spends 20 ms planning for each new shape."""
    # `sdpa_kernel` would also set the other backends, which are the user's to choose.
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if was_enabled:
            torch.backends.cuda.enable_cudnn_sdp(True)


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Call torch's `scaled_dot_product_attention`, for shapes that change from batch to batch."""
    with without_cudnn_attention():
        return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)


def layer_norm(hidden: Tensor, norm: Norm) -> Tensor:
    return functional.layer_norm(hidden, norm.weight.shape, *norm)


def add_norm(update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    total = update.add_(residual)
    return total, layer_norm(total, norm)


def split_linear(
    inputs: Tensor, weight: SplitWeight, activation: Activation | None, out: Tensor | None = None
) -> Tensor:
    whole = weight.high.float() if weight.low is None else weight.high.float().add_(weight.low)
    outputs = torch.addmm(weight.bias, inputs, whole.mul_(weight.scales.unsqueeze(1)).T, out=out)
    return outputs if activation is None else activation(outputs)


def normalise(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    if not _is_tuned(logits):
        normaliser = logits.float().logsumexp(1)
        return normaliser + normaliser * 0, None  # NaN after an overflow, as a softmax would be
    # This is twice as fast as logsumexp, which allocates. One NaN fills its row, and stays.
    torch.log_softmax(logits, 1, out=logits)
    return logits[:, 0].clamp(0, 0), None


def mix(
    members: Sequence[Tensor], normalisers: Sequence[Tensor], mixture: Mixture, out: Tensor
) -> tuple[Tensor, Tensor | None]:
    weights, sums_probabilities, words = mixture
    members = [each[:, :, :words] for each in members]
    mix_log_probs(members, weights, sums_probabilities, normalisers, out[:, :, :words])
    out[:, :, words:].fill_(-torch.inf)
    return torch.stack([*normalisers]).sum(0).clamp_(0, 0), None


def apply_rules(
    logits: Tensor, normaliser: Tensor, beam: BeamState, rules: Rules, may_force: bool
) -> Forced | None:
    has_nan = (normaliser.isnan() & (beam.scores > -torch.inf)).any(1)
    # A prompt's positions share a slot, so this adds and does not assign.
    rules.saw_nan.index_add_(0, beam.slots, has_nan.long())
    logits[:, :, rules.pad].fill_(-torch.inf)
    if rules.unk_penalty:
        logits[:, :, rules.unk].sub_(rules.unk_penalty)
    forced = None
    if may_force:
        tokens = rules.prefixes[beam.slots, beam.steps.clamp(max=rules.prefixes.size(1) - 1)]
        tokens.masked_fill_(beam.steps >= rules.limits[beam.slots], rules.eos)
        tokens = tokens.unsqueeze(1).repeat(1, normaliser.size(1))
        forced = Forced(tokens != rules.pad, tokens, logits.gather(2, tokens.unsqueeze(2))[:, :, 0])
    logits[:, :, rules.eos].masked_fill_((beam.steps < rules.min_length).unsqueeze(1), -torch.inf)
    return forced


def top_k(
    logits: Tensor,
    offsets: Tensor,
    count: int,
    ceilings: Tensor | None = None,
    forced: Forced | None = None,
) -> Candidates:
    return top_k_by(lambda free: _best_entries(logits, free, count), logits, offsets, forced)


def top_k_by(
    best_entries: Callable[[Tensor], tuple[Tensor, Tensor]],
    logits: Tensor,
    offsets: Tensor,
    forced: Forced | None,
) -> Candidates:
    """Complete a `top_k` whose core maps offsets to the best sums and their places in `[K * V]`."""
    _, rows, vocabulary = logits.shape
    if forced is None:
        sums, entries = best_entries(offsets)
    else:
        sums, entries = best_entries(offsets.masked_fill(forced.rows, -torch.inf))
        forced_sums = (forced.logits + offsets).masked_fill(~forced.rows, -torch.inf)
        row_starts = torch.arange(0, rows * vocabulary, vocabulary, device=sums.device)
        sums, chosen = without_nan(torch.cat([sums, forced_sums], 1)).topk(sums.size(1))
        entries = torch.cat([entries, row_starts + forced.tokens], 1).gather(1, chosen)
    return Candidates(sums, entries % vocabulary, entries // vocabulary)


def _best_entries(logits: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find the best n entries, which must lie in the n blocks with the largest maxima."""
    blocks = logits.unflatten(2, (-1, BLOCK))
    maxima = without_nan(blocks.amax(3) + offsets.unsqueeze(2)).flatten(1)
    best_blocks = maxima.topk(min(count, maxima.size(1)), sorted=False).indices
    # [B, n, BLOCK] -> [B, n * BLOCK]
    chosen = blocks.flatten(1, 2).gather(1, best_blocks.unsqueeze(2).expand(-1, -1, BLOCK))
    sums = (chosen + offsets.gather(1, best_blocks // blocks.size(2)).unsqueeze(2)).flatten(1)
    best, places = without_nan(sums).topk(min(count, sums.size(1)))
    return best, (places % BLOCK).add_(best_blocks.gather(1, places // BLOCK), alpha=BLOCK)


def draw(
    logits: Tensor,
    parents: Tensor,
    seeds: Tensor,
    steps: Tensor,
    truncation: Truncation,
    ceilings: Tensor | None = None,
    top_k: Callable[..., Candidates] = top_k,
) -> Tensor:
    weights, best = logits.softmax(2, dtype=torch.float32), None
    if truncation.epsilon:
        weights.mul_(weights >= weights.amax(2, keepdim=True).clamp_(max=truncation.epsilon))
    if truncation.top_k > 0:
        sums, tokens = best_of_rows(top_k, logits, truncation.top_k, ceilings)
        best = weights.gather(2, tokens).masked_fill_(sums.isneginf(), 0)
    elif truncation.top_p > 0:
        best = weights.sort(2, descending=True).values
    if best is not None:
        if truncation.top_p > 0:
            best = best.masked_fill(best.cumsum(2) - best >= truncation.top_p, torch.inf)
        weights.masked_fill_(weights < best.amin(2, keepdim=True), 0)

    weights = weights.unflatten(2, (-1, BLOCK))
    own = (torch.arange(len(parents), device=parents.device).unsqueeze(1), parents)
    noise = _noise(_hashed(seeds, steps), parents.size(1), BLOCK + weights.size(2))
    blocks = (weights.sum(3)[own] / noise[:, :, BLOCK:]).argmax(2)
    return (weights[(*own, blocks)] / noise[:, :, :BLOCK]).argmax(2) + blocks * BLOCK


def best_of_rows(
    top_k: Callable[..., Candidates], logits: Tensor, count: int, ceilings: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each row's `[B, K, count]` best logits and their tokens, by any kind of `top_k`."""
    # [B, K, V] -> [B * K, 1, V], as if each row were a sentence
    rows = logits.view(-1, 1, logits.size(2))
    ceilings = None if ceilings is None else ceilings.view(len(rows), 1, -1)
    best, tokens, _ = top_k(
        rows, rows.new_zeros(len(rows), 1, dtype=torch.float32), count, ceilings
    )
    return best.view(*logits.shape[:2], -1), tokens.view(*logits.shape[:2], -1)


def _noise(keys: Tensor, rows: int, count: int) -> Tensor:
    """Return `[B, rows, count]` exponential variates."""
    keys = _hashed(keys.unsqueeze(1), torch.arange(rows, device=keys.device))
    bits = _hashed(keys.unsqueeze(2), torch.arange(count, device=keys.device))
    return ((bits >> 41) + (2**22 + 0.5)).div_(2**23).log_().neg_()


def _hashed(keys: Tensor, counters: Tensor) -> Tensor:
    bits = keys + (counters + 1) * INCREMENT
    for shift, factor in ROUNDS:
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits ^ ((bits >> 31) & (2**33 - 1))


def keep_first_finished(
    candidates: Candidates, beam: BeamState, endings: Endings, eos: int
) -> tuple[Candidates, Tensor]:
    size, is_eos = beam.tokens.size(1), candidates.tokens == eos
    counts = note_endings(candidates, is_eos[:, :size], beam, endings)
    going_on = candidates._replace(scores=candidates.scores.masked_fill(is_eos, -torch.inf))
    survivors = going_on.chosen(is_eos.view(torch.uint8).argsort(dim=1, stable=True)[:, :size])
    is_empty = survivors.scores.isneginf()
    survivors.tokens.masked_fill_(is_empty, eos)
    return survivors, is_empty.all(1) | (counts >= size)


def note_endings(
    candidates: Candidates, is_ending: Tensor, beam: BeamState, endings: Endings
) -> Tensor:
    """Record those of the first K candidates that end. Return each sentence's count so far."""
    size, slots = is_ending.size(1), beam.slots.unsqueeze(1)
    totals, parents = candidates.scores[:, :size], candidates.parents[:, :size]
    finishing = is_ending & (totals > -torch.inf)
    counts = finishing.cumsum(1).add_(endings.counts[slots])
    columns = (slots, counts * finishing)
    endings.places[columns] = torch.add(parents, beam.steps.unsqueeze(1), alpha=size)
    endings.totals[columns] = totals
    endings.counts.index_copy_(0, beam.slots, counts[:, -1])
    return counts[:, -1]


def advance_beam(
    beam: BeamState, survivors: Candidates, done: Tensor, trellis: Candidates, width: int
) -> None:
    size, next_position = beam.tokens.size(1), (beam.steps + 1).unsqueeze(1)
    rows = torch.arange(size, device=done.device)
    pages = beam.next_pages.gather(1, next_position % beam.next_pages.size(1))
    next_slots = torch.add(rows, pages.masked_fill_(beam.done.unsqueeze(1), 0), alpha=size)
    entries = survivors._replace(parents=beam.cache_slots.gather(1, survivors.parents))
    for table, values in zip(trellis, entries, strict=True):
        table.index_copy_(0, next_slots.view(-1), values.reshape(-1))
    past = beam.indirection[:, :, :width]
    past.copy_(past.gather(1, survivors.parents.unsqueeze(2).expand_as(past)))
    beam.indirection.scatter_(2, next_position.expand(-1, size)[..., None], next_slots[..., None])
    beam.steps.add_(~beam.done)
    is_done = beam.done.logical_or_(done).unsqueeze(1)
    torch.where(is_done, rows, next_slots, out=beam.cache_slots)
    beam.tokens.copy_(survivors.tokens)
    beam.scores.copy_(survivors.scores).masked_fill_(is_done, -torch.inf)
    beam.parents.copy_(survivors.parents)


def put_rows(table: MovableTable, indices: Tensor, values: Tensor) -> None:
    table.rows[:, : values.size(1)].index_copy_(0, indices, values)


def write_rows(writes: Sequence[tuple[Rows, np.ndarray]]) -> None:
    for (table, indices), values in writes:
        rows, shape = upload(indices, table.device), (len(indices), *table.shape[1:])
        new = upload(values.reshape(*values.shape, *[1] * (table.dim() - values.ndim)), rows.device)
        table.index_copy_(0, rows, new.to(table.dtype).expand(shape))


def swap_rows(tables: Sequence[Tensor], first: np.ndarray, second: np.ndarray) -> None:
    targets, sources = upload(np.block([[first, second], [second, first]]), tables[0].device)
    for table in tables:
        table.index_copy_(0, targets, table.index_select(0, sources))


def read_rows(reads: Sequence[Rows]) -> Download:
    return Download([table.index_select(0, upload(rows, table.device)) for table, rows in reads])


def without_nan(sums: Tensor) -> Tensor:
    return sums.nan_to_num_(nan=-torch.inf, neginf=-torch.inf)
