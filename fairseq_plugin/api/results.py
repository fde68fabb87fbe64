"""The results of the Python API, which are the lines of JSON output as objects."""

import copy
from dataclasses import dataclass, field
from typing import Any

from fairseq_plugin.formats.records import Record
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers.json_lines import own_keys, with_given_keys
from fairseq_plugin.pipeline.writers.transcripts import transcript_of


@dataclass(frozen=True)
class Hypothesis:
    """One translation. A field is None where JSON output would lack its key."""

    translation: str
    score: float | None  # in base 2; None for a blank or failed input
    tokens: list[str] | None = None
    token_scores: list[float] | None = None
    alignment: list[list[float]] | None = None
    steps: int | None = None
    history: list[str] | None = None
    finish_reason: str | None = None  # "length" if it met the length limit
    _record: Record = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the line of JSON output, with any factors and the input's own keys."""
        return copy.deepcopy(self._record)


@dataclass(frozen=True)
class Result(Hypothesis):
    """The best translation of one input."""

    id: Any = None
    error: str | None = None
    nbest: list[Hypothesis] | None = None


@dataclass(frozen=True)
class Word:
    """A word of a transcript. Its times are in seconds."""

    word: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Transcript:
    """What was said in one recording. A field is None where JSON output would lack its key."""

    text: str
    score: float | None  # in base 2; None for a failed input
    words: list[Word] | None  # None from an attention decoder, which gives no times
    id: Any = None
    error: str | None = None
    nbest: "list[Transcript] | None" = None
    finish_reason: str | None = None
    _record: Record = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the line of JSON output."""
        return copy.deepcopy(self._record)


def as_result(options: GenerationOptions, answer: Answer) -> Result:
    ours = own_keys(answer, options)
    record = with_given_keys(answer.item, ours)
    nbest = [_typed(Hypothesis, each) for each in ours["nbest"]] if "nbest" in ours else None
    return _typed(Result, ours, id=record["id"], nbest=nbest, _record=record)


def as_transcript(options: GenerationOptions, answer: Answer) -> Transcript:
    return _transcript(transcript_of(answer, options))


def _transcript(record: Record) -> Transcript:
    words = record["words"] and [Word(**word) for word in record["words"]]
    nbest = record.get("nbest") and list(map(_transcript, record["nbest"]))
    return _typed(Transcript, record, words=words, nbest=nbest)


def _typed(kind: type[Any], record: Record, **more: Any) -> Any:
    known = {name: record[name] for name in kind.__dataclass_fields__ if name in record}
    return kind(**known | {"_record": record} | more)
