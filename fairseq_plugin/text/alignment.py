"""Alignments from attention, in the forms that fairseq's `--print-alignment` gives them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq.data.data_utils import collate_tokens
from torch import Tensor

from fairseq_plugin.engine import locks


def needs_full_context(ensemble: Any) -> bool:
    """Return whether a model learnt to align with the whole target in view (Garg et al., 2019)."""
    return any(getattr(model, "full_context_alignment", False) for model in ensemble.models)


def full_context_attention(
    models: Sequence[Any], sources: Tensor, targets: Sequence[Tensor], pad: int, eos: int
) -> np.ndarray:
    """Run the models again on N sources and their finished targets, for `[N, S, T]` attention."""
    inputs = collate_tokens(targets, pad, eos, move_eos_to_beginning=True).to(sources.device)
    with locks.exclusive(models):
        members = [
            model(sources, (sources != pad).sum(1), inputs)[1]["attn"][0] for model in models
        ]
    return torch.stack(members).float().mean(0).mT.cpu().numpy()


def hard(
    attention: np.ndarray, source: np.ndarray, target: np.ndarray, uncounted: tuple[int, ...]
) -> list[tuple[int, int]]:
    """Return the (source, target) positions of aligned words, given `[S, T]` attention."""
    source_words, target_words = (~np.isin(side, uncounted) for side in (source, target))
    if not source_words.any():
        return []
    chosen = attention[source_words][:, target_words].argmax(0).tolist()
    return [(source_word, target_word) for target_word, source_word in enumerate(chosen)]


def soft(attention: np.ndarray, source: np.ndarray, pad: int) -> list[list[str]]:
    return [[f"{weight:.6f}" for weight in row] for row in attention[source != pad].T.tolist()]
