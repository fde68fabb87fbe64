"""The search against list-based oracles, on toy models."""

import collections
import dataclasses
import math
import random

import oracle
import pytest
from oracle import SEARCHES, Sentence
from toys import (
    RUNNERS,
    assert_finds,
    guided_sentences,
    guided_settings,
    outputs,
    random_sentences,
    random_settings,
    run,
    toy_scheduler,
)

from fairseq_plugin.search.finalizers import Ranking


@pytest.mark.parametrize("seed", range(60))
def test_equals_a_list_based_beam_search(seed):
    chance = random.Random(seed)
    vocabulary = chance.choice([5, 7, 12, 128, 300])
    settings = random_settings(chance, vocabulary, chance.randint(1, min(5, vocabulary - 1)))
    for search in [
        toy_scheduler(settings, runner) for runner in RUNNERS
    ] * 2:  # a batch finds the leavings of the one before
        sentences = random_sentences(chance, vocabulary)
        outcomes = run(search, sentences)
        for sentence, outcome in zip(sentences, outcomes, strict=True):
            assert_finds(outcome, oracle.fairseq_search(settings, sentence), settings)


@pytest.mark.parametrize("seed", range(20))
def test_a_beam_wider_than_the_space_finds_every_output_in_order(seed):
    chance = random.Random(seed)
    settings = random_settings(chance, vocabulary=5, beam_size=48)  # 40 outputs of up to 3 tokens
    sentences = random_sentences(chance, 5, longest=3)
    outcomes = run(toy_scheduler(settings), sentences)
    for sentence, outcome in zip(sentences, outcomes, strict=True):
        assert_finds(outcome, oracle.brute_force(settings, sentence), settings)


@pytest.mark.parametrize("shortlisted", [False, True])
@pytest.mark.parametrize("style", SEARCHES)
def test_each_search_equals_its_oracle_under_any_mix_of_guidance(style, shortlisted):
    found = 0
    for seed in range(25):
        chance = random.Random(seed)
        settings = guided_settings(chance, style)
        for runner in RUNNERS:
            search = toy_scheduler(settings, runner)
            sentences = guided_sentences(chance, settings, shortlisted)
            outcomes = run(search, sentences)
            for sentence, outcome in zip(sentences, outcomes, strict=True):
                assert_finds(outcome, SEARCHES[style](settings, sentence), settings)
                for tokens in outputs(outcome):
                    text = f" {' '.join(map(str, tokens))} "
                    assert all(f" {' '.join(map(str, p))} " in text for p in sentence.required)
                    found += bool(sentence.required)
    assert found > 15


@pytest.mark.parametrize("style", SEARCHES)
def test_phrases_that_fit_are_always_met(style):
    chance = random.Random(0)
    unbanned = {"rewards": (), "avoid_list": None, "no_repeat_ngram_size": 0}
    for _ in range(25):
        settings = dataclasses.replace(guided_settings(chance, style), **unbanned)
        drawn = guided_sentences(chance, settings, False)
        sentences = [dataclasses.replace(each, avoided=()) for each in drawn]
        outcomes = run(toy_scheduler(settings), sentences)
        assert all(outcome.hypotheses for outcome in outcomes)


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_lattice_holds_every_beam(runner):
    for seed in range(10):
        chance = random.Random(seed)
        settings = guided_settings(chance, "caffe2")
        sentences = guided_sentences(chance, settings, False)
        outcomes = run(toy_scheduler(settings, runner), sentences)
        for sentence, outcome in zip(sentences, outcomes, strict=True):
            tokens, parents, scores, _ = outcome.lattice
            beams, paths = oracle.caffe2_beams(settings, sentence), [()]
            assert len(tokens) == len(beams)
            for step, beam in enumerate(beams):
                slots = range(len(beam))
                if step:
                    paths = [(*paths[parents[step, slot]], tokens[step, slot]) for slot in slots]
                assert paths == [path for _, path in beam]
                empty = [-math.inf] * (settings.beam_size - len(beam))
                assert list(scores[step]) == pytest.approx([t for t, _ in beam] + empty, abs=1e-4)


@pytest.mark.parametrize("shortlisted", [False, True])
def test_samples_obey_the_rules_and_do_not_depend_on_the_batch(shortlisted):
    count = 0
    for seed in range(20):
        chance = random.Random(seed)
        limits = chance.choice([0, 3]), chance.choice([0, 0.8])
        settings = guided_settings(chance, chance.choice(["fairseq", "sockeye", "caffe2"]))
        settings = dataclasses.replace(settings, sampling=limits, wanted=None)
        search, graph = (toy_scheduler(settings, runner) for runner in RUNNERS)
        sentences = guided_sentences(chance, settings, shortlisted)
        outcomes = run(graph, sentences)
        for sentence, outcome in zip(sentences, outcomes, strict=True):
            (alone,) = run(search, [sentence])
            totals = [(oracle.total_of(settings, sentence, each), each) for each in outputs(alone)]
            assert_finds(outcome, oracle.ranked(settings, sentence, totals), settings)
            count += len(totals)
    assert count > 60


@pytest.mark.parametrize(
    ("top_k", "top_p", "epsilon"),
    [(0, 0, 0), (4, 0, 0), (0, 0.7, 0), (3, 0.4, 0), (0, 0, 0.02), (9, 0.9, 0.04), (0, 0, 0.99)],
)
def test_samples_follow_the_distribution(top_k, top_p, epsilon):
    plain = {"min_length": 1, "member_weights": (1,), "unk_penalty": 0, "no_repeat_ngram_size": 0}
    settings = random_settings(random.Random(0), 300, beam_size=3000)
    settings = dataclasses.replace(
        settings, sampling=(top_k, top_p), sampling_epsilon=epsilon, **plain
    )
    sentence = Sentence(source=3, limit=1)
    scores = oracle.allowed(settings, sentence, ())
    mass, kept = sum(map(math.exp, scores.values())), {}
    for token in sorted(scores, key=scores.get, reverse=True)[: top_k or None]:
        is_likely = not kept or math.exp(scores[token]) / mass >= epsilon
        if is_likely and (not top_p or sum(kept.values()) < top_p):
            kept[token] = math.exp(scores[token]) / mass
    (outcome,) = run(toy_scheduler(settings), [sentence])
    counts = collections.Counter(tokens[0] for tokens in outputs(outcome))
    assert counts.total() == 3000
    assert counts.keys() <= kept.keys()
    for token, probability in kept.items():
        expected = 3000 * probability / sum(kept.values())
        assert abs(counts[token] - expected) < 4 * math.sqrt(expected) + 2


def test_token_scores_add_up_to_the_score():
    settings = dataclasses.replace(random_settings(random.Random(0), 12, 4), ranking=Ranking(0))
    (outcome,) = run(toy_scheduler(settings), [Sentence(1, 8)])
    assert len(outcome.hypotheses) == 4
    for each in outcome.hypotheses:
        assert each.token_scores.sum() == pytest.approx(each.score, abs=1e-4)
