"""What a line's keys change in its source and in the text of its output."""

from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.models.factors import owners
from fairseq_plugin.notices import warn
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sources.directions import Direction
from fairseq_plugin.text.guides import GUIDING_KEYS


def apply(item: Item, tokens: list[int], direction: Direction, is_factored: bool) -> list[int]:
    """Return the source's tokens, with its prefix. The search reads the keys that guide it."""
    record, encoder, inference = item.record, direction.encoder, direction.inference
    if inference.options.constraints:
        item.phrases = [encoder.target(str(each)) for each in required_phrases(item)]
    for key in filter(record.get, GUIDING_KEYS):
        # fairseq's own search can require phrases too.
        if not (inference.reads_guides or (key == "constraints" and item.phrases)):
            raise UsageError(f'"{key}" needs the plugin\'s beam search')
    for key in filter(record.get, ("factors", "source_prefix_factors")):
        if not is_factored:
            warn(f'"{key}": no effect on this task')
    item.given_keys, item.record = record, encoder.with_phrases_spelt(record)
    item.hidden_prefix = encoder.hidden_prefix(record)
    prefix, prefix_tokens = encoder.source_prefix(record)
    prefix_factors = record.get("source_prefix_factors")
    if is_factored and (prefix_factors or (prefix_tokens and item.factors)):
        both = by_token(prefix_factors, prefix), by_token(item.factors, item.text or "")
        if not prefix_tokens or None in both or len(both[0]) != len(both[1]):
            raise UsageError(
                "source_prefix_factors must match source_prefix, as factors must match text"
            )
        item.factors = [" ".join(start + rest) for start, rest in zip(*both, strict=True)]
    if prefix_tokens:
        item.text = f"{prefix} {item.text}"
    return prefix_tokens + tokens


def required_phrases(item: Item) -> list[Any]:
    """Return them as a list. A value of another type is left for the search to refuse."""
    phrases = item.record.get("constraints")
    return [phrases] if isinstance(phrases, str) else phrases if isinstance(phrases, list) else []


def by_token(streams: Any, subwords: str) -> Any:
    """Give each stream of factors a symbol for each subword, or return None if one does not fit."""
    if not (isinstance(streams, list) and all(isinstance(each, str) for each in streams)):
        return None
    spread = []
    for symbols in map(str.split, streams):
        if (places := owners(subwords.split(), len(symbols))) is None:
            return None
        spread.append([symbols[place] for place in places])
    return spread
