"""What is kept for a model between calls: its rearranged weights."""

import os
import threading
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fairseq_plugin.engine.fast.encoder import FastEncoder
from fairseq_plugin.engine.fast.weights import DecoderWeights, releaser
from fairseq_plugin.engine.support import has_plain_encoder
from fairseq_plugin.errors import UsageError
from fairseq_plugin.kernels.linear import Backend

# A shared model may be changed by its user, so its weights are compared on each call. An owned one
# is not. The originals of a taken one are freed, after which fairseq cannot run it.
Ownership = Literal["shared", "owned", "taken"]


class FastModel:
    def __init__(self, model: Any, backend: Backend, ownership: Ownership, fingerprint: object):
        release = releaser(model) if ownership == "taken" else None
        self.weights = DecoderWeights(model.decoder, backend, release)
        self.encoder = None
        if has_plain_encoder(model):
            self.encoder = FastEncoder(model.encoder, backend, release)
        self.ownership = ownership
        self.fingerprint = fingerprint


_lock = threading.RLock()
# These are kept beside the models and not on them, so that those can still be copied and pickled.
_fast_models: WeakKeyDictionary[nn.Module, FastModel] = WeakKeyDictionary()


def fast_model(model: Any, backend: Backend = "best", ownership: Ownership = "shared") -> FastModel:
    """Return the model's rearranged weights, made anew if the originals have changed or moved."""
    kept = _fast_models.get(model)
    if kept and kept.ownership == "taken":
        if kept.weights.backend != backend:
            raise UsageError("--quantize cannot be changed once the model is loaded")
        return kept
    fingerprint = backend, _fingerprint(_fast_parts(model)) if ownership == "shared" else None
    with _lock:
        kept = _fast_models.get(model)
        if kept is None or kept.fingerprint != fingerprint:
            kept = _fast_models[model] = FastModel(model, backend, ownership, fingerprint)
            can_train = not getattr(model, "_is_generation_fast", False)
            if can_train and _forget_when_training not in model._forward_pre_hooks.values():
                model.register_forward_pre_hook(_forget_when_training)
    return kept


def _fast_parts(model: Any) -> list[Any]:
    return [model.decoder, model.encoder] if has_plain_encoder(model) else [model.decoder]


def _fingerprint(parts: list[Any]) -> object:
    """Digest every weight: fairseq's optimisers write through `.data`, which no counter sees."""
    # Only leaves count. An encoder layer's own parameters are stale copies, which nothing reads.
    leaves = (module for part in parts for module in part.modules() if not module._modules)
    weights = [parameter.detach() for parameter in nn.ModuleList(leaves).parameters()]
    # A plain sum would miss swapped entries, and signs that flip in pairs.
    widest = max(weight.size(-1) for weight in weights)
    probe = torch.arange(widest, device=weights[0].device).cos().to(weights[0].dtype)
    digests = [each if each.dim() == 1 else each @ probe[: each.size(1)] for each in weights]
    contents = torch.cat(digests).float().cpu().numpy().tobytes()
    return [(weight.data_ptr(), weight.dtype) for weight in weights], contents


def _forget_when_training(model: nn.Module, inputs: Any) -> None:
    """Free the rearranged weights when training goes on after --eval-bleu."""
    if model.training:
        _fast_models.pop(model, None)


def _new_lock() -> None:
    """Replace the lock in a forked child, which lacks the thread that may have held it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
