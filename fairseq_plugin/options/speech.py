"""Options for audio, frame scores, the CTC beam search and Kaldi tables."""

import math
from dataclasses import dataclass
from typing import Optional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options.fields import flag, option
from fairseq_plugin.options.scopes import AT_LOADING, JOB, ON_FRAMES, Where

CONTEXTS = ("chunk_left_context", "chunk_right_context")
FRAMING = ("chunk_width", *CONTEXTS, "label_delay")
LOGPROBS = "generator", "logprobs"
LONGEST_DELAY = 1000  # frames
MOST_WORKERS = 256


@dataclass
class SpeechOptions:
    convert_audio: bool = option(
        False,
        "resample and mix down the audio of a Kaldi folder or a manifest, as other audio is",
        *AT_LOADING,
        Where.AUDIO,
    )
    lexicon: Optional[str] = option(
        None,
        "the words of a CTC beam search: lines of a word and then its tokens",
        Where.CTC_SEARCH,
        reads_files=True,
    )
    word_score: float = option(0.0, "what a CTC beam search adds for each word", Where.CTC_SEARCH)
    beam_threshold: float = option(
        25.0, "a CTC beam search drops what is this far below its best", Where.CTC_SEARCH
    )
    search_workers: int = option(
        1, "processes that run a CTC beam search beside the model", Where.CTC_SEARCH
    )
    wspecifier: Optional[str] = option(
        None,
        "the Kaldi table to write, such as ark:FILE, ark,t:-, ark,scp:A,S or 'ark:| COMMAND'",
        *JOB,
        Where.AUDIO,
    )
    compress: bool = option(
        False, "write Kaldi's compressed matrices, of one byte a score", *JOB, requires=LOGPROBS
    )
    raw_scores: bool = option(
        False, "skip the log-softmax, as LF-MMI models need", requires=LOGPROBS
    )
    state_prior: Optional[str] = option(
        None,
        "subtract the log of this prior: a Kaldi vector's file, or `model` for its own",
        requires=LOGPROBS,
    )
    chunk_width: int = option(
        0, "score this many output frames at a time (default: all)", *ON_FRAMES
    )
    chunk_left_context: int = option(
        0, "output frames that the model hears before each chunk", *ON_FRAMES
    )
    chunk_right_context: int = option(
        0, "output frames that the model hears after each chunk", *ON_FRAMES
    )
    label_delay: int = option(
        0, "output frames by which the model was trained to answer late", *ON_FRAMES
    )

    def check_speech(self) -> None:
        for name in ("chunk_width", *CONTEXTS):
            if getattr(self, name) < 0:
                raise UsageError(f"{flag(name)} cannot be negative")
            if getattr(self, name) and not self.chunk_width:
                raise UsageError(f"{flag(name)} needs --chunk-width")
        if abs(self.label_delay) > LONGEST_DELAY:
            raise UsageError(f"--label-delay must be within {LONGEST_DELAY} frames of 0")
        if math.isinf(self.word_score):
            raise UsageError("--word-score must be finite")
        if self.beam_threshold <= 0:
            raise UsageError("--beam-threshold must be greater than 0")
        if not 1 <= self.search_workers <= MOST_WORKERS:
            raise UsageError(f"--search-workers must be from 1 to {MOST_WORKERS}")
