"""The source's keys and values, projected once for each sentence and kept with no padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.engine.fast.packing import Packing
from fairseq_plugin.engine.fast.prefill import Sources
from fairseq_plugin.engine.fast.weights import DecoderWeights, SourceAttention
from fairseq_plugin.kernels.linear import Linear
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.cache import PagePool
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.prompts import Prompt
from fairseq_plugin.search.state import Beam, Extent


class Source(NamedTuple):
    """One sentence's encoding."""

    states: Tensor  # [real positions, D]
    columns: np.ndarray  # where those positions lie in the sentence's padded batch
    width: int  # of that batch


def split_sources(states: Tensor, is_real: np.ndarray) -> list[Source]:
    """Split the `[N, D]` states of the real positions of a `[B, S]` batch."""
    parts = zip(states.split(is_real.sum(1).tolist()), is_real, strict=True)
    return [Source(own, row.nonzero()[0], len(row)) for own, row in parts]


def sources_of(encoder_output: Any) -> list[Source]:
    """Split the output of one of fairseq's own encoders."""
    states = encoder_output["encoder_out"][0].transpose(0, 1)
    masks = encoder_output["encoder_padding_mask"]
    is_real = np.ones(states.shape[:2], dtype=bool)
    if masks and masks[0] is not None:
        is_real = masks[0].logical_not().cpu().numpy()
    sentences, columns = (upload(each, states.device) for each in is_real.nonzero())
    return split_sources(states[sentences, columns], is_real)


def source_projections(weights: DecoderWeights) -> dict[int, Linear]:
    """Return, by block, the products that make a source's keys and values."""
    blocks = enumerate(block for block, _ in weights.layers.blocks)
    return {index: each.key_value for index, each in blocks if isinstance(each, SourceAttention)}


class SourceMemory:
    def __init__(
        self,
        weights: DecoderWeights,
        member: int,
        capacity: Capacity,
        pool: PagePool,
        wants_attention: bool,
    ):
        self.member = member
        self.stack = weights.layers.stack
        self.projections = source_projections(weights)
        self.tables = {i: pool.table(weights.dtype, 2 * weights.width) for i in self.projections}
        self.lengths = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        # These are [slots, S]: each real position's row in the tables, and its column in its batch.
        self.rows = self.lengths.new_zeros(capacity.slots, capacity.source_width)
        self.columns = torch.zeros_like(self.rows) if wants_attention else None

    def admit(self, admission: Admission) -> None:
        sources: list[Source] = [request.encodings[self.member] for request in admission.requests]
        lengths = np.array([len(source.columns) for source in sources])
        is_real = np.arange(self.rows.size(1)) < lengths[:, None]
        # Another member's encoder may give more positions, and all members share the rows.
        used = np.concatenate(
            [own[:n] for own, n in zip(admission.source_rows, lengths.tolist(), strict=True)]
        )
        rows = np.zeros(is_real.shape, dtype=np.int64)
        rows[is_real] = used
        admission.put(self.rows, np.where(is_real, rows, rows[:, :1]))
        admission.put(self.lengths, lengths)
        if self.columns is not None:
            columns = np.zeros_like(rows)
            columns[is_real] = np.concatenate([source.columns for source in sources])
            admission.put(self.columns, columns)
        states = torch.cat([source.states for source in sources])
        if self.stack:
            self.stack.write_source(states, used, {i: each.rows for i, each in self.tables.items()})
            return
        places = upload(used, states.device)
        for index, projection in self.projections.items():
            self.tables[index].rows.index_copy_(0, places, projection(states))

    def of_prompts(self, prompts: Sequence[Prompt], targets: Packing) -> Sources:
        """Return the keys and values of these sentences' sources, end to end."""
        lengths = [len(each.request.encodings[self.member].columns) for each in prompts]
        used = [each.source_rows[:length] for each, length in zip(prompts, lengths, strict=True)]
        rows = upload(np.concatenate(used), targets.device)
        memories = {block: each.rows.index_select(0, rows) for block, each in self.tables.items()}
        return Sources(memories, Packing(np.array(lengths), targets.device), targets)

    def rows_of(self, beam: Beam, extent: Extent) -> tuple[Tensor, Tensor]:
        """Return the `[B, S]` rows that the beam's sentences attend to, and how many are real."""
        rows = self.rows[:, : extent.source_width]
        return rows.index_select(0, beam.slots), self.lengths.index_select(0, beam.slots)

    def by_column(self, attention: Tensor, beam: Beam, extent: Extent) -> Tensor:
        """Spread `[B, K, ...]` weights of the real positions over the padded batch's columns."""
        assert self.columns is not None
        columns = self.columns[:, : attention.size(2)][beam.slots].unsqueeze(1).expand_as(attention)
        spread = attention.new_zeros(*attention.shape[:2], extent.source_width)
        # The weights past a sentence's length are zero, so adding them to column 0 is harmless.
        return spread.scatter_add_(2, columns, attention)
