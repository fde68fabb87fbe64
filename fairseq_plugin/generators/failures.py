"""How every generator names a sentence that it could not wholly decode."""

import logging
from typing import Any

import torch

logger = logging.getLogger(__name__)

GAVE_NAN = "the model gave NaN"


def report(sample: dict[str, Any], row: int, cause: str, has_hypotheses: bool) -> None:
    number = int(sample["id"][row]) if torch.is_tensor(sample.get("id")) else row
    name = sample["names"][row] if "names" in sample else f"sentence {number}"
    effect = "some hypotheses were lost" if has_hypotheses else "it is left empty"
    logger.warning("%s: %s, so %s", name, cause, effect)
