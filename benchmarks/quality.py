"""BLEU, and how far two outputs agree."""

from math import isclose

from sacrebleu.metrics import BLEU

from benchmarks.command import Hypothesis, Transcript

SCORE_TOLERANCE = 1e-3


def bleu(transcript: Transcript) -> float | None:
    """BLEU over the printed tokens, as fairseq's own; None for data with no references."""
    if not transcript.references:
        return None
    translations = [_best(transcript, number) or "" for number in transcript.references]
    return corpus_bleu(translations, list(transcript.references.values()))


def corpus_bleu(translations: list[str], references: list[str]) -> float:
    metric = BLEU(tokenize="none", smooth_method="none", force=True)
    return metric.corpus_score(translations, [references]).score


def best_agreement(first: Transcript, second: Transcript) -> float:
    """The share of sentences with the same best translation."""
    numbers = _sentence_numbers(first, second)
    return sum(_best(first, n) == _best(second, n) for n in numbers) / len(numbers)


def nbest_differences(first: Transcript, second: Transcript) -> list[int]:
    """The sentences whose n-best lists differ in length, order, text or score."""
    return [
        n
        for n in _sentence_numbers(first, second)
        if not _same_list(first.hypotheses.get(n, []), second.hypotheses.get(n, []))
    ]


def nbest_agreement(first: Transcript, second: Transcript) -> float:
    numbers = _sentence_numbers(first, second)
    return (len(numbers) - len(nbest_differences(first, second))) / len(numbers)


def _sentence_numbers(first: Transcript, second: Transcript) -> list[int]:
    # The union, so that a sentence that either side lost counts against agreement.
    return sorted(first.hypotheses.keys() | second.hypotheses.keys())


def _best(transcript: Transcript, number: int) -> str | None:
    hypotheses = transcript.hypotheses.get(number)
    return hypotheses[0].text if hypotheses else None


def _same_list(first: list[Hypothesis], second: list[Hypothesis]) -> bool:
    return len(first) == len(second) and all(
        a.text == b.text and isclose(a.score, b.score, rel_tol=0, abs_tol=SCORE_TOLERANCE)
        for a, b in zip(first, second, strict=True)
    )
