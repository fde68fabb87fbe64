"""The convolutions before a speech encoder's layers, on a padded batch that ignores its padding.

In fairseq, padding leaks in through GroupNorm's statistics and through each convolution that
reaches past an utterance's end. Here the first sees only real frames, and the second sees zeros.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Embedded = tuple[Tensor, list[int]]  # [B, T, D], and how many frames of each row are real


def embed_waveforms(trunk: Any, waveforms: Sequence[Tensor]) -> Embedded:
    """Compute the input of the first transformer layer of wav2vec 2.0 or HuBERT."""
    hidden, lengths = _padded(waveforms)[:, None], [len(each) for each in waveforms]
    for part in _leaves(trunk.feature_extractor):
        if isinstance(part, nn.Conv1d):
            lengths = _lengths_after(part, lengths)
        if isinstance(part, nn.GroupNorm):  # it normalises over time, so it must skip the padding
            hidden = _group_norm(part, hidden, lengths)
        else:
            hidden = part(hidden)
    hidden = trunk.layer_norm(hidden.mT)
    if trunk.post_extract_proj is not None:
        hidden = trunk.post_extract_proj(hidden)
    positions = hidden.mT
    for part in _leaves(trunk.encoder.pos_conv):
        positions = part(_zeroed(positions, lengths) if isinstance(part, nn.Conv1d) else positions)
    hidden = hidden + positions.mT
    return hidden if trunk.encoder.layer_norm_first else trunk.encoder.layer_norm(hidden), lengths


def embed_features(encoder: Any, features: Sequence[Tensor]) -> Embedded:
    """Compute the input of the first transformer layer of a speech-to-text encoder."""
    hidden, lengths = _padded(features).mT.contiguous(), [len(each) for each in features]
    for convolution in encoder.subsample.conv_layers:
        hidden = functional.glu(convolution(_zeroed(hidden, lengths)), dim=1)
        lengths = _lengths_after(convolution, lengths)
    no_padding = hidden.new_zeros(1, hidden.size(2), dtype=torch.bool)
    positions = encoder.embed_positions(no_padding).to(hidden)
    return encoder.embed_scale * hidden.mT + positions, lengths


def padding_mask(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Return `[B, T]`, which is true after each row's end."""
    ends = torch.tensor(lengths).to(device, non_blocking=True)
    return torch.arange(max(lengths), device=device) >= ends[:, None]


def _padded(inputs: Sequence[Tensor]) -> Tensor:
    return nn.utils.rnn.pad_sequence(list(inputs), batch_first=True)


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    return (part for part in module.modules() if next(part.children(), None) is None)


def _lengths_after(convolution: Any, lengths: list[int]) -> list[int]:
    lost = convolution.kernel_size[0] - 2 * convolution.padding[0]
    return [(length - lost) // convolution.stride[0] + 1 for length in lengths]


def _zeroed(hidden: Tensor, lengths: list[int]) -> Tensor:
    if min(lengths) == max(lengths):
        return hidden
    return hidden.masked_fill(padding_mask(lengths, hidden.device)[:, None], 0)


def _group_norm(norm: nn.GroupNorm, hidden: Tensor, lengths: list[int]) -> Tensor:
    """Normalise `[B, C, T]` over each row's real frames. wav2vec has a group for each channel."""
    if min(lengths) == max(lengths):
        return norm(hidden)
    padding = padding_mask(lengths, hidden.device)[:, None]
    count = padding.logical_not().sum(2, keepdim=True)
    # This is the model's largest tensor, so it is changed in place.
    values = hidden.float().masked_fill_(padding, 0)
    values.sub_(values.sum(2, keepdim=True) / count).masked_fill_(padding, 0)
    variance = torch.linalg.vector_norm(values, dim=2, keepdim=True).square() / count
    scale = norm.weight[:, None] * (variance + norm.eps).rsqrt()
    return values.mul_(scale).add_(norm.bias[:, None]).to(hidden.dtype)
