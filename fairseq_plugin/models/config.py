"""The architecture's own flags."""

import itertools
import math
from dataclasses import dataclass, fields
from typing import Any

from fairseq.dataclass import FairseqDataclass

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options.fields import choice, flag, option


@dataclass
class Extensions(FairseqDataclass):
    source_factor_combine: str = choice("how factors join their word", "sum concat")
    source_factor_dim: int = option(8, "the width of each concatenated source factor")
    relative_position_buckets: int = option(0, "use T5's attention bias, with this many buckets")
    relative_position_max_distance: int = option(128, "longer distances share the last bucket")
    adaptive_input_cutoffs: str = option("", "where the vocabulary's bands meet, as in 2000,6000")
    adaptive_input_divisor: float = option(4.0, "each band is this many times narrower")
    adaptive_input_dim: int = option(0, "the first band's width (default: the model's)")
    learned_positions: int = option(0, "learn a table of this many positions, on both sides")
    position_mode: str = choice("what happens past the table's end", "raise clip wrap")
    length_ratio_head: bool = option(False, "predict the target's length over the source's")


FIELDS = [each for each in fields(Extensions) if each.name != "_name"]


def check(args: Any, has_source_factors: bool) -> None:
    """Refuse flags that contradict each other, or that would have no effect."""
    given = {each.name: each for each in FIELDS if getattr(args, each.name) != each.default}
    for name, each in given.items():
        value, choices = getattr(args, name), each.metadata.get("choices")
        if choices and value not in choices:
            raise UsageError(f"{flag(name)} {value} is not one of {', '.join(choices)}")
        if isinstance(value, int | float) and not 0 < value < math.inf:
            raise UsageError(f"{flag(name)} must be a number greater than 0")
    buckets, cutoffs = args.relative_position_buckets, args.adaptive_input_cutoffs
    for name, is_met, need in [
        ("source_factor_combine", has_source_factors, "--source-factors"),
        ("source_factor_dim", "source_factor_combine" in given, "--source-factor-combine concat"),
        ("relative_position_buckets", buckets >= 4, "at least 4 buckets"),
        (
            "relative_position_buckets",
            args.relative_position_max_distance > buckets // 2,
            f"a --relative-position-max-distance above {buckets // 2}",
        ),
        (
            "relative_position_buckets",
            not args.cross_self_attention,
            "a model without --cross-self-attention",
        ),
        ("relative_position_max_distance", buckets, "--relative-position-buckets"),
        ("adaptive_input_divisor", cutoffs, "--adaptive-input-cutoffs"),
        ("adaptive_input_dim", cutoffs, "--adaptive-input-cutoffs"),
        ("position_mode", args.learned_positions, "--learned-positions"),
        (
            "learned_positions",
            not args.no_token_positional_embeddings,
            "a model without --no-token-positional-embeddings",
        ),
    ]:
        if name in given and not is_met:
            raise UsageError(f"{flag(name)} needs {need}")
    if args.adaptive_input and not cutoffs:
        raise UsageError("--adaptive-input needs --adaptive-input-cutoffs")


def cutoffs_of(args: Any, vocabulary: int, size: int) -> list[int]:
    """Return the cutoffs, and check that they fit the vocabulary and the first band's width."""
    text = str(args.adaptive_input_cutoffs)  # Hydra may give a list, or one number
    try:
        cutoffs = [int(word) for word in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        cutoffs = []
    if not cutoffs:
        raise UsageError(f"--adaptive-input-cutoffs {text}: expected numbers, as in 2000,6000")
    edges = [0, *cutoffs] + [vocabulary] * (cutoffs[-1] != vocabulary)
    # fairseq's module zeroes row 1 of every band.
    if any(end - start < 2 for start, end in itertools.pairwise(edges)):
        raise UsageError(
            f"--adaptive-input-cutoffs {text} do not fit a vocabulary of {vocabulary} symbols: "
            "they must rise, and leave at least 2 symbols in each band"
        )
    if size // args.adaptive_input_divisor ** (len(edges) - 2) < 1:
        raise UsageError(
            f"--adaptive-input-divisor {args.adaptive_input_divisor:g} leaves the last of "
            f"{len(edges) - 1} bands no width, since the first has {size}"
        )
    return cutoffs
