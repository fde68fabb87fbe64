"""The fast engine's decoder: our own transformer step, on a checkpoint's weights."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.engine.fast.packing import Packing
from fairseq_plugin.engine.fast.prefill import prefill
from fairseq_plugin.engine.fast.screened import ScreenedOutput
from fairseq_plugin.engine.fast.source import SourceMemory
from fairseq_plugin.engine.fast.weights import DecoderWeights, SelfAttention
from fairseq_plugin.engine.shortlist import Shortlist
from fairseq_plugin.kernels import Kernels, PastView, SourceView
from fairseq_plugin.kernels.linear import Linear
from fairseq_plugin.search.cache import Cache
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.prompts import Prefill
from fairseq_plugin.search.scores import Scores, padded_size
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis


class FastDecoder:
    def __init__(
        self,
        weights: DecoderWeights,
        member: int,
        capacity: Capacity,
        cache: Cache,
        kernels: Kernels,
        temperature: float,
        wants_attention: bool,
        shortlist: Shortlist | None,
        screened: ScreenedOutput | None = None,
    ):
        self.weights = weights
        self.kernels = kernels
        self.temperature = temperature
        self.positions = weights.embedding.positions(capacity.positions)
        self.distance_bias = None
        if weights.relative_bias is not None:
            self.distance_bias = weights.relative_bias.by_distance(capacity.positions).float()
        self.past = {  # keys and values, by block
            index: cache.target.table(weights.dtype, 2 * weights.width)
            for index in weights.layers.indices(SelfAttention)
        }
        self.source = SourceMemory(weights, member, capacity, cache.source, wants_attention)
        self.reporting_block = max(self.source.tables, default=None) if wants_attention else None
        self.shortlist = shortlist
        self.screened = screened
        if not screened:
            self.projection = (
                self._listed(shortlist) if shortlist else weights.vocabulary_projection
            )
        # A new tensor of this size would cost a CPU its page faults at each step, and would be
        # held by the graphs on a GPU as well as by their warm-ups.
        outputs = capacity.shortlist_width if shortlist else padded_size(len(weights.output_weight))
        self.logits = self.positions.new_empty(capacity.logit_rows, outputs)

    def admit(self, admission: Admission) -> None:
        if self.shortlist:
            self.shortlist.admit(admission)
            listed = self._listed(self.shortlist)
            if listed.is_packed:
                self.projection = listed
            else:  # in place, for a graph
                assert self.projection.bias is not None
                assert listed.bias is not None
                self.projection.weight.copy_(listed.weight)
                self.projection.bias.copy_(listed.bias)
        if self.screened:
            self.screened.admit(admission)
        if self.source.tables:
            self.source.admit(admission)

    def score(self, beam: Beam, trellis: Trellis, extent: Extent) -> Scores:
        weights = self.weights
        hidden = self._embed(beam, trellis)
        run_layers = self._native_layers if weights.layers.stack else self._layers
        hidden, attention = run_layers(hidden, beam, extent)
        if weights.project_out:
            hidden = weights.project_out(hidden)
        return self._scores(hidden, attention, beam, extent)

    def prefill(self, job: Prefill) -> Iterator[Scores]:
        targets = Packing(np.array([each.length for each in job.prompts]), self.logits.device)
        states, attention = prefill(
            self.weights,
            self.kernels,
            job.tokens,
            targets,
            self.source.of_prompts(job.prompts, targets) if self.source.tables else None,
            self.reporting_block is not None,
            {block: table.rows for block, table in self.past.items()},
            job.cache_slots,
        )
        first = 0
        for part in job.parts:
            rows = slice(first, first := first + len(part.slots))
            own_attention = None if attention is None else attention[rows].unsqueeze(1)
            yield self._scores(states[rows], own_attention, part, job.extent)

    def _embed(self, beam: Beam, trellis: Trellis) -> Tensor:
        embedding, factor_tables = self.weights.embedding, self.weights.factor_tables
        if not factor_tables:
            return embedding.of_tokens(beam.tokens, self.positions, beam.steps, self.kernels)
        embedded = embedding.table.index_select(0, beam.tokens.reshape(-1))
        factors = trellis.input_factors(beam.cache_slots.reshape(-1)).unbind(1)
        for table, symbols in zip(factor_tables, factors, strict=True):
            embedded += table[symbols]
        return embedding(embedded, self.positions.index_select(0, beam.steps))

    def _scores(
        self, hidden: Tensor, attention: Tensor | None, beam: Beam, extent: Extent
    ) -> Scores:
        """Apply the output layer to the last states."""
        weights, shape = self.weights, beam.tokens.shape
        if attention is not None:
            attention = self.source.by_column(attention, beam, extent)
        logits, normaliser, maxima = self._logits(hidden, beam)
        # [B * K, ...] -> [B, K, ...]
        factor_logits = (each(hidden).view(*shape, -1) for each in weights.factor_projections)
        factor_scores = [each.log_softmax(2, dtype=torch.float32) for each in factor_logits]
        ceilings = None if maxima is None else maxima.view(*shape, -1)
        logits, normaliser = logits.view(*shape, -1), normaliser.view(shape)
        return Scores(logits, normaliser, attention, factor_scores, ceilings)

    def _logits(self, hidden: Tensor, beam: Beam) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the `[B * K, V]` logits, their normaliser, and their blocks' maxima if known."""
        logits = self.logits[: len(hidden)]
        if self.screened:
            return logits, *self.screened(hidden, beam, logits)
        logits = self.projection(hidden, logits)
        if self.temperature != 1:
            logits.div_(self.temperature)
        if self.shortlist:
            return *self.shortlist.spread(logits, beam, self.kernels), None
        return logits, *self.kernels.normalise(logits)

    def _layers(self, hidden: Tensor, beam: Beam, extent: Extent) -> tuple[Tensor, Tensor | None]:
        """Return the last states, and if wanted the last layer's attention, averaged over heads."""
        kernels, layers, memory = self.kernels, self.weights.layers, self.source
        indirection, heads = beam.indirection[:, :, : extent.last_step + 1], layers.heads
        past = PastView(indirection, beam.steps, beam.cache_slots, heads, self.distance_bias, {})
        rows = memory.rows[:, : extent.source_width]
        source, attention = SourceView(rows, memory.lengths, beam.slots, heads, {}), None

        def attend(block: int, projected: Tensor) -> Tensor:
            nonlocal attention
            if block in self.past:
                return kernels.attend_to_past(projected, self.past[block], past)
            # The reporting block is the last, so no other one overwrites its weights.
            table, reports = memory.tables[block], block == self.reporting_block
            mixed, attention = kernels.attend_to_source(projected, table, source, reports)
            return mixed

        return layers(hidden, kernels, attend), attention

    def _native_layers(
        self, hidden: Tensor, beam: Beam, extent: Extent
    ) -> tuple[Tensor, Tensor | None]:
        assert self.weights.layers.stack is not None
        return self.weights.layers.stack.decode(
            hidden,
            {block: table.rows for block, table in self.past.items()},
            beam.cache_slots,
            beam.indirection[:, :, : extent.last_step + 1],
            beam.steps,
            {block: table.rows for block, table in self.source.tables.items()},
            *self.source.rows_of(beam, extent),
            self.distance_bias,
            wants_attention=self.reporting_block is not None,
        )

    def _listed(self, shortlist: Shortlist) -> Linear:
        """Return the output layer of the shortlisted tokens alone."""
        weights, tokens = self.weights, shortlist.tokens
        weight, bias = weights.output_weight[tokens], weights.output_bias[tokens]
        # A graph needs plain weights, which can be overwritten in place.
        return Linear(weight, bias, None, "portable" if weight.is_cuda else weights.backend)
