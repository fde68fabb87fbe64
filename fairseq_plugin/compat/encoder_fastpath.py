"""fairseq's encoder calls a private torch kernel that now fails on padded batches."""

import functools
from typing import Any

from fairseq.modules.transformer_layer import TransformerEncoderLayerBase


def apply() -> bool:
    initialize = TransformerEncoderLayerBase.__init__
    if "can_use_fastpath" not in initialize.__code__.co_names:
        return False

    @functools.wraps(initialize)
    def initialize_without_fastpath(layer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(layer, *args, **kwargs)
        layer.can_use_fastpath = False

    TransformerEncoderLayerBase.__init__ = initialize_without_fastpath
    return True
