"""Generators: what `--generator` chooses among. Each keeps fairseq's `generate` call."""

# Importing registers them, and so before anyone else's.
from fairseq_plugin.generators import (
    beam,
    ctc,
    greedy,
    logprobs,
    processors,
    refine,
    registry,
    repetition_penalty,
    scoring,
    stock,
)

__all__ = ["beam", "ctc", "greedy", "logprobs", "refine", "scoring", "stock"]
__all__ += ["processors", "registry", "repetition_penalty"]
