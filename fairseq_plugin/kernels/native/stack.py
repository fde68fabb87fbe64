"""All of an encoder's or a decoder's layers in one call. The structures mirror stack.h's."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Norm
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
from fairseq_plugin.kernels.native.threads import thread_count

# Each block has an `input` and an `output` Linear, and source attention a `key_value` too.
Blocks = Sequence[tuple[Any, Norm | None]]
SELF_ATTENTION, SOURCE_ATTENTION, FEED_FORWARD = range(3)


class NormLayout(Layout):
    _fields_ = (*fields(Pointer, "weight bias"), ("epsilon", ctypes.c_float))

    @classmethod
    def of(cls, norm: Norm | None, width: int) -> "NormLayout":
        if norm is None:
            return cls()
        return cls(address(norm.weight, width), address(norm.bias, width), norm.epsilon)


class EmbeddingLayout(Layout):
    _fields_ = (
        *fields(Index, "words width position_count"),
        *fields(Pointer, "table positions"),
        ("scale", ctypes.c_float),
        ("norm", NormLayout),
    )


class BlockLayout(Layout):
    _fields_ = (("kind", Index), *fields(Pointer, "input output"), ("norm", NormLayout))


class StackLayout(Layout):
    _fields_ = (
        ("blocks", ctypes.POINTER(BlockLayout)),
        *fields(Index, "block_count is_pre_norm heads head_width"),
        ("first_norm", NormLayout),
    )


class MemoriesLayout(Layout):
    _fields_ = (
        ("by_block", ctypes.POINTER(Pointer)),
        *fields(Index, "past_size source_size positions source_width"),
        ("distance_bias", Pointer),
    )


class StepLayout(Layout):
    _fields_ = (
        *fields(Index, "sentences beam sentence_stride beam_stride report_width"),
        *fields(Pointer, "cache_slots indirection steps source_rows source_lengths report"),
        ("memories", MemoriesLayout),
    )


class SpansLayout(Layout):
    _fields_ = (("count", Index), ("offsets", Pointer))

    @classmethod
    def of(cls, offsets: Tensor) -> "SpansLayout":
        count = max(offsets.size(0) - 1, 0)
        return cls(count, indices(offsets, count + 1))


class PrefillLayout(Layout):
    _fields_ = (
        *fields(Index, "rows past_size source_size"),
        *fields(SpansLayout, "targets by_source sources"),
        *fields(Pointer, "cache_slots memories"),
    )


class Embedding(NamedTuple):
    """`norm(table[token] * scale + positions[position])`"""

    table: Tensor  # [V, E]
    scale: float = 1
    positions: Tensor | None = None  # [T, E]
    norm: Norm | None = None

    def layout(self, width: int, position_count: int) -> EmbeddingLayout:
        words, positions = len(self.table), self.positions
        return EmbeddingLayout(
            *(words, width, position_count, address(self.table, words, width)),
            None
            if positions is None
            else address(positions[:position_count], position_count, width),
            *(self.scale, NormLayout.of(self.norm, width)),
        )


class Stack:
    def __init__(self, blocks: Blocks, first_norm: Norm | None, is_pre_norm: bool, heads: int):
        if not self.can_serve(blocks, heads):
            raise ValueError("the native kernels cannot run these blocks")
        self.heads = heads
        self.width: int = blocks[0][0].input.native.inputs
        self.kinds = [_kind(block, self.width) for block, _ in blocks]
        self.embedding_width, self.has_source = self.width, SOURCE_ATTENTION in self.kinds
        self.source_matrices = {
            index: block.key_value.native
            for index, (block, _) in enumerate(blocks)
            if getattr(block, "key_value", None)
        }
        self.kept: list[object] = []  # what the layouts point to
        layouts = (BlockLayout * len(blocks))()
        for index, (block, norm) in enumerate(blocks):
            matrices = block.input.native, block.output.native
            self.kept += matrices
            pointers = (matrix.pointer for matrix in matrices)
            layouts[index] = BlockLayout(self.kinds[index], *pointers, self._norm(norm))
        sizes = len(blocks), is_pre_norm, heads, self.width // heads
        self.layout = StackLayout(layouts, *sizes, self._norm(first_norm))

    @staticmethod
    def can_serve(blocks: Blocks, heads: int) -> bool:
        """Return whether every product is native, activation and all, and has the usual shape."""
        products = [each for block, _ in blocks for each in (block.input, block.output)]
        if not products or any(each.native is None or each.activation for each in products):
            return False
        width = products[0].native.inputs
        has_heads = heads > 0 and width % heads == 0
        return has_heads and all(_kind(block, width) is not None for block, _ in blocks)

    def encode_tokens(
        self, embedding: Embedding, tokens: np.ndarray, lengths: np.ndarray
    ) -> Tensor:
        """Encode `[N]` tokens, which are sentences of these lengths, end to end."""
        offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()]))
        words, rows = torch.from_numpy(np.ascontiguousarray(tokens, np.int64)), len(tokens)
        layout, hidden = embedding.layout(self.width, lengths.max()), floats(rows, self.width)
        arguments = indices(offsets, len(lengths) + 1), indices(words, rows), hidden.data_ptr()
        call("embed", ctypes.byref(layout), *arguments, len(lengths), rows)
        return self.encode(hidden, offsets)

    def write_source(
        self, states: Tensor, places: np.ndarray, tables: Mapping[int, Tensor]
    ) -> None:
        """Write each block's keys and values of `[N, E]` states to `[N]` rows of its table."""
        rows, targets = len(places), torch.from_numpy(places)
        for block, matrix in self.source_matrices.items():
            size = len(tables[block])
            call(
                "write_source",
                *(matrix.pointer, address(states, rows, matrix.inputs), indices(targets, rows)),
                *(address(tables[block], size, matrix.outputs), rows, size, thread_count()),
            )

    def encode(self, hidden: Tensor, offsets: Tensor) -> Tensor:
        """Encode `[N, D]` rows with no padding. Sentences lie between the `[B + 1]` offsets."""
        if self.has_source:
            raise ValueError("an encoder has no source to attend to")
        hidden, offsets = hidden.contiguous(), offsets.contiguous()
        rows, sentences = hidden.size(0), max(offsets.size(0) - 1, 0)
        outputs = floats(rows, self.width)
        call(
            "encode",
            ctypes.byref(self.layout),
            indices(offsets, sentences + 1),
            address(hidden, rows, self.width),
            outputs.data_ptr(),
            *(sentences, rows, thread_count()),
        )
        return outputs

    def prefill(
        self,
        hidden: Tensor,  # [N, D] with no padding
        offsets: Tensor,  # [B + 1] between which the targets lie
        # By block, the [M, 2D] memory; then the offsets of each source's queries and of its keys.
        source: tuple[Mapping[int, Tensor], Tensor, Tensor] | None = None,
        past: Mapping[int, Tensor] | None = None,  # by block, a cache to write keys and values to
        cache_slots: Tensor | None = None,  # [N] their rows there
    ) -> Tensor:
        """Return a decoder's states at all the positions of some known targets."""
        hidden, rows = hidden.contiguous(), hidden.size(0)
        memories = (Pointer * len(self.kinds))()
        job = PrefillLayout(rows, targets=SpansLayout.of(offsets))
        job.memories = ctypes.addressof(memories)
        if past is not None and cache_slots is not None:
            job.past_size = self._enter(past, SELF_ATTENTION, memories)
            job.cache_slots = indices(cache_slots, rows)
        if self.has_source:
            if source is None:
                raise ValueError("this decoder needs a source")
            job.source_size = self._enter(source[0], SOURCE_ATTENTION, memories)
            job.by_source, job.sources = map(SpansLayout.of, source[1:])
        outputs, inputs = floats(rows, self.width), address(hidden, rows, self.width)
        layouts = ctypes.byref(self.layout), ctypes.byref(job)
        call("prefill", *layouts, inputs, outputs.data_ptr(), thread_count())
        return outputs

    def decode(
        self,
        hidden: Tensor,  # [B * K, D]
        past: Mapping[int, Tensor],  # by block, [cache_slots, 2D]
        cache_slots: Tensor,  # [B, K] where this step's keys and values go
        indirection: Tensor,  # [B, K, T]; sentence b sees `steps[b] + 1` positions
        steps: Tensor,  # [B]
        source: Mapping[int, Tensor] | None = None,  # by block, [rows, 2D]
        source_rows: Tensor | None = None,  # [B, S] each sentence's rows of the source
        source_lengths: Tensor | None = None,  # [B]
        distance_bias: Tensor | None = None,  # [T or more, H], for a key that many positions back
        wants_attention: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Take one step.

        Return the `[B * K, D]` states, and the last source attention as `[B, K, longest]`.
        """
        sentences, beam, positions = indirection.shape
        if (
            indirection.dtype != torch.long
            or not indirection.is_cpu
            or (positions > 1 and indirection.stride(2) != 1)
        ):
            raise ValueError(
                "expected an indirection of int64 on cpu, with its positions side by side"
            )
        cache_slots, steps = cache_slots.contiguous(), steps.contiguous()
        step = StepLayout(sentences, beam, *indirection.stride()[:2])
        step.indirection = indirection.data_ptr()
        step.cache_slots = indices(cache_slots, sentences, beam)
        step.steps = indices(steps, sentences)
        memories = step.memories
        memories.positions, memories.past_size = positions, min(map(len, past.values()), default=0)
        if distance_bias is not None:
            distance_bias = distance_bias[:positions].contiguous()
        self.enter(memories, past, source or {}, distance_bias)

        report = None
        if self.has_source:
            if source_rows is None or source_lengths is None:
                raise ValueError("this decoder needs a source")
            source_rows, source_lengths = source_rows.contiguous(), source_lengths.contiguous()
            memories.source_width = width = source_rows.size(-1)
            step.source_rows = indices(source_rows, sentences, width)
            step.source_lengths = indices(source_lengths, sentences)
            if wants_attention:
                step.report_width = min(max([0, *source_lengths.tolist()]), width)
                report = floats(sentences, beam, self.heads, step.report_width).zero_()
                step.report = report.data_ptr()

        states = hidden.clone(memory_format=torch.contiguous_format)
        layouts = ctypes.byref(self.layout), ctypes.byref(step)
        call("decode", *layouts, address(states, sentences * beam, self.width), thread_count())
        return states, None if report is None else report.mean(2)

    def enter(
        self,
        memories: MemoriesLayout,  # whose `past_size` and `positions` are set
        past: Mapping[int, Tensor],
        source: Mapping[int, Tensor],
        distance_bias: Tensor | None,
    ) -> None:
        """Note where a step's keys and values lie."""
        memories.by_block = by_block = (Pointer * len(self.kinds))()
        if self._enter(past, SELF_ATTENTION, by_block) != memories.past_size:
            raise ValueError(f"expected keys and values for {memories.past_size} cache slots")
        memories.source_size = self._enter(source, SOURCE_ATTENTION, by_block)
        if distance_bias is not None:
            memories.distance_bias = address(distance_bias, memories.positions, self.heads)

    def _enter(self, tensors: Mapping[int, Tensor], kind: int, memories: ctypes.Array) -> int:
        """Note where the memories of one kind of block lie, and give their number of rows."""
        rows = next(iter(tensors.values())).size(0) if tensors else 0
        for index, own_kind in enumerate(self.kinds):
            if own_kind == kind:
                memories[index] = address(tensors[index], rows, 2 * self.width)
        return rows

    def _norm(self, norm: Norm | None) -> NormLayout:
        if norm is not None:
            norm = Norm(norm.weight.detach().clone(), norm.bias.detach().clone(), norm.epsilon)
            self.kept.append(norm)
        return NormLayout.of(norm, self.width)


def _kind(block: Any, width: int) -> int | None:
    first, second = block.input.native, block.output.native
    if first.inputs != width or second.outputs != width:
        return None
    if hasattr(block, "key_value"):
        return SOURCE_ATTENTION if first.outputs == second.inputs == width else None
    if first.outputs == second.inputs:
        return FEED_FORWARD
    return SELF_ATTENTION if (first.outputs, second.inputs) == (3 * width, width) else None
