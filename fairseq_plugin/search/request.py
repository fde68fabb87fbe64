"""One sentence or utterance, from when it is asked for until it has its hypotheses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.output_trie import ROOT
from fairseq_plugin.search.phrase_index import PhraseIndex

if TYPE_CHECKING:
    from fairseq_plugin.search.trellis import Lattice

DEFAULT_START = -1  # As a start token, this leaves the choice to the generator.

Phrase = tuple[int, ...]
# This maps a hypothesis's tokens, from the start token on, to those that may come next.
AllowedTokens = Callable[[Tensor], Sequence[int] | Tensor]


@dataclass(eq=False, slots=True)
class Request:
    # Whoever asks sets these.
    number: int = 0  # from 0, in the caller's whole input
    name: str = ""  # for messages
    record: dict[str, Any] = field(default_factory=dict)  # the keys of its JSON line
    source: Sequence[int] | None = None  # what the encoder reads, with its sample's padding if any
    size: int = 0  # what it counts against --max-tokens
    start_token: int = DEFAULT_START
    prefix: Phrase = ()  # tokens to force; pad leaves its step free
    required: Sequence[Phrase] = ()
    part: int = 0  # from 1, among the sentences of a split line, which share its number

    # The generator adds what its options and the record ask of the search.
    limit: int = 0  # the last step, and so the most tokens before EOS
    prefix_factors: np.ndarray | None = None  # [tokens, F] target factors to force
    avoided: PhraseIndex | None = None  # its own phrases to avoid
    exempt: Sequence[int] = ()  # the numbers of phrases in the common avoid list that it may use
    shortlist: np.ndarray | None = None  # the tokens that it may use
    allowed_tokens: AllowedTokens | None = None
    trie_node: int = ROOT  # where its prefix leads in the trie of allowed outputs
    expected_length: float = 0  # for the brevity penalty
    predicts_length: bool = False  # whether that length is left to the encoders
    seed: int = 0

    # These come from the encoders.
    encodings: Sequence[Any] = ()  # one for each model, which only that model's scorer reads
    row: int = 0  # in the batch that it was encoded with
    source_length: int = 0  # the most real positions in a fast model's encoding
    source_width: int = 0  # the same with its sample's padding, over which attention is reported

    # This is the answer.
    hypotheses: Sequence[Hypothesis] = ()  # best first
    error: str | None = None  # why it has none
    saw_nan: bool = False
    lattice: "Lattice | None" = None
