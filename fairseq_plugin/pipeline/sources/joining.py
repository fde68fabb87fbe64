"""The answers of a paragraph's sentences become the paragraph's own."""

from typing import Any

import numpy as np
import torch

from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sources.directions import Direction
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.text import sentences as splitter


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
