"""`--split-sentences`: which lines are split, and how their sentences become requests."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading.documents import reads_documents
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sources.directions import Direction
from fairseq_plugin.pipeline.sources.keys import required_phrases
from fairseq_plugin.text import sentences as splitter
from fairseq_plugin.text.guides import MOST_REQUIRED

if TYPE_CHECKING:
    from fairseq_plugin.pipeline.sources.encoding import TextSource


def may_split(inference: Inference) -> bool:
    """Say whether these models and options allow it. Under `auto`, the languages count too."""
    options, subwords, loaded = inference.options, inference.subwords, inference.loaded
    if options.split_sentences == "off" or options.score_reference:
        return False
    has_factors = hasattr(loaded.task, "add_source_factors") or any(
        getattr(getattr(model, "decoder", None), "factor_names", None) for model in loaded.models
    )
    if options.split_sentences == "on":
        if has_factors:
            raise UsageError("--split-sentences on cannot be combined with factors")
        return True
    is_raw = subwords.bpe or (subwords.tokenizer and not subwords.post_process)
    if not is_raw or has_factors or options.allowed_outputs:
        return False
    return not reads_documents(loaded, has_gpt2_bpe=bool(subwords.space))


def split(line: str, direction: Direction) -> splitter.Paragraph | None:
    """Return a line's sentences, unless it is to be decoded whole."""
    source, target = direction.languages
    if source == target and direction.inference.options.split_sentences == "auto":
        return None
    paragraph = splitter.split(line, source)
    return paragraph if paragraph.gaps else None


def prepare(source: "TextSource", line: Item, paragraph: splitter.Paragraph) -> None:
    line.gaps, line.inputs = paragraph.gaps, paragraph.sentences
    # The phrases stay with the first sentence until `requests_of` has found their places.
    phrases = [line.record.get("constraints"), *[None] * len(line.gaps)]
    line.sentences = [_sentence(source, line, *each) for each in enumerate(phrases)]


def requests_of(source: "TextSource", line: Item) -> list[Item]:
    """Return the sentences that have to be decoded for a prepared line."""

    def decode(choices: list[tuple[int, list[str]]]) -> list[Item]:
        trials = [_sentence(source, line, *choice) for choice in choices]
        for submission in source.collate_all(source.requests_of(trials)):
            source.submit(submission)
            submission.wait()
        return trials

    if any(sentence.error for sentence in line.sentences):
        return []
    if 0 < len(phrases := required_phrases(line)) <= MOST_REQUIRED:  # The search refuses more.
        is_ordered = str(source.options.constraints) == "ordered"
        placed = place_phrases(phrases, len(line.sentences), decode, is_ordered)
        line.sentences = [_sentence(source, line, *each) for each in enumerate(placed)]
    requests = source.requests_of(line.sentences)
    line.unanswered = len(requests)
    return requests


def _sentence(source: "TextSource", line: Item, number: int, phrases: Any) -> Item:
    """Prepare a line's sentence, counted from 0, with the keys that apply to it."""
    record = {key: value for key, value in line.record.items() if key != "constraints"}
    if phrases:
        record["constraints"] = phrases
    name = f"{line.name}, part {number + 1}"
    sentence = Item(line.number, name, record, text=line.inputs[number], route=line.route)
    sentence.part, sentence.line = number + 1, line
    if number == 0:  # What forces the start of the output is for the first sentence.
        sentence.references, sentence.reference_tokens = line.references, line.reference_tokens
        sentence.prefix = line.prefix
        sentence.group = True if line.group or line.references else None
    elif record.get("keep_target_prefix") is not False:  # A hidden prefix is a tag.
        record.pop("target_prefix", None)
    source.prepare_sentence(sentence)
    return sentence


def place_phrases(
    phrases: Sequence[str],
    count: int,
    decode: Callable[[list[tuple[int, list[str]]]], list[Item]],
    is_ordered: bool,
) -> list[list[str]]:
    """Give each required phrase to the sentence whose translation loses least by it.

    `decode` translates each numbered sentence with some phrases.
    """
    choices = [[], *([phrase] for phrase in phrases)]
    trials = decode([(number, own) for own in choices for number in range(count)])
    totals = [each.hypotheses[0].token_scores.sum() if each.hypotheses else -1e9 for each in trials]
    free, *forced = np.reshape(totals, (-1, count))
    losses = free - np.array(forced)  # [phrases, sentences]
    if is_ordered:  # Each row then includes the best places of the phrases before it.
        for earlier, row in itertools.pairwise(losses):
            row += np.minimum.accumulate(earlier)
    placed: list[list[str]] = [[] for _ in range(count)]
    end = count
    for phrase, row in zip(phrases[::-1], losses[::-1], strict=True):
        placed[number := int(row[:end].argmin())].insert(0, phrase)
        end = number + 1 if is_ordered else count
    return placed
