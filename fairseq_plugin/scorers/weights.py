"""A fairseq transformer decoder's weights, arranged for the fast step."""

from typing import Any, NamedTuple

import torch
from fairseq.modules import SinusoidalPositionalEmbedding, gelu
from torch import Tensor, nn
from torch.nn import functional

from fairseq_plugin.kernels import Norm
from fairseq_plugin.kernels.linear import Activation, Linear
from fairseq_plugin.search.scores import padded_size


class SelfAttention(NamedTuple):
    query_key_value: Linear
    output: Linear


class SourceAttention(NamedTuple):
    query: Linear
    key_value: Linear
    output: Linear


class FeedForward(NamedTuple):
    expand: Linear
    output: Linear


Block = SelfAttention | SourceAttention | FeedForward


class DecoderWeights:
    """Holds tensors and no module, so that a cache of it does not keep its model alive."""

    def __init__(self, decoder: Any):
        self.width: int = decoder.embed_dim
        self.heads: int = decoder.layers[0].self_attn.num_heads
        self.layers = len(decoder.layers)
        self.embedding = decoder.embed_tokens.weight.detach()
        self.embedding_scale: float = decoder.embed_scale
        self.project_in = decoder.project_in_dim and _linear(decoder.project_in_dim)
        self.embedding_norm = _norm(decoder.layernorm_embedding)
        self.project_out = decoder.project_out_dim and _linear(decoder.project_out_dim)
        self.vocabulary_projection = _padded_projection(decoder.output_projection)

        positions = decoder.embed_positions
        self.is_sinusoidal = isinstance(positions, SinusoidalPositionalEmbedding)
        self.first_position: int = positions.padding_idx + 1 if positions else 0
        self.learned_positions = None
        if positions and not self.is_sinusoidal:
            self.learned_positions = positions.weight.detach()[self.first_position :]

        blocks, norms = zip(*(p for layer in decoder.layers for p in _blocks(layer)), strict=True)
        # Each block is paired with the norm that follows its residual sum, so that the two can
        # be fused. In a pre-norm model that is the next block's norm.
        self.is_pre_norm: bool = decoder.layers[0].normalize_before
        self.first_norm = norms[0] if self.is_pre_norm else None
        if self.is_pre_norm:
            norms = (*norms[1:], _norm(decoder.layer_norm))
        self.blocks: list[tuple[Block, Norm | None]] = list(zip(blocks, norms, strict=True))

    def positions(self, count: int) -> Tensor:
        """`[count, D]` to add at each step. Rows past a learned table are zero, and never count."""
        if self.is_sinusoidal:
            end = self.first_position + count
            table = SinusoidalPositionalEmbedding.get_embedding(end, self.width)
            return table[self.first_position :].to(self.embedding)
        table = self.embedding.new_zeros(count, self.width)
        if self.learned_positions is not None:
            table[: len(self.learned_positions)] = self.learned_positions[:count]
        return table

    @property
    def bytes_per_cell(self) -> int:
        return self.layers * 2 * self.width * self.embedding.element_size()


def _blocks(layer: Any) -> list[tuple[Block, Norm | None]]:
    own, source = layer.self_attn, layer.encoder_attn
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
