"""The fast engine: our own transformer decoder step, on a checkpoint's weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import Kernels, in_pytorch
from fairseq_plugin.kernels.linear import Linear
from fairseq_plugin.scorers.shortlist import Shortlist
from fairseq_plugin.scorers.weights import DecoderWeights, SelfAttention, SourceAttention
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Batch, Beam, Capacity, Window
from fairseq_plugin.search.trellis import Trellis


class TransformerScorer:
    def __init__(
        self,
        weights: DecoderWeights,
        member: int,
        capacity: Capacity,
        kernels: Kernels,
        temperature: float,
        wants_attention: bool,
        shortlist: Shortlist | None,
    ):
        self.weights = weights
        self.member = member
        self.kernels = kernels
        self.temperature = temperature
        self.positions = weights.embedding.positions(capacity.positions)
        self.distance_bias = None
        if weights.relative_bias is not None:
            self.distance_bias = weights.relative_bias.by_distance(capacity.positions).float()
        self.shortlist = shortlist
        self.projection = self._rows(shortlist) if shortlist else weights.vocabulary_projection

        # Keys and values, by block. A CPU commits their pages only as steps reach them.
        def memories(kind: type, rows: int) -> dict[int, Tensor]:
            table, width = weights.embedding.table, weights.embedding.width
            return {i: table.new_empty(rows, 2 * width) for i in weights.layers.indices(kind)}

        self.past = memories(SelfAttention, capacity.cells)
        self.source = memories(SourceAttention, capacity.slots * capacity.source_width)
        self.reporting_block = max(self.source, default=None) if wants_attention else None
        # [slots, S]: a sentence's real positions come first. For each, its row in the source
        # memories and its column in the padded batch.
        self.source_rows = torch.zeros(
            capacity.slots, capacity.source_width, dtype=torch.long, device=capacity.device
        )
        self.source_columns = torch.zeros_like(self.source_rows)
        self.source_lengths = self.source_rows.new_zeros(capacity.slots)

    def load(self, batch: Batch) -> None:
        if self.shortlist:
            self.shortlist.load(batch)
            rows = self._rows(self.shortlist)
            if rows.is_packed:
                self.projection = rows
            else:  # in place, for a graph
                self.projection.weight.copy_(rows.weight)
                self.projection.bias.copy_(rows.bias)
        if self.source:
            self._load_source(batch)

    def _rows(self, shortlist: Shortlist) -> Linear:
        weights, tokens = self.weights, shortlist.tokens
        return Linear(
            weights.output_weight[tokens], weights.output_bias[tokens], None, weights.route
        )

    def _load_source(self, batch: Batch) -> None:
        states, is_padding = _states_and_padding(batch.encodings[self.member], batch)
        sentences, width = is_padding.shape
        columns = is_padding.byte().argsort(dim=1, stable=True)
        states = states.gather(1, columns.unsqueeze(2).expand_as(states)).flatten(0, 1)
        for index, (block, _) in enumerate(self.weights.layers.blocks):
            if isinstance(block, SourceAttention):
                self.source[index][: len(states)] = block.key_value(states)
        rows = torch.arange(len(states), device=states.device)
        self.source_rows[:sentences, :width] = rows.view(sentences, width)
        self.source_columns[:sentences, :width] = columns
        self.source_lengths[:sentences] = width - is_padding.sum(1)

    def score(self, beam: Beam, trellis: Trellis, window: Window) -> Scores:
        weights, kernels = self.weights, self.kernels
        width, heads = weights.embedding.width, weights.layers.heads
        cells = beam.cells.reshape(-1)
        lineage = beam.lineage[:, :, : window.last_step + 1]
        past_plan = kernels.plan_attention(
            lineage, beam.steps + 1, heads, self.past[0], self.distance_bias
        )
        if self.source:
            rows = self.source_rows[:, : window.source_width][beam.slots]
            rows = rows.unsqueeze(1).expand(*beam.cells.shape, -1)
            lengths = self.source_lengths[beam.slots]
            source_plan = kernels.plan_attention(rows, lengths, heads, self.source[1])
        attention = None

        def attend(block: int, projected: Tensor) -> Tensor:
            nonlocal attention
            if block in self.past:
                self.past[block].index_copy_(0, cells, projected[:, width:])
                return kernels.attend(projected[:, :width], self.past[block], past_plan)
            if block == self.reporting_block:
                attention = self._attention(projected, beam, window)
            return kernels.attend(projected, self.source[block], source_plan)

        embedded = weights.embedding.table.index_select(0, beam.tokens.reshape(-1))
        if weights.factor_tables:
            factors = trellis.input_factors(cells).unbind(1)
            for table, symbols in zip(weights.factor_tables, factors, strict=True):
                embedded += table[symbols]
        hidden = weights.embedding(embedded, self.positions[beam.steps])
        hidden = weights.layers(hidden, kernels, attend)
        if weights.project_out:
            hidden = weights.project_out(hidden)
        logits = self.projection(hidden)
        if self.temperature != 1:
            logits.div_(self.temperature)
        if self.shortlist:
            logits, normaliser = self.shortlist.spread(logits, beam, kernels)
        else:
            normaliser = kernels.normalise(logits)
        # [B * K, ...] -> [B, K, ...]
        shape = beam.cells.shape
        factor_logits = (each(hidden).view(*shape, -1) for each in weights.factor_projections)
        factor_scores = [each.log_softmax(2, dtype=torch.float32) for each in factor_logits]
        return Scores(logits.view(*shape, -1), normaliser.view(shape), attention, factor_scores)

    def _attention(self, queries: Tensor, beam: Beam, window: Window) -> Tensor:
        """The last layer's attention, averaged over heads, in the padded batch's columns."""
        rows, columns = (
            table[:, : window.source_width][beam.slots]
            for table in (self.source_rows, self.source_columns)
        )
        by_position = in_pytorch.mean_attention(
            queries,
            self.source[max(self.source)],
            rows,
            self.source_lengths[beam.slots],
            self.weights.layers.heads,
        )
        columns = columns.unsqueeze(1).expand_as(by_position)
        # Added, since the columns past the batch's width are stale. Their weights are zero.
        return torch.zeros_like(by_position).scatter_add_(2, columns, by_position)


def source_width(encoding: Any) -> int:
    return 0 if encoding is None else encoding["encoder_out"][0].size(0)


def _states_and_padding(encoding: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """`[B, S, D]` and `[B, S]`."""
    states = encoding["encoder_out"][0].transpose(0, 1)
    masks = encoding["encoder_padding_mask"]
    is_padding = masks[0] if masks and masks[0] is not None else states.new_zeros(states.shape[:2])
    part = slice(batch.first, batch.first + len(batch))
    extra = batch.source_width - states.size(1)  # another member's encoder may give more
    return (
        functional.pad(states[part], (0, 0, 0, extra)),
        functional.pad(is_padding[part].bool(), (0, extra), value=True),
    )
