"""Speech at the edge: Kaldi data folders as a task, and the driver for frame scores."""

from typing import Any


def serves(cfg: Any) -> bool:
    """Whether `main` should take this run of fairseq-generate."""
    return False


def main(cfg: Any) -> Any:
    raise NotImplementedError
