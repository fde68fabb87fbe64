"""Reads fairseq's `net_input`, whose keys depend on the task."""

import math
from typing import Any

import numpy as np
import torch
from fairseq.models.transformer import TransformerEncoderBase
from torch import Tensor

from fairseq_plugin.errors import UsageError
from fairseq_plugin.kernels import in_pytorch

NetInput = dict[str, Any]


def source(net_input: NetInput) -> Tensor:
    for key in ("src_tokens", "source", "features"):
        if key in net_input:
            return net_input[key]
    raise UsageError(f"the task's batches have no src_tokens or source, only {list(net_input)}")


def host_tokens(net_input: NetInput) -> np.ndarray | None:
    """Return the `[B, S]` source on the host, if it is text."""
    values = source(net_input)
    return values.cpu().numpy() if is_text(values) else None


def rows_of(value: Any, rows: list[int], size: int) -> Any:
    """Take these rows of everything that has `size` of them. The padding stays as it is."""
    if isinstance(value, dict):
        part = {key: rows_of(each, rows, size) for key, each in value.items()}
        return part | {"nsentences": len(rows)} if "nsentences" in part else part
    if isinstance(value, list) and len(value) == size:
        return [value[row] for row in rows]
    return value[rows] if torch.is_tensor(value) and value.shape[:1] == (size,) else value


def is_text(values: Tensor) -> bool:
    return values.dim() == 2 and not values.is_floating_point()


def is_refined(model: Any) -> bool:
    """Return whether the model is non-autoregressive."""
    return hasattr(model, "initialize_output_tokens")


def source_lengths(net_input: NetInput, pad: int) -> list[int]:
    """Return the width that each sentence would have in a batch of its own."""
    values = source(net_input)
    if is_text(values):
        return values.ne(pad).sum(1).tolist()
    if net_input.get("src_lengths") is not None:
        return net_input["src_lengths"].tolist()
    if net_input.get("padding_mask") is not None:
        return net_input["padding_mask"].logical_not().sum(1).tolist()
    return [values.size(1)] * len(values)


def encode(model: Any, net_input: NetInput) -> Any:
    """Return the encoder's output, or None for a language model."""
    if not hasattr(model, "encoder"):
        return None
    check_source(model, net_input, None)
    dtype = next(model.parameters(), torch.empty(0)).dtype

    def cast(value: Any) -> Any:  # audio arrives in fp32, whatever the model's precision
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    with in_pytorch.without_cudnn_attention():
        return model.encoder.forward_torchscript({key: cast(net_input[key]) for key in net_input})


def check_source(model: Any, net_input: NetInput, tokens: np.ndarray | None) -> None:
    """Refuse what a transformer would index out of range. On a GPU that would end the process.

    The data's length filter does not count an `<s>` that a task or a reranker adds later.
    """
    encoder = getattr(model, "encoder", None)
    if not isinstance(encoder, TransformerEncoderBase):
        return
    positions = getattr(encoder.embed_positions, "max_positions", math.inf)
    is_wide = source(net_input).size(1) > positions
    if is_wide and max(source_lengths(net_input, encoder.padding_idx)) > positions:
        raise UsageError(f"a source is longer than the model's {positions} positions")
    size = getattr(encoder.embed_tokens, "num_embeddings", math.inf)
    if tokens is not None and tokens.size and not 0 <= tokens.min() <= tokens.max() < size:
        raise UsageError(f"a source has a token outside the model's dictionary of {size}")


def check_targets(model: Any, *tokens: np.ndarray) -> None:
    """Refuse tokens that the decoder would index out of range."""
    size = len(model.decoder.dictionary)
    if not all(0 <= each.min() <= each.max() < size for each in tokens):
        raise UsageError(f"a target has a token outside the model's dictionary of {size}")


def encoder_length(output: Any) -> int:
    """Return S of an encoder's `[S, B, D]` states, first in a tuple or under "encoder_out"."""
    if isinstance(output, dict):
        output = output["encoder_out"]
    while isinstance(output, list | tuple):
        output = output[0]
    return 0 if output is None else len(output)
