"""fairseq's encoder calls a private torch kernel that now fails on padded batches."""

from fairseq.modules.transformer_layer import TransformerEncoderLayerBase


def apply() -> bool:
    TransformerEncoderLayerBase.can_use_fastpath = property(lambda _: False, lambda *_: None)
    return True
