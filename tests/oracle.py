"""Toy models, and searches over them written with lists, from fairseq's rules alone."""

import itertools
import math
import random
from dataclasses import dataclass

import torch

from fairseq_plugin.search.scores import Scores, padded_size

PAD, EOS, UNK = 1, 2, 3


@dataclass(frozen=True)
class Sentence:
    source: int
    limit: int
    prefix: tuple[int, ...] = ()


def toy_log_probs(model, source, history, vocabulary):
    """They depend on the whole history, so that a wrong parent shows."""
    chance = random.Random(hash((model, source, *history)))
    logits = torch.tensor([chance.gauss(0, 2) for _ in range(vocabulary)])
    logits[EOS] += math.log(vocabulary) - 1
    return logits.log_softmax(0)


class ToyScorer:
    def __init__(self, model, vocabulary):
        self.model, self.vocabulary = model, vocabulary

    def load(self, batch):
        self.sources = batch.encodings[0]

    def score(self, beam, trellis, window):
        logits = torch.full((*beam.tokens.shape, padded_size(self.vocabulary)), -torch.inf)
        histories = trellis.history(beam, window.last_step + 1).tolist()
        for place, (slot, step) in enumerate(zip(beam.slots, beam.steps, strict=True)):
            for row, history in enumerate(histories[place]):
                logits[place, row, : self.vocabulary] = toy_log_probs(
                    self.model, self.sources[slot], history[1 : step + 1], self.vocabulary
                )
        shifts = beam.tokens.float() % 3  # so that the normaliser matters
        return Scores(logits + shifts.unsqueeze(2), shifts)


def allowed(settings, sentence, output):
    """The tokens that may follow `output`, each with its score."""
    members = [
        toy_log_probs(model, sentence.source, output, settings.vocabulary).double()
        for model in range(len(settings.member_weights))
    ]
    weighted = list(zip(settings.member_weights, members, strict=True))
    if settings.sums_probabilities:
        mixed = sum(weight * member.exp() for weight, member in weighted).log()
    else:
        mixed = sum(weight * member for weight, member in weighted)
    scores = dict(enumerate(mixed.tolist()))
    scores[UNK] -= settings.unk_penalty
    del scores[PAD]
    step = len(output)
    if step >= sentence.limit:
        return {EOS: scores[EOS]}
    if step < len(sentence.prefix):
        return {sentence.prefix[step]: scores[sentence.prefix[step]]}
    if step < settings.min_length:
        del scores[EOS]
    if size := settings.no_repeat_ngram_size:
        seen = {output[start : start + size] for start in range(step - size + 1)}
        return {t: score for t, score in scores.items() if (*output, t)[-size:] not in seen}
    return scores


def ranked(settings, finished):
    scored = [
        (total / len(tokens) ** settings.length_penalty, tokens) for total, tokens in finished
    ]
    return sorted(scored, reverse=True)


def beam_search(settings, sentence):
    size = settings.beam_size
    live, finished = [(0.0, ())], []
    while live and len(finished) < size:
        candidates = [
            (total + score, (*output, token))
            for total, output in live
            for token, score in allowed(settings, sentence, output).items()
        ]
        candidates = sorted(candidates, reverse=True)[: 2 * size]
        finished += [each for each in candidates[:size] if each[1][-1] == EOS]
        live = [each for each in candidates if each[1][-1] != EOS][:size]
    return ranked(settings, finished[:size])


def brute_force(settings, sentence):
    """Every output that the rules allow."""
    words = [token for token in range(settings.vocabulary) if token not in (PAD, EOS)]
    finished = []
    for length in range(sentence.limit + 1):
        for output in itertools.product(words, repeat=length):
            tokens = (*output, EOS)
            total = sum(
                allowed(settings, sentence, tokens[:step]).get(token, -math.inf)
                for step, token in enumerate(tokens)
            )
            if total > -math.inf:
                finished.append((total, tokens))
    return ranked(settings, finished)
