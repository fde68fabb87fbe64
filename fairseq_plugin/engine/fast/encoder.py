"""The fast engine's encoder: fairseq's plain transformer encoder, with no work on padding."""

import contextlib
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_plugin import kernels
from fairseq_plugin.engine.fast.packing import Packing
from fairseq_plugin.engine.fast.source import Source, split_sources
from fairseq_plugin.engine.fast.weights import Embedding, Layers, Release
from fairseq_plugin.kernels import native
from fairseq_plugin.kernels.linear import Backend
from fairseq_plugin.kernels.transfers import upload


class FastEncoder:
    def __init__(self, encoder: Any, backend: Backend = "best", release: Release | None = None):
        self.embedding = Embedding(encoder, backend)
        self.layers = Layers(encoder, backend, release)
        self.pad: int = encoder.padding_idx
        self.native_embedding = None
        if self.layers.stack:
            self.native_embedding = self.embedding.for_native(self.embedding.positions(0))

    def __call__(self, tokens: np.ndarray, embeddings: Tensor | None = None) -> list[Source]:
        """Encode `[B, S]` tokens. They are on the host, so that nothing waits for a GPU."""
        with native.own_threads() if self.layers.stack else contextlib.nullcontext():
            return self._encode(tokens, embeddings)

    def _encode(self, tokens: np.ndarray, embeddings: Tensor | None) -> list[Source]:
        table, is_real = self.embedding.table, tokens != self.pad
        lengths, embedding = is_real.sum(1), self.native_embedding
        if self.layers.stack and embedding and embeddings is None:
            if embedding.positions is None or len(embedding.positions) < tokens.shape[1]:
                positions = self.embedding.positions(2 * tokens.shape[1])
                self.native_embedding = embedding = embedding._replace(positions=positions)
            states = self.layers.stack.encode_tokens(embedding, tokens[is_real], lengths)
            return split_sources(states, is_real)

        packing = Packing(lengths, table.device)
        if embeddings is None:
            embedded = table.index_select(0, upload(tokens[is_real], table.device))
        else:
            real = upload(np.flatnonzero(is_real), table.device)
            embedded = embeddings.to(table).flatten(0, 1).index_select(0, real)
        positions = self.embedding.positions_at(packing.positions, packing.width)
        hidden = self.embedding(embedded, positions)
        if self.layers.stack:
            return split_sources(self.layers.stack.encode(hidden, packing.offsets), is_real)

        def attend(block: int, projected: Tensor) -> Tensor:
            query, key, value = packing.by_head(projected, 3, self.layers.heads)
            return packing.attend(query, key, value, packing.visible)

        hidden = self.layers(hidden, kernels.for_device(table.device, hidden.dtype), attend)
        return split_sources(hidden, is_real)
