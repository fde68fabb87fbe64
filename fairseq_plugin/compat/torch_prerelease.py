"""fairseq's encoder cannot parse the version of a torch built from source, such as `2.6.0a0`."""

import re
from typing import Any

import torch
from fairseq.models.transformer import transformer_encoder
from fairseq.modules import transformer_layer


def apply() -> bool:
    if torch.__version__.partition("+")[0].split(".")[2].isdigit():
        return False
    for module in (transformer_encoder, transformer_layer):
        vars(module)["int"] = _int_without_suffix
    return True


def _int_without_suffix(value: Any) -> int:
    return int(re.sub(r"(a|b|rc)\d+$", "", value) if isinstance(value, str) else value)
