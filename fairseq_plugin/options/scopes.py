"""Where an option applies. Ours say so where they are declared, and fairseq's are listed here."""

from enum import Enum
from typing import NamedTuple


class Where(Enum):
    """A value is an aspect of a run, and the words for a message."""

    SEARCH = "generator", "in a beam search"
    REFINEMENT = "generator", "in iterative refinement"
    SCORING = "generator", "with --score-reference"
    BEST_PATH = "generator", "on frame scores without --lexicon or --lm-path"
    CTC_SEARCH = "generator", "in a CTC beam search"
    FRAME_SCORES = "generator", "on frame scores"

    GENERATE = "entry", "fairseq-generate"
    INTERACTIVE = "entry", "fairseq-interactive"
    LOAD = "entry", "load()"
    CALL = "entry", "one call"
    HUB = "entry", "the hub"

    SUBSET = "input", "without --input-file"
    TEXT = "input", "on text"
    AUDIO = "input", "on utterances"

    LOG = "output", "without --output-file"
    PLAIN = "output", "on text output"
    JSON = "output", "on JSON output"

    def __init__(self, aspect: str, words: str):
        self.aspect, self.words = aspect, words


class Scope(NamedTuple):
    """An aspect that `places` does not mention sets no condition."""

    places: tuple[Where, ...] = ()
    needs: str | None = None  # It has no effect unless this option is set too.
    overridden_by: tuple[str, ...] = ()
    requires: tuple[str, object] | None = None  # It is an error unless this option has this value.
    is_beyond_stock: bool = False  # whether fairseq's own generators lack it
    reads_files: bool = False

    def among(self, aspect: str) -> list[Where]:
        return [place for place in self.places if place.aspect == aspect]

    def covers(self, *places: Where) -> bool:
        """Say whether it applies in any of these places, which share an aspect."""
        own = self.among(places[0].aspect)
        return not own or any(place in own for place in places)


SEARCH, REFINEMENT = (Where.SEARCH,), (Where.REFINEMENT,)
ON_TOKENS = (Where.SEARCH, Where.REFINEMENT, Where.SCORING)
CTC = (Where.BEST_PATH, Where.CTC_SEARCH)
ON_FRAMES = (*CTC, Where.FRAME_SCORES)
JOB = (Where.GENERATE,)
AT_LOADING = (Where.GENERATE, Where.INTERACTIVE, Where.LOAD)
OUR_ENTRIES = (*AT_LOADING, Where.CALL)
WORDS = (Where.SUBSET, Where.TEXT)
DETAILED = (Where.LOG, Where.JSON)

_LENGTH = Scope(SEARCH, overridden_by=("match_source_len", "num_steps"))
FAIRSEQ_SCOPES = {
    "beam": Scope((*SEARCH, Where.CTC_SEARCH)),
    "nbest": Scope((*SEARCH, *REFINEMENT, Where.CTC_SEARCH, *OUR_ENTRIES, *DETAILED)),
    "max_len_a": _LENGTH,
    "max_len_b": _LENGTH,
    "min_len": Scope(SEARCH, overridden_by=("match_source_len",)),
    "match_source_len": Scope(SEARCH + WORDS),
    "unnormalized": Scope(SEARCH),
    "no_early_stop": Scope(),  # fairseq never reads it.
    "no_beamable_mm": Scope(SEARCH + AT_LOADING),
    "lenpen": Scope(SEARCH, overridden_by=("unnormalized",)),
    "unkpen": Scope(SEARCH),
    "replace_unk": Scope(ON_TOKENS + OUR_ENTRIES + WORDS, reads_files=True),
    "sacrebleu": Scope(JOB + ON_TOKENS + CTC),
    "score_reference": Scope((Where.SCORING, Where.GENERATE, Where.HUB, *WORDS, *DETAILED)),
    "prefix_size": Scope((*SEARCH, Where.GENERATE, Where.INTERACTIVE, *WORDS)),
    "no_repeat_ngram_size": Scope(SEARCH),
    "sampling": Scope(SEARCH),
    "sampling_topk": Scope(SEARCH, requires=("sampling", True)),
    "sampling_topp": Scope(SEARCH, requires=("sampling", True)),
    "constraints": Scope(SEARCH + WORDS),
    "temperature": Scope(SEARCH + ON_FRAMES),
    "diverse_beam_groups": Scope(SEARCH),
    "diverse_beam_strength": Scope(SEARCH, needs="diverse_beam_groups"),
    "diversity_rate": Scope(SEARCH),
    "print_alignment": Scope(ON_TOKENS + CTC + DETAILED),
    "print_step": Scope(ON_TOKENS + OUR_ENTRIES + DETAILED),
    "lm_path": Scope((*SEARCH, Where.CTC_SEARCH, *AT_LOADING, Where.HUB), needs="lm_weight"),
    "lm_weight": Scope((*SEARCH, Where.CTC_SEARCH), needs="lm_path"),
    "iter_decode_eos_penalty": Scope(REFINEMENT),
    "iter_decode_max_iter": Scope(REFINEMENT),
    "iter_decode_force_max_iter": Scope(REFINEMENT),
    "iter_decode_with_beam": Scope(REFINEMENT),
    "iter_decode_with_external_reranker": Scope((*ON_TOKENS, *AT_LOADING, Where.HUB)),
    "retain_iter_history": Scope(REFINEMENT + DETAILED),
    "retain_dropout": Scope(AT_LOADING),
    "retain_dropout_modules": Scope(AT_LOADING, needs="retain_dropout"),
    "decoding_format": Scope(REFINEMENT),
    "no_seed_provided": Scope(AT_LOADING),
    "eos_token": Scope(SEARCH),
    # These are in other groups of fairseq's config.
    "batch_size": Scope(OUR_ENTRIES),
    "max_tokens": Scope(OUR_ENTRIES),
    **dict.fromkeys(("num_shards", "shard_id", "results_path", "scoring"), Scope(JOB)),
}
