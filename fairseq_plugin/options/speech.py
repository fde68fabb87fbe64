"""Options for frame scores and Kaldi tables."""

from dataclasses import dataclass
from typing import Optional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options.fields import flag, option

CONTEXTS = ("chunk_left_context", "chunk_right_context")
FRAMING = ("chunk_width", *CONTEXTS, "label_delay")
FOR_LOGPROBS = ("compress", "raw_scores", "state_prior")
LONGEST_DELAY = 1000  # frames


@dataclass
class SpeechOptions:
    wspecifier: Optional[str] = option(
        None, "the Kaldi table to write, such as ark:FILE, ark,t:-, ark,scp:A,S or 'ark:| COMMAND'"
    )
    compress: bool = option(False, "write Kaldi's compressed matrices, of one byte a score")
    raw_scores: bool = option(False, "skip the log-softmax, as LF-MMI models need")
    state_prior: Optional[str] = option(
        None, "subtract the log of this prior: a Kaldi vector's file, or `model` for its own"
    )
    chunk_width: int = option(0, "score this many output frames at a time (default: all)")
    chunk_left_context: int = option(0, "output frames that the model hears before each chunk")
    chunk_right_context: int = option(0, "output frames that the model hears after each chunk")
    label_delay: int = option(0, "output frames by which the model was trained to answer late")

    def check_speech(self) -> None:
        for name in ("chunk_width", *CONTEXTS):
            if getattr(self, name) < 0:
                raise UsageError(f"{flag(name)} cannot be negative")
            if getattr(self, name) and not self.chunk_width:
                raise UsageError(f"{flag(name)} needs --chunk-width")
        if abs(self.label_delay) > LONGEST_DELAY:
            raise UsageError(f"--label-delay must be within {LONGEST_DELAY} frames of 0")
        for name in FOR_LOGPROBS:
            if getattr(self, name) and getattr(self, "generator", None) != "logprobs":
                raise UsageError(f"{flag(name)} needs --generator logprobs")
