"""Options for guided search."""

import math
from dataclasses import dataclass, fields
from typing import Any, Optional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options.fields import choice, flag, option
from fairseq_plugin.options.scopes import AT_LOADING, Where

CAFFE2 = "search_style", "caffe2"


def guide(default: Any, text: str, *places: Where, **scope: Any) -> Any:
    return option(default, text, Where.SEARCH, *places, is_beyond_stock=True, **scope)


def guide_choice(text: str, choices: str, **scope: Any) -> Any:
    return choice(text, choices, Where.SEARCH, is_beyond_stock=True, **scope)


@dataclass
class GuidedOptions:
    shortlist: Any = guide(
        None,
        "a lexicon or a list of tokens that restricts the output: FILE or NAME=FILE,NAME=FILE",
        reads_files=True,
    )
    shortlist_topk: int = guide(
        200, "the translations to keep of each source token; 0 keeps all", needs="shortlist"
    )
    word_rewards: Optional[str] = guide(
        None, "a file of tokens, and what each adds to a score", reads_files=True
    )
    ban_unk: bool = guide(False, "never choose <unk>")
    avoid_list: Optional[str] = guide(
        None, "a file of phrases that no output may contain", reads_files=True
    )
    allowed_outputs: Optional[str] = guide(
        None, "a file of lines: each output is one of them", reads_files=True
    )
    start_token: Optional[str] = guide(None, "the decoder's first input (default: the task's)")
    repetition_penalty: float = guide(1.0, "multiply a repeated token's log-probability by this")
    sampling_epsilon: float = guide(
        0.0, "never sample a token less probable than this, as 0.02", requires=("sampling", True)
    )
    logits_processors: Any = guide(None, "registered logits processors to apply: NAME,NAME")

    search_style: str = guide_choice("whose beam search to follow", "fairseq sockeye caffe2")
    length_penalty_beta: float = guide(
        0.0, "divide by ((beta + length) / (beta + 1)) ** lenpen", overridden_by=("unnormalized",)
    )
    brevity_penalty_type: str = guide_choice(
        "where the expected length ratio comes from", "none constant learned"
    )
    brevity_penalty_weight: float = guide(
        1.0, "the weight of the brevity penalty", needs="brevity_penalty_type"
    )
    brevity_penalty_constant_length_ratio: float = guide(
        1.0,
        "the expected length of the output over that of the source",
        requires=("brevity_penalty_type", "constant"),
    )
    beam_search_stop: str = guide_choice(
        "which hypotheses Sockeye's search waits for",
        "all first",
        requires=("search_style", "sockeye"),
    )
    num_steps: int = guide(
        0,
        "the steps of Caffe2's search (default: the length limit, plus one)",
        requires=CAFFE2,
        overridden_by=("match_source_len",),
    )
    post_eos_penalty: float = guide(
        0.0, "what Caffe2's search adds after an EOS, such as -5", requires=CAFFE2
    )
    lattice_file: Optional[str] = guide(
        None,
        "write the lattices of Caffe2's search, as JSON Lines",
        *AT_LOADING,
        Where.HUB,
        requires=CAFFE2,
    )

    def check_guided(self) -> None:
        for each in fields(GuidedOptions):
            value = getattr(self, each.name)
            if isinstance(value, float) and math.isinf(value):
                raise UsageError(f"{flag(each.name)} must be finite")
            if isinstance(value, int | float) and value < 0 and each.name != "post_eos_penalty":
                raise UsageError(f"{flag(each.name)} cannot be negative")
        if self.repetition_penalty == 0:
            raise UsageError("--repetition-penalty must be greater than 0")
        if self.sampling_epsilon >= 1:
            raise UsageError("--sampling-epsilon is a probability, and must be less than 1")
