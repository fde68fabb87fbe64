"""A generator leaves its beam size in BART's attention, which breaks training with `--eval-bleu`.

The attention then takes every run of that many sentences for one: it fails on most batch sizes,
and on the others silently reads the wrong source. No search calls `forward`, so it runs with 1.
"""

import functools
from typing import Any

from fairseq.models.bart import BARTModel


def apply() -> bool:
    if not hasattr(BARTModel, "set_beam_size"):
        return False
    forward = BARTModel.forward

    @functools.wraps(forward)
    def forward_without_beams(model: Any, *args: Any, **kwargs: Any) -> Any:
        layers = model.decoder.layers
        attentions: list[Any] = [getattr(layer, "encoder_attn", None) for layer in layers]
        beams = {each: each.beam_size for each in attentions if getattr(each, "beam_size", 1) > 1}
        for attention in beams:
            attention.beam_size = 1
        try:
            return forward(model, *args, **kwargs)
        finally:
            for attention, beam_size in beams.items():
                attention.beam_size = beam_size

    BARTModel.forward = forward_without_beams
    return True
