"""Puts each of a generator's models on the engine that will run it."""

from collections.abc import Callable, Sequence
from typing import Any

from fairseq_plugin.engine import engines
from fairseq_plugin.engine.encoding import Member
from fairseq_plugin.engine.fast.model import fast_model
from fairseq_plugin.generators.registry import Context
from fairseq_plugin.options import GenerationOptions


def find_members(
    named: Sequence[tuple[str, Any]],
    options: GenerationOptions,
    context: Context,
    unsupported_reason: Callable[[Any], str | None],
) -> list[Member]:
    is_fast = engines.choose_fast(named, options.engine, unsupported_reason)
    backend = engines.choose_backend(is_fast, options.quantize, context.allows_rounding)
    return [
        Member(model, fast_model(model, backend, context.ownership) if fast else None)
        for (_, model), fast in zip(named, is_fast, strict=True)
    ]
