"""What is asked of one sentence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_plugin.search.output_trie import ROOT
from fairseq_plugin.search.phrase_index import PhraseIndex

Phrase = tuple[int, ...]
# This maps a hypothesis's tokens, from the start token on, to those that may come next.
AllowedTokens = Callable[[Tensor], Sequence[int] | Tensor]


@dataclass(eq=False, slots=True)
class Request:
    """One sentence to decode."""

    limit: int  # the last step, and so the most tokens before EOS
    start_token: int
    prefix: Phrase = ()  # tokens to force; pad leaves its step free
    prefix_factors: np.ndarray | None = None  # [tokens, F] target factors to force
    required: Sequence[Phrase] = ()
    avoided: PhraseIndex | None = None  # its own phrases to avoid
    exempt: Sequence[int] = ()  # the numbers of phrases in the common avoid list that it may use
    shortlist: np.ndarray | None = None  # the tokens that it may use
    allowed_tokens: AllowedTokens | None = None
    trie_node: int = ROOT  # where its prefix leads in the trie of allowed outputs
    expected_length: float = 0  # for the brevity penalty
    seed: int = 0
    row: int = 0  # in the batch that it came with
    input_size: int = 0  # what it counts against --max-tokens
    # The rest comes from the encoders.
    encodings: Sequence[Any] = ()  # one for each model, which only that model's scorer reads
    source_length: int = 0  # the most real positions in a fast model's encoding
    source_width: int = 0  # the same with its batch's padding, over which attention is reported

    @property
    def prefix_width(self) -> int:
        return max(len(self.prefix), 0 if self.prefix_factors is None else len(self.prefix_factors))
