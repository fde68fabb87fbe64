"""All that shapes a search, apart from its models and its sizes."""

from dataclasses import dataclass
from typing import Literal

from fairseq_plugin.search.custom import Processor
from fairseq_plugin.search.finalizers import Ranking
from fairseq_plugin.search.output_trie import OutputTrie
from fairseq_plugin.search.phrase_index import PhraseIndex

Style = Literal["fairseq", "sockeye", "caffe2", "greedy"]


@dataclass(frozen=True)
class SearchSettings:
    """Requests can share a search if their settings are equal."""

    vocabulary: int
    pad: int
    unk: int
    eos: int
    beam_size: int
    min_length: int
    ranking: Ranking
    unk_penalty: float
    temperature: float
    no_repeat_ngram_size: int
    member_weights: tuple[float, ...]
    sums_probabilities: bool
    lm_weight: float  # if it is not 0, the last member is the language model
    wants_attention: bool
    wants_graph: bool
    keeps_own_forward: bool = False  # whether even a plain LSTM has to run its own code
    style: Style = "fairseq"
    other_ends: tuple[int, ...] = ()  # mBART closes its text before its own EOS, a language tag
    wanted: int | None = None  # how many hypotheses the caller will read, if not all
    stops_at_first: bool = False
    post_eos_penalty: float = 0
    wants_lattice: bool = False
    sampling: tuple[int, float] | None = None  # top k and top p, where they are above 0
    sampling_epsilon: float = 0
    diverse_groups: tuple[int, float] | None = None  # their number, and the penalty's strength
    diversity_rate: float | None = None
    exact_length: bool = False
    bans_unk: bool = False
    suppressed_tokens: tuple[int, ...] = ()
    allowed_outputs: OutputTrie | None = None
    asks_for_allowed_tokens: bool = False  # whether each request has a function to ask
    rewards: tuple[tuple[int, float], ...] = ()
    phrases_are_ordered: bool = False
    avoid_list: PhraseIndex | None = None
    continuing_tokens: tuple[int, ...] = ()  # whose word goes on in the next token
    unprinted_tokens: tuple[int, ...] = ()  # such as <s>, which the text leaves out
    factor_starts: tuple[int, ...] = ()
    processors: tuple[Processor, ...] = ()  # the registered ones that are in use

    @property
    def forces_end(self) -> bool:
        """Whether the last step is kept for EOS."""
        return self.exact_length or self.style in ("fairseq", "sockeye")

    @property
    def is_diverse(self) -> bool:
        return self.diverse_groups is not None or self.diversity_rate is not None

    @property
    def shrinks_beam(self) -> bool:
        """Whether this is fairseq's `PrefixConstrainedBeamSearch`, which has only K candidates."""
        is_plain = self.style == "fairseq" and not (self.sampling or self.is_diverse)
        return is_plain and self.asks_for_allowed_tokens

    @property
    def rewards_after_offers(self) -> bool:
        return self.style == "caffe2" and not self.sampling
