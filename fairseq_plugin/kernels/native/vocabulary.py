"""The passes over fp32 logits, which come in whole blocks of 128."""

import torch
from torch import Tensor

from fairseq_plugin.kernels.native.library import address, call, floats

BLOCK = 128


def normalise_and_maxima(logits: Tensor) -> tuple[Tensor, Tensor]:
    """From `[rows, V]`, each row's logsumexp and its `[rows, V / 128]` block maxima.

    The first is NaN wherever a softmax would be. The maxima leave NaN out.
    """
    rows, blocks = logits.size(0), logits.size(1) // BLOCK
    source = address(logits, rows, blocks * BLOCK)
    normalisers, maxima = floats(rows), floats(rows, blocks)
    results = normalisers.data_ptr(), maxima.data_ptr()
    call("normalise", source, *results, rows, blocks, torch.get_num_threads())
    return normalisers, maxima


def top_k(
    logits: Tensor, offsets: Tensor, count: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The best `[B, count]` of `[B, K, V]` logits plus `[B, K]` offsets, and their places in K * V.

    NaN counts as -inf, whose place is 0. Equal sums come in the order of their places. `bounds`
    are `[B, K, V / 128]` values that no logit of a block exceeds; they save reading most blocks.
    """
    sentences, rows, vocabulary = logits.shape
    blocks, offsets = vocabulary // BLOCK, offsets.contiguous()
    if count < 1:
        raise ValueError(f"expected a positive count, not {count}")
    sums = floats(sentences, count)
    entries = torch.empty_like(sums, dtype=torch.long)
    call(
        "top_k",
        address(logits, sentences, rows, blocks * BLOCK),
        address(offsets, sentences, rows),
        None if bounds is None else address(bounds, sentences, rows, blocks),
        sums.data_ptr(),
        entries.data_ptr(),
        *(sentences, rows, blocks, count, torch.get_num_threads()),
    )
    return sums, entries
