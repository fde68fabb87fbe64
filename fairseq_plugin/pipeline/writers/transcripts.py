"""Transcripts with timed words, as JSON Lines or as the CTM that sclite and Kaldi read."""

from fairseq_plugin.formats.records import Record, as_line
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers.json_lines import record_of
from fairseq_plugin.pipeline.writers.text import OutputFile

CHANNEL = 1  # as Kaldi's nbest-to-ctm writes it


class TranscriptWriter(OutputFile):
    def render(self, answer: Answer) -> str:
        return as_line(transcript_of(answer, self.options))


class CtmWriter(OutputFile):
    """Writes CTM: a key, a channel, a word's start and duration, the word and its confidence."""

    def render(self, answer: Answer) -> str | None:
        lines = [
            f"{answer.item.record['id']} {CHANNEL} {word['start']:.3f} "
            f"{word['end'] - word['start']:.3f} {word['word']} {word['confidence']:.4f}"
            for hypothesis in answer.hypotheses[:1]
            for word in hypothesis.words or ()
        ]
        return "\n".join(lines) or None


def transcript_of(answer: Answer, options: GenerationOptions) -> Record:
    """Return a translation's record, with `text` in place of `translation`, and with `words`."""
    record = record_of(answer, options)
    if "nbest" in record:
        lists = (each.words for each in answer.hypotheses)
        record["nbest"] = list(map(_with_words, record["nbest"], lists))
    words = answer.hypotheses[0].words if answer.hypotheses else []
    return {"id": record["id"], **_with_words(record, words)}


def _with_words(record: Record, words: list[Record] | None) -> Record:
    """Add the timed words to a record. They are None for an attention decoder."""
    first = {"text": record["translation"], "score": record["score"]}
    rest = {key: value for key, value in record.items() if key != "translation"}
    return {**first, "words": words, **rest}
