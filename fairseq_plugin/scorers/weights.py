"""A fairseq transformer's weights, arranged for the fast engine.

These hold tensors and no module, so that a cache of them does not keep its model alive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from fairseq.modules import SinusoidalPositionalEmbedding, gelu
from torch import Tensor, nn
from torch.nn import functional

from fairseq_plugin.kernels import Kernels, Norm, in_pytorch
from fairseq_plugin.kernels.linear import Activation, Linear
from fairseq_plugin.search.scores import padded_size


class SelfAttention(NamedTuple):
    input: Linear  # queries, keys and values
    output: Linear


class SourceAttention(NamedTuple):
    input: Linear  # queries
    key_value: Linear
    output: Linear


class FeedForward(NamedTuple):
    input: Linear  # with its activation
    output: Linear


Block = SelfAttention | SourceAttention | FeedForward


class Embedding:
    """An encoder's or a decoder's input layer."""

    def __init__(self, module: Any):
        self.table = module.embed_tokens.weight.detach()
        self.scale: float = module.embed_scale
        projection = getattr(module, "project_in_dim", None)
        self.projection = projection and _linear(projection)
        self.norm = _norm(module.layernorm_embedding)
        self.width: int = module.layers[0].embed_dim
        positions = module.embed_positions
        self.is_sinusoidal = isinstance(positions, SinusoidalPositionalEmbedding)
        self.first_position: int = positions.padding_idx + 1 if positions else 0
        self.learned_positions = None
        if positions and not self.is_sinusoidal:
            self.learned_positions = positions.weight.detach()[self.first_position :]

    def positions(self, count: int) -> Tensor:
        """`[count, D]` to add at each position. Rows past a learned table are zero."""
        if self.is_sinusoidal:
            end = self.first_position + count
            table = SinusoidalPositionalEmbedding.get_embedding(end, self.width)
            return table[self.first_position :].to(self.table)
        table = self.table.new_zeros(count, self.width)
        if self.learned_positions is not None:
            table[: len(self.learned_positions)] = self.learned_positions[:count]
        return table

    def __call__(self, rows: Tensor, positions: Tensor) -> Tensor:
        """From `[N * K, ...]` rows of the table, and the `[N, D]` positions that K rows share."""
        hidden = rows * self.scale
        if self.projection:
            hidden = self.projection(hidden)
        hidden.view(len(positions), -1, self.width).add_(positions.unsqueeze(1))
        return in_pytorch.layer_norm(hidden, self.norm) if self.norm else hidden


class Layers:
    """An encoder's or a decoder's layers, as one list of blocks."""

    def __init__(self, module: Any):
        self.heads: int = module.layers[0].self_attn.num_heads
        blocks, norms = zip(*(p for layer in module.layers for p in _blocks(layer)), strict=True)
        # Each block is paired with the norm that follows its residual sum, so that the two can
        # be fused. In a pre-norm model that is the next block's norm.
        self.is_pre_norm: bool = module.layers[0].normalize_before
        self.first_norm = norms[0] if self.is_pre_norm else None
        if self.is_pre_norm:
            norms = (*norms[1:], _norm(module.layer_norm))
        self.blocks: list[tuple[Block, Norm | None]] = list(zip(blocks, norms, strict=True))

    def indices(self, kind: type) -> list[int]:
        return [index for index, (block, _) in enumerate(self.blocks) if isinstance(block, kind)]

    def __call__(
        self, hidden: Tensor, kernels: Kernels, attend: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """`[rows, D]` through every block. `attend` gets a block's index and its projection."""
        residual = hidden
        if self.first_norm:
            hidden = in_pytorch.layer_norm(hidden, self.first_norm)
        for index, (block, norm) in enumerate(self.blocks):
            hidden = block.input(hidden)
            if not isinstance(block, FeedForward):
                hidden = attend(index, hidden)
            if norm is None:
                hidden = residual = block.output(hidden).add_(residual)
            else:
                total, hidden = kernels.add_norm(block.output(hidden), residual, norm)
                residual = total if self.is_pre_norm else hidden
        return hidden


class DecoderWeights:
    def __init__(self, decoder: Any):
        self.embedding = Embedding(decoder)
        self.layers = Layers(decoder)
        self.project_out = decoder.project_out_dim and _linear(decoder.project_out_dim)
        self.vocabulary_projection = _padded_projection(decoder.output_projection)
        entry_bytes = self.embedding.width * self.embedding.table.element_size()
        self.bytes_per_cell: int = 2 * len(decoder.layers) * entry_bytes


def _blocks(layer: Any) -> list[tuple[Block, Norm | None]]:
    own, source = layer.self_attn, getattr(layer, "encoder_attn", None)
    block: Block = SelfAttention(_linear(own.q_proj, own.k_proj, own.v_proj), _linear(own.out_proj))
    blocks = [(block, _norm(layer.self_attn_layer_norm))]
    if source is not None:
        key_value = _linear(source.k_proj, source.v_proj)
        block = SourceAttention(_linear(source.q_proj), key_value, _linear(source.out_proj))
        blocks.append((block, _norm(layer.encoder_attn_layer_norm)))
    # fairseq's gelu is torch's, computed in fp32, which torch's own does anyway.
    activation = functional.gelu if layer.activation_fn is gelu else layer.activation_fn
    block = FeedForward(_linear(layer.fc1, activation=activation), _linear(layer.fc2))
    return [*blocks, (block, _norm(layer.final_layer_norm))]


def _linear(*modules: nn.Linear, activation: Activation | None = None) -> Linear:
    """One product that gives the outputs of all the modules, side by side."""
    if len(modules) == 1:
        weight, bias = modules[0].weight.detach(), modules[0].bias
        return Linear(weight, None if bias is None else bias.detach(), activation)
    weight = torch.cat([module.weight.detach() for module in modules])
    return Linear(weight, torch.cat([_bias(module) for module in modules]), activation)


def _padded_projection(module: nn.Linear) -> Linear:
    extra = padded_size(module.out_features) - module.out_features
    if extra == 0:
        return _linear(module)
    weight = functional.pad(module.weight.detach(), (0, 0, 0, extra))
    return Linear(weight, functional.pad(_bias(module), (0, extra), value=-torch.inf))


def _bias(module: nn.Linear) -> Tensor:
    if module.bias is None:
        return module.weight.new_zeros(module.out_features)
    return module.bias.detach()


def _norm(module: Any) -> Norm | None:
    return module and Norm(module.weight.detach(), module.bias.detach(), module.eps)
