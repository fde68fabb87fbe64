"""What passes through the pipeline."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fairseq_plugin.search.request import Request


class Route(NamedTuple):
    """A pair of languages other than the one that the model was loaded for."""

    source: str
    target: str
    has_own_generator: bool


@dataclass(slots=True, eq=False)
class Item(Request):
    """A request, with what the pipeline knows of the line or the utterance that it came from."""

    text: str | None = None  # the source, where it is known; in subwords once it is prepared
    references: Sequence[str] = ()
    label: str | None = None  # what follows `H-`, if it is not the number
    languages: tuple[object, object] | None = None  # a call's source and target, unless it has keys

    # `Source.prepare` sets the rest.
    inputs: Any = None  # what the models get; without any, the answer is empty
    group: Hashable = None  # only items of one group are submitted together
    factors: Any = None
    given_keys: dict[str, Any] | None = None  # its record as it was read, if the search's differs
    given_output: str | None = None  # the text that is scored, which its tokens may not spell
    reference_tokens: list[int] | None = None
    phrases: Sequence[list[int]] = ()  # the required ones, as tokens
    hidden_prefix: Sequence[int] = ()  # forced tokens that are left out of the translation
    audio_seconds: float = 0.0
    seconds: float = 0.0  # its share of the models' time
    is_skipped: bool = False  # whether the user allowed its error; if not, the run fails in the end
    route: Route | None = None
    # A paragraph is not decoded itself. Its sentences are.
    sentences: Sequence["Item"] = ()
    gaps: Sequence[str] = ()  # the white space between them
    unanswered: int = 0  # how many of them are still being decoded
    line: "Item | None" = None  # of a sentence, its paragraph
