"""How every generator names a sentence that it could not wholly decode."""

import logging
from typing import Any

from fairseq_plugin.engine import samples

logger = logging.getLogger(__name__)

GAVE_NAN = "the model gave NaN"


def report(sample: dict[str, Any], row: int, cause: str, has_hypotheses: bool) -> None:
    warn_of(samples.names(sample)[row], cause, has_hypotheses)


def warn_of(name: str, cause: str, has_hypotheses: bool) -> None:
    effect = "some hypotheses were lost" if has_hypotheses else "it is left empty"
    logger.warning("%s: %s, so %s", name, cause, effect)
