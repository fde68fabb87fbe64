"""`--split-sentences`: a line's sentences are requests of their own, with one joined answer."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.models.bart import BARTModel

from fairseq_plugin.errors import UsageError
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sources.directions import Direction
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.text import sentences as splitter
from fairseq_plugin.text.languages import language_of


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
    # A model that was trained on cut sources reads documents, and so does Meta's BART.
    summarises = getattr(loaded.saved_cfg.task, "truncate_source", False) or (
        subwords.space and isinstance(loaded.models[0], BARTModel)
    )
    return bool(is_raw) and not (has_factors or summarises or options.allowed_outputs)


def split(line: str, direction: Direction) -> splitter.Paragraph | None:
    """Return a line's sentences, unless it is to be decoded whole."""
    source, target = direction.languages
    translates = source != target and language_of(source) and language_of(target)
    if not (translates or direction.inference.options.split_sentences == "on"):
        return None
    paragraph = splitter.split(line, source)
    return paragraph if paragraph.gaps else None


def sentence_of(line: Item, number: int, text: str, phrases: Any) -> Item:
    """Return a line's sentence, counted from 0, with the keys that apply to it."""
    record = {key: value for key, value in line.record.items() if key != "constraints"}
    if phrases:
        record["constraints"] = phrases
    name = f"{line.name}, part {number + 1}"
    sentence = Item(line.number, name, record, text=text, route=line.route)
    sentence.part, sentence.line = number + 1, line
    if number == 0:  # What forces the start of the output is for the first sentence.
        sentence.references, sentence.reference_tokens = line.references, line.reference_tokens
        sentence.prefix = line.prefix
        sentence.group = True if line.group or line.references else None
    elif record.get("keep_target_prefix") is not False:  # A hidden prefix is a tag.
        record.pop("target_prefix", None)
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


def join(line: Item, direction: Direction) -> None:
    """Give a line what its sentences got. Its Nth hypothesis joins their Nth ones."""
    sentences, line.sentences = line.sentences, ()
    line.seconds = sum(each.seconds for each in sentences)
    line.references = sentences[0].references or line.references
    if failed := next((each for each in sentences if each.error), None):
        line.error, line.is_skipped = f"part {failed.part}: {failed.error}", failed.is_skipped
        return
    # A tokenizer may leave nothing of a sentence.
    answers = [Answer(each, direction.detokenizer) for each in sentences if each.hypotheses]
    line.text = " ".join(each.item.text or "" for each in answers)
    line.source = [token for each in answers for token in each.item.source or ()]
    line.phrases = [phrase for each in answers for phrase in each.item.phrases]
    gaps = [line.gaps[each.item.part - 2] for each in answers[1:]]
    count = max((len(each.hypotheses) for each in answers), default=0)
    line.hypotheses = [_joined(answers, rank, gaps, direction) for rank in range(count)]


def _joined(answers: list[Answer], rank: int, gaps: list[str], direction: Direction) -> Hypothesis:
    options = direction.inference.options
    parts = [each.hypotheses[min(rank, len(each.hypotheses) - 1)] for each in answers]
    scores = [each.score for each in parts]
    # With the same weights for every rank, the list stays in order.
    lengths = [len(each.hypotheses[0].tokens) for each in answers]
    is_sum = options.unnormalized or not options.lenpen or options.search_style == "caffe2"
    joined = Hypothesis(
        np.concatenate([each.tokens for each in parts]),
        np.concatenate([each.token_scores for each in parts]),
        float(np.sum(scores) if is_sum else np.average(scores, weights=lengths)),
        is_cut=any(each.is_cut for each in parts),
        steps=sum(each.step_count for each in parts),
    )
    words = list(map(Answer.words, answers, parts))
    texts = [" ".join(direction.detokenizer.decode(each).splitlines()) for each in words]
    joined.text = " ".join(words)
    joined.output = splitter.join(texts, gaps, direction.languages[1])
    if maps := [one.attention[:, : len(one.tokens)] for one in parts if one.attention is not None]:
        joined.attention = _on_diagonal(maps)
    if all(each.alignment is not None for each in parts):
        joined.alignment = _alignment(answers, parts, direction)
    if all(each.history for each in parts):
        steps = range(max(len(each.history) for each in parts))
        drafts = ([each.history[min(n, len(each.history) - 1)] for each in parts] for n in steps)
        joined.history = list(map(np.concatenate, drafts))
    joined.lattice = "\n".join(filter(None, (each.lattice for each in parts))) or None
    return joined


def _alignment(answers: list[Answer], parts: list[Hypothesis], direction: Direction) -> list[Any]:
    """Count the positions through the whole line."""
    if direction.inference.options.print_alignment == "soft":
        weights = _on_diagonal([np.array(each.alignment, float) for each in parts])
        return [[f"{weight:.6f}" for weight in row] for row in weights.tolist()]
    uncounted = direction.detokenizer.pad, direction.inference.generator.eos
    pairs, start = [], np.zeros(2, int)
    for answer, part in zip(answers, parts, strict=True):
        pairs += [tuple((start + pair).tolist()) for pair in part.alignment]
        sides = answer.item.source or [], part.tokens
        start += [np.isin(np.asarray(side), uncounted, invert=True).sum() for side in sides]
    return pairs


def _on_diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    return torch.block_diag(*map(torch.tensor, blocks)).numpy()
