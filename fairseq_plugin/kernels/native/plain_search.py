"""Whole steps of the plain beam search, in one call. The structures mirror search.cpp's."""

import ctypes
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import BLOCK, BeamState, Candidates, Endings, Rules
from fairseq_plugin.kernels.native.library import (
    Index,
    Layout,
    Pointer,
    address,
    call,
    fields,
    indices,
)
from fairseq_plugin.kernels.native.lstm import Lstm
from fairseq_plugin.kernels.native.matrix import Matrix
from fairseq_plugin.kernels.native.stack import Embedding, EmbeddingLayout, MemoriesLayout, Stack
from fairseq_plugin.kernels.native.threads import thread_count
from fairseq_plugin.kernels.native.vocabulary import RescoringLayout, ScreenedLayer


class BeamStateLayout(Layout):
    _fields_ = (
        *fields(Index, "sentences size pages_ahead"),
        *fields(Pointer, "slots steps done next_pages tokens scores parents cache_slots"),
        ("indirection", Pointer),
    )

    @classmethod
    def of(cls, beam: BeamState) -> "BeamStateLayout":
        count, size, positions = beam.indirection.shape
        pages_ahead = beam.next_pages.size(-1)
        if not (count and size and pages_ahead):
            raise ValueError("expected a beam with hypotheses and pages in it")
        return cls(
            *(count, size, pages_ahead),
            *(indices(each, count) for each in (beam.slots, beam.steps)),
            address(beam.done, count, dtype=torch.bool),
            indices(beam.next_pages, count, pages_ahead),
            indices(beam.tokens, count, size),
            address(beam.scores, count, size),
            *(indices(each, count, size) for each in (beam.parents, beam.cache_slots)),
            indices(beam.indirection, count, size, positions),
        )


class RulesLayout(Layout):
    _fields_ = (
        *fields(Index, "pad unk eos min_length prefix_width"),
        *fields(Index, "ends_only_at_limit no_repeat_ngram_size"),
        *fields(Pointer, "limits prefixes saw_nan"),
        ("unk_penalty", ctypes.c_float),
    )


class EndingsLayout(Layout):
    _fields_ = fields(Pointer, "counts places totals")


class TrellisLayout(Layout):
    _fields_ = (*fields(Pointer, "scores tokens parents attention"), ("attention_width", Index))


class ModelLayout(Layout):
    _fields_ = (
        ("embedding", EmbeddingLayout),
        *fields(Pointer, "stack lstm source_rows source_lengths source_columns"),
        *fields(Pointer, "project_out output"),
        ("rescoring", ctypes.POINTER(RescoringLayout)),
        *fields(Pointer, "pinned logits"),
    )


class SearchLayout(Layout):
    _fields_ = (
        ("slots", Index),
        ("beam", BeamStateLayout),
        ("rules", RulesLayout),
        ("endings", EndingsLayout),
        ("trellis", TrellisLayout),
        ("memories", MemoriesLayout),
        ("model", ModelLayout),
    )


class Source(NamedTuple):
    tables: Mapping[int, Tensor]  # by block, [rows, 2D] keys and values
    rows: Tensor  # [slots, S] each sentence's rows of them
    lengths: Tensor  # [slots]
    columns: Tensor | None  # [slots, S] where the attention to each row is recorded, if it is


class Model(NamedTuple):
    """A decoder, from its embedding to its output layer, with what it keeps between steps."""

    embedding: Embedding
    layers: Stack | Lstm
    project_out: Matrix | None
    output: Matrix | ScreenedLayer  # with outputs in whole blocks
    logits: Tensor  # [slots * K or more, padded V] to work in
    source: Source | None
    # Only a transformer has the rest.
    past: Mapping[int, Tensor] | None = None  # by block, [cache slots, 2D] keys and values
    distance_bias: Tensor | None = None  # [T, H]
    # A screened layer computes this many of a row's best logits again, and the pinned tokens'.
    best_count: int = 0
    pinned: Tensor | None = None  # [slots, P + 1, n] by step, as the rules' prefixes are


class Bans(NamedTuple):
    """What `EndOnlyAtLimit` and `BanRepeatedNgrams` add to the rules."""

    ends_only_at_limit: bool = False
    no_repeat_ngram_size: int = 0


