"""A fairseq transformer's weights, arranged for the fast engine.

These never refer to the model itself, so that a cache of them does not keep it alive.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from fairseq.modules import SinusoidalPositionalEmbedding, gelu
from torch import Tensor, nn
from torch.nn import functional

from fairseq_plugin.heap import trim_heap
from fairseq_plugin.kernels import Activation, Kernels, Norm, in_pytorch, native
from fairseq_plugin.kernels.linear import ROUNDING_BACKENDS, Backend, Linear
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.lazy import lazy
from fairseq_plugin.models.embeddings import AdaptiveEmbedding, LearnedPositions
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
# Called on each layer once it is arranged, so that two copies of all the weights never coexist.
Release = Callable[[nn.Module], None]


def releaser(model: nn.Module) -> Release:
    """Return a function that frees a layer's parameters, once no other layer shares them."""
    users = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))

    def release(layer: nn.Module) -> None:
        for _, parameter in layer.named_parameters(remove_duplicate=False):
            users[id(parameter)] -= 1
            if not users[id(parameter)]:
                parameter.data = parameter.new_empty(0)
        trim_heap()

    return release


class Embedding:
    """An encoder's or a decoder's input layer."""

    def __init__(self, module: Any, backend: Backend = "best"):
        words = module.embed_tokens
        is_adaptive = isinstance(words, AdaptiveEmbedding)
        self.table = (words.table() if is_adaptive else words.weight).detach()
        self.scale: float = module.embed_scale
        projection = getattr(module, "project_in_dim", None)
        self.projection = projection and _linear(backend, projection)
        self.norm = _norm(module.layernorm_embedding)
        self.width: int = module.layers[0].embed_dim
        positions = module.embed_positions
        self.is_sinusoidal = isinstance(positions, SinusoidalPositionalEmbedding)
        self.first_position: int = positions.padding_idx + 1 if positions else 0
        self.learned_positions = None
        if positions and not self.is_sinusoidal:
            self.learned_positions = positions.weight.detach()[self.first_position :]
        self.wraps = isinstance(positions, LearnedPositions) and positions.mode == "wrap"
        # None is ever freed, since another thread's CUDA stream may still be reading it.
        self._position_tables = [self.positions(0)]

    def positions(self, count: int) -> Tensor:
        """Return `[count, D]` position embeddings. Past a learned table, they clip or wrap."""
        if self.is_sinusoidal:
            end = self.first_position + count
            table = SinusoidalPositionalEmbedding.get_embedding(end, self.width)
            return upload(table[self.first_position :], self.table.device, self.table.dtype)
        if self.learned_positions is None:
            return self.table.new_zeros(count, self.width)
        places, size = torch.arange(count, device=self.table.device), len(self.learned_positions)
        return self.learned_positions[places % size if self.wraps else places.clamp(max=size - 1)]

    def for_native(self, positions: Tensor) -> native.Embedding | None:
        """Describe it to the native kernels, if they can compute it."""
        if self.projection or not self.table.is_contiguous():
            return None
        return native.Embedding(self.table, self.scale, positions, self.norm)

    def positions_at(self, positions: Tensor, count: int) -> Tensor:
        """Return the `[N, D]` embeddings of some of the first `count` positions."""
        table = self._position_tables[-1]
        if count > len(table):
            table = self.positions(2 * count)
            if table.is_cuda:  # it must be written before other streams can find it
                torch.cuda.current_stream().synchronize()
            self._position_tables.append(table)
        return table.index_select(0, positions)

    def of_tokens(
        self, tokens: Tensor, positions: Tensor, steps: Tensor, kernels: Kernels
    ) -> Tensor:
        """Embed `[B, K]` tokens, at `[B]` rows of a table of positions."""
        if self.projection:
            return self(self.table[tokens.reshape(-1)], positions.index_select(0, steps))
        hidden = kernels.embed(self.table, tokens, self.scale, positions, steps)
        return in_pytorch.layer_norm(hidden, self.norm) if self.norm else hidden

    def __call__(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Embed `[N * K, ...]` rows of the table, at the `[N, D]` positions that K rows share."""
        hidden = rows * self.scale
        if self.projection:
            hidden = self.projection(hidden)
        hidden.view(len(positions), -1, self.width).add_(positions.unsqueeze(1))
        return in_pytorch.layer_norm(hidden, self.norm) if self.norm else hidden


class Layers:
    """An encoder's or a decoder's layers, as one list of blocks."""

    def __init__(self, module: Any, backend: Backend = "best", release: Release | None = None):
        self.heads: int = module.layers[0].self_attn.num_heads
        pairs = []
        for layer in module.layers:
            pairs += _blocks(layer, backend)
            if release:
                release(layer)
        blocks, norms = zip(*pairs, strict=True)
        # Each block is paired with the norm that follows its residual sum, so that the two can
        # be fused. In a pre-norm model that is the next block's norm.
        self.is_pre_norm: bool = module.layers[0].normalize_before
        self.first_norm = norms[0] if self.is_pre_norm else None
        if self.is_pre_norm:
            norms = (*norms[1:], _norm(module.layer_norm))
        self.blocks: list[tuple[Block, Norm | None]] = list(zip(blocks, norms, strict=True))
        self.stack = None  # all of them in one native call
        if native.Stack.can_serve(self.blocks, self.heads):
            self.stack = native.Stack(self.blocks, self.first_norm, self.is_pre_norm, self.heads)

    def indices(self, kind: type) -> list[int]:
        return [index for index, (block, _) in enumerate(self.blocks) if isinstance(block, kind)]

    def __call__(
        self, hidden: Tensor, kernels: Kernels, attend: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """Run `[rows, D]` through every block. `attend` gets a block's index and its projection."""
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
    def __init__(self, decoder: Any, backend: Backend = "best", release: Release | None = None):
        self.backend = backend
        self.embedding = Embedding(decoder, backend)
        self.layers = Layers(decoder, backend, release)
        self.project_out = decoder.project_out_dim and _linear(backend, decoder.project_out_dim)
        output = decoder.output_projection
        self.output_weight, self.output_bias = output.weight.detach(), _bias(output)
        self.width, self.dtype = self.embedding.width, self.embedding.table.dtype

        # Only an extended transformer has the rest.
        tables = getattr(decoder, "factor_embeddings", ())
        self.factor_tables = [table.weight.detach() for table in tables]
        projections = getattr(decoder, "factor_projections", ())
        self.factor_projections = [_linear("portable", each) for each in projections]
        self.relative_bias = getattr(decoder, "relative_bias", None)

    @lazy
    def vocabulary_projection(self) -> Linear:
        """The output layer, with -inf for the padding of V. A shortlist does without it."""
        layer = Linear(self.output_weight, self._padded_bias(), None, self.backend)
        if self.output_weight.is_cuda:  # it must be written before other streams can find it
            torch.cuda.current_stream().synchronize()
        return layer

    @lazy
    def screened_projection(self) -> native.ScreenedLayer | None:
        """The int8 output layer for a search that reads only the best logits, if rounding is on."""
        if self.backend not in ROUNDING_BACKENDS or not self.layers.blocks[0][0].input.native:
            return None
        return native.ScreenedLayer(self.output_weight, self._padded_bias())

    def _padded_bias(self) -> Tensor:
        words = len(self.output_bias)
        return functional.pad(self.output_bias, (0, padded_size(words) - words), value=-torch.inf)


def _blocks(layer: Any, backend: Backend) -> list[tuple[Block, Norm | None]]:
    linear = partial(_linear, backend)
    own, source = layer.self_attn, getattr(layer, "encoder_attn", None)
    block: Block = SelfAttention(linear(own.q_proj, own.k_proj, own.v_proj), linear(own.out_proj))
    blocks = [(block, _norm(layer.self_attn_layer_norm))]
    if source is not None:
        # This product is a hundredth of the work, and in int8 would be a third of the error.
        key_value = _linear("int16" if backend == "int8" else backend, source.k_proj, source.v_proj)
        block = SourceAttention(linear(source.q_proj), key_value, linear(source.out_proj))
        blocks.append((block, _norm(layer.encoder_attn_layer_norm)))
    # fairseq's gelu is torch's, computed in fp32, which torch's own does anyway.
    activation = functional.gelu if layer.activation_fn is gelu else layer.activation_fn
    block = FeedForward(linear(layer.fc1, activation=activation), linear(layer.fc2))
    return [*blocks, (block, _norm(layer.final_layer_norm))]


def _linear(backend: Backend, *modules: nn.Linear, activation: Activation | None = None) -> Linear:
    """Build one product that gives the outputs of all the modules, side by side."""
    if len(modules) == 1:
        weight, bias = modules[0].weight.detach(), modules[0].bias
        return Linear(weight, None if bias is None else bias.detach(), activation, backend)
    weight = torch.cat([module.weight.detach() for module in modules])
    return Linear(weight, torch.cat([_bias(module) for module in modules]), activation, backend)


def _bias(module: nn.Linear) -> Tensor:
    if module.bias is None:
        return module.weight.new_zeros(module.out_features)
    return module.bias.detach()


def _norm(module: Any) -> Norm | None:
    return module and Norm(module.weight.detach(), module.bias.detach(), module.eps)
