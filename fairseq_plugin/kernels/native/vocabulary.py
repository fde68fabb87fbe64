"""The passes over fp32 logits, which come in whole blocks of 128."""

import ctypes

import torch
from torch import Tensor

from fairseq_plugin.kernels.native.library import (
    Index,
    Layout,
    Pointer,
    address,
    call,
    fields,
    floats,
    indices,
)
from fairseq_plugin.kernels.native.matrix import Matrix
from fairseq_plugin.kernels.native.threads import thread_count

BLOCK = 128


class RescoringLayout(Layout):
    _fields_ = (
        *fields(Index, "words width best_count pinned_count"),
        *fields(Pointer, "weight bias centre"),
    )


class ScreenedLayer:
    """An output layer in int8, after which each row's best logits are computed again in fp32.

    The bias is padded to whole blocks. The mean output vector is taken out of the weights, which
    leaves less to round, and shifts all of a row's logits alike.
    """

    def __init__(self, weight: Tensor, bias: Tensor):
        if len(bias) % BLOCK:
            raise ValueError(f"expected a bias in whole blocks, not of {len(bias)}")
        self.weight, self.centre = weight.contiguous(), weight.mean(0)
        self.matrix = Matrix(self.weight, bias, None, "int8", self.centre)

    def rescoring(self, best_count: int, pinned_count: int) -> RescoringLayout:
        if best_count < 1:
            raise ValueError(f"expected a positive count, not {best_count}")
        words, width = self.weight.shape
        return RescoringLayout(
            *(words, width, min(best_count, words), pinned_count),
            *(self.weight.data_ptr(), self.matrix.layout.bias, address(self.centre, width)),
        )

    def __call__(
        self, inputs: Tensor, out: Tensor, best_count: int, pinned: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write the logits to `out`, and return what `normalise_and_maxima` does.

        The `[rows, n]` pinned tokens are computed again too, however unlikely they are.
        """
        inputs, rows, matrix = inputs.contiguous(), len(inputs), self.matrix
        normalisers, maxima = floats(rows), floats(rows, matrix.outputs // BLOCK)
        call(
            "screen",
            matrix.pointer,
            ctypes.byref(self.rescoring(best_count, pinned.size(-1))),
            address(inputs, rows, matrix.inputs),
            indices(pinned, rows, pinned.size(-1)),
            address(out, rows, matrix.outputs),
            *(normalisers.data_ptr(), maxima.data_ptr(), rows, thread_count()),
        )
        return normalisers, maxima


def normalise_and_maxima(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp of each of `[rows, V]`, and the `[rows, V / 128]` block maxima.

    The first is NaN wherever a softmax would be. The maxima leave NaN out.
    """
    rows, blocks = logits.size(0), max(logits.size(1) // BLOCK, 1)
    source = address(logits, rows, blocks * BLOCK)
    normalisers, maxima = floats(rows), floats(rows, blocks)
    results = normalisers.data_ptr(), maxima.data_ptr()
    call("normalise", source, *results, rows, blocks, thread_count())
    return normalisers, maxima


def top_k(
    logits: Tensor, offsets: Tensor, count: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the best `[B, count]` sums of `[B, K, V]` logits and `[B, K]` offsets, and where.

    NaN counts as -inf, whose place is 0. Equal sums come in the order of their places. `bounds` are
    `[B, K, V / 128]` values that no logit of a block exceeds; they save reading most blocks.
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
        *(sentences, rows, blocks, count, thread_count()),
    )
    return sums, entries