def search(
    model: Model,
    beam: BeamState,
    rules: Rules,
    bans: Bans,
    endings: Endings,
    trellis: Candidates,
    attention: Tensor | None,  # [cache slots, S] the trellis's
    most_steps: int,
    patience: int = 1,
    bell: np.ndarray | None = None,
) -> int:
    """Take steps until `patience` sentences have ended, or another thread sets the bell's int32.

    Return their number, which is at least one. The beam must have pages for `most_steps` of them.
    """
    slots, prefix_width = rules.prefixes.shape
    cache_slots, (_, size, positions) = len(trellis.tokens), beam.indirection.shape
    embedding = model.embedding.layout(model.layers.embedding_width, positions)
    if not all(0 <= token < embedding.words for token in (rules.pad, rules.unk, rules.eos)):
        raise IndexError("a special token is outside the dictionary")
    if not prefix_width or most_steps < 1 or bans.no_repeat_ngram_size < 0:
        raise ValueError("expected a column of prefixes, a step to take and a size of n-grams")
    if bell is not None and (bell.dtype, bell.size) != (np.int32, 1):
        raise ValueError("expected a bell of one int32")
    job = SearchLayout(slots, BeamStateLayout.of(beam))
    job.rules = RulesLayout(
        *(rules.pad, rules.unk, rules.eos, rules.min_length, prefix_width, *bans),
        indices(rules.limits, slots),
        indices(rules.prefixes, slots, prefix_width),
        indices(rules.saw_nan, slots),
        rules.unk_penalty,
    )
    job.endings = EndingsLayout(
        indices(endings.counts, slots),
        indices(endings.places, slots, 1 + 2 * size),
        address(endings.totals, slots, 1 + 2 * size),
    )
    job.trellis = TrellisLayout(
        address(trellis.scores, cache_slots), *(indices(each, cache_slots) for each in trellis[1:])
    )
    job.memories = MemoriesLayout(past_size=cache_slots, positions=positions)
    _enter_layers(model, job)
    if attention is not None:
        if model.source is None or model.source.columns is None:
            raise ValueError("attention cannot be recorded without the source's columns")
        job.trellis.attention_width = attention.size(-1)
        job.trellis.attention = address(attention, cache_slots, attention.size(-1))
        job.model.source_columns = indices(model.source.columns, slots, job.memories.source_width)
    job.model.embedding = embedding
    _enter_output(model, job)
    steps, rung = Index(most_steps), None if bell is None else bell.ctypes.data
    call("search", ctypes.byref(job), ctypes.byref(steps), patience, rung, thread_count())
    return steps.value


def _enter_layers(model: Model, job: SearchLayout) -> None:
    layers, source = model.layers, model.source
    if layers.has_source != (source is not None):
        raise ValueError("a source and the attention to it come together")
    if source is not None:
        job.memories.source_width = width = source.rows.size(-1)
        job.model.source_rows = indices(source.rows, job.slots, width)
        job.model.source_lengths = indices(source.lengths, job.slots)
    tables = source.tables if source else {}
    if isinstance(layers, Stack):
        layers.enter(job.memories, model.past or {}, tables, model.distance_bias)
        job.model.stack = ctypes.addressof(layers.layout)
    else:
        layers.enter(job.memories, tables, job.slots, job.beam.size)
        job.model.lstm = ctypes.addressof(layers.layout)


def _enter_output(model: Model, job: SearchLayout) -> None:
    layout, output, width = job.model, model.output, model.layers.width
    words = layout.embedding.words
    if isinstance(output, ScreenedLayer):
        if model.pinned is None or len(output.weight) != words:
            raise ValueError("a screened layer needs pinned tokens, and the embedding's words")
        count = model.pinned.size(-1)
        layout.pinned = indices(model.pinned, job.slots, job.rules.prefix_width, count)
        layout.rescoring = ctypes.pointer(output.rescoring(model.best_count, count))
        output = output.matrix
    for matrix in filter(None, (model.project_out, output)):
        if matrix.inputs != width:
            raise ValueError(f"expected a matrix of {width} inputs, not {matrix.inputs}")
        width = matrix.outputs
    if width % BLOCK or not 0 <= width - words < BLOCK:
        raise ValueError(f"expected {words} outputs in whole blocks, not {width}")
    layout.project_out = model.project_out and model.project_out.pointer
    layout.output = output.pointer
    rows = max(len(model.logits), job.beam.sentences * job.beam.size)
    layout.logits = address(model.logits, rows, width)
