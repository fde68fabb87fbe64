"""What is kept for a model between calls: its arranged weights, and a search with its graphs."""

import threading
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fairseq_plugin.scorers.weights import DecoderWeights
from fairseq_plugin.search.runners import Runner


class ModelCache:
    def __init__(self, weights: DecoderWeights, fingerprint: object):
        self.weights = weights
        self.fingerprint = fingerprint
        # A search is filed under its first model, and its buffers serve one thread at a time.
        self.lock = threading.Lock()
        self.runner: Runner | None = None
        self.runner_key: object = None


# Beside the models and not on them, so that they can still be copied and pickled.
_caches: WeakKeyDictionary[nn.Module, ModelCache] = WeakKeyDictionary()


def cache_of(model: Any) -> ModelCache:
    """The model's cache, made anew if its weights have changed or moved."""
    fingerprint = _fingerprint(model.decoder)
    cache = _caches.get(model)
    if cache is None or cache.fingerprint != fingerprint:
        cache = _caches[model] = ModelCache(DecoderWeights(model.decoder), fingerprint)
        can_train = not getattr(model, "_is_generation_fast", False)
        if can_train and _forget_when_training not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_forget_when_training)
    return cache


def take_weights(model: Any) -> ModelCache:
    """Arrange the weights and free the originals. fairseq cannot run the decoder after this."""
    cache = ModelCache(DecoderWeights(model.decoder), fingerprint=None)
    shared = {id(each) for each in model.encoder.parameters()} if hasattr(model, "encoder") else ()
    for parameter in model.decoder.layers.parameters():
        if id(parameter) not in shared:
            parameter.data = parameter.new_empty(0)
    return cache


def _fingerprint(decoder: nn.Module) -> object:
    """Reads every weight: fairseq's optimisers write through `.data`, which no counter sees."""
    weights = [parameter.detach() for parameter in decoder.parameters()]
    # A plain sum would miss swapped entries, and signs that flip in pairs.
    widest = max(weight.size(-1) for weight in weights)
    probe = torch.arange(widest, device=weights[0].device).cos().to(weights[0].dtype)
    digests = [each if each.dim() == 1 else each @ probe[: each.size(1)] for each in weights]
    contents = torch.cat(digests).float().cpu().numpy().tobytes()
    return [(weight.data_ptr(), weight.dtype) for weight in weights], contents


def _forget_when_training(model: nn.Module, inputs: Any) -> None:
    """After --eval-bleu has validated, training needs the memory back."""
    if model.training:
        _caches.pop(model, None)
