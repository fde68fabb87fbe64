"""The search against list-based oracles, on toy models."""

import dataclasses
import random

import pytest
import torch
from oracle import EOS, PAD, UNK, Sentence, ToyScorer, beam_search, brute_force

from fairseq_plugin.generators import assembly
from fairseq_plugin.scorers.mixture import Mixture
from fairseq_plugin.search.runners import EagerRunner, bucket_size
from fairseq_plugin.search.state import SPARE_POSITIONS, Batch, Capacity, Window


def random_settings(chance, vocabulary, beam_size):
    weights = [chance.uniform(0.2, 1) for _ in range(chance.choice([1, 1, 2, 3]))]
    return assembly.Settings(
        vocabulary=vocabulary,
        pad=PAD,
        unk=UNK,
        eos=EOS,
        beam_size=beam_size,
        min_length=chance.choice([0, 1, 2, 4]),
        length_penalty=chance.choice([0, 0.6, 1, 2]),
        unk_penalty=chance.choice([0, 0, 1.5, -2]),
        temperature=1,
        no_repeat_ngram_size=chance.choice([0, 1, 2, 3]),
        member_weights=tuple(weight / sum(weights) for weight in weights),
        sums_probabilities=chance.random() < 0.5,
        lm_weight=0,
        wants_attention=False,
        wants_graph=False,
    )


def random_sentences(chance, vocabulary, longest):
    tokens = [token for token in range(min(vocabulary, 6)) if token != PAD]
    return [
        Sentence(
            source=chance.randrange(10**6),
            limit=chance.randint(0, longest),
            prefix=tuple(chance.choices(tokens, k=chance.choice([0, 0, 1, 3]))),
        )
        for _ in range(chance.randint(1, 4))
    ]


def toy_search(settings, longest):
    size = settings.beam_size
    capacity = Capacity(5, size, longest + SPARE_POSITIONS, 0, 3, torch.device("cpu"))
    weights = settings.member_weights
    members = [ToyScorer(model, settings.vocabulary) for model in range(len(weights))]
    scorer = members[0]
    if len(members) > 1:
        mode = settings.sums_probabilities
        scorer = Mixture(members, weights, mode, settings.vocabulary, capacity)
    return assembly.build_search(scorer, settings, capacity)


def as_batch(sentences):
    prefix = torch.tensor([(*each.prefix, PAD, PAD, PAD)[:3] for each in sentences])
    sources = [each.source for each in sentences]
    return Batch([sources], 0, [each.limit for each in sentences], EOS, prefix)


def run_eagerly(search, batch):
    return EagerRunner(search).run(batch)


def run_as_a_graph_would(search, batch):
    """With the widest window, no sentence dropped, and steps after the end."""
    search.load(batch)
    for _ in range(max(batch.limits) + 4):
        beam = search.beam.select(slice(len(batch)))
        search.step(beam, Window(0, search.capacity.positions - 1, 0))
    return search.outcomes(batch)


def assert_finds(outcome, expected):
    assert not outcome.saw_nan
    found = outcome.hypotheses
    assert [tuple(each.path.tokens) for each in found] == [tokens for _, tokens in expected]
    assert [each.score for each in found] == pytest.approx([s for s, _ in expected], abs=1e-4)


@pytest.mark.parametrize("run", [run_eagerly, run_as_a_graph_would])
@pytest.mark.parametrize("seed", range(60))
def test_equals_a_list_based_beam_search(seed, run):
    chance = random.Random(seed)
    vocabulary = chance.choice([5, 7, 12, 128, 300])
    settings = random_settings(chance, vocabulary, chance.randint(1, min(5, vocabulary - 1)))
    search = toy_search(settings, longest=8)
    for _ in range(2):  # the second batch finds the first one's leavings
        sentences = random_sentences(chance, vocabulary, longest=8)
        for sentence, outcome in zip(sentences, run(search, as_batch(sentences)), strict=True):
            assert_finds(outcome, beam_search(settings, sentence))


@pytest.mark.parametrize("seed", range(20))
def test_a_beam_wider_than_the_space_finds_every_output_in_order(seed):
    chance = random.Random(seed)
    settings = random_settings(chance, vocabulary=5, beam_size=48)  # 40 outputs of up to 3 tokens
    sentences = random_sentences(chance, 5, longest=3)
    outcomes = run_eagerly(toy_search(settings, longest=3), as_batch(sentences))
    for sentence, outcome in zip(sentences, outcomes, strict=True):
        assert_finds(outcome, brute_force(settings, sentence))


def test_token_scores_add_up_to_the_score():
    settings = dataclasses.replace(random_settings(random.Random(0), 12, 4), length_penalty=0)
    (outcome,) = run_eagerly(toy_search(settings, 8), as_batch([Sentence(1, 8)]))
    assert len(outcome.hypotheses) == 4
    for each in outcome.hypotheses:
        assert each.path.token_scores.sum() == pytest.approx(each.score, abs=1e-4)


def test_buckets_are_few_and_waste_under_a_third():
    buckets = {size: bucket_size(size) for size in range(1, 1025)}
    assert all(size <= bucket < 1.5 * size for size, bucket in buckets.items())
    assert len(set(buckets.values())) == 20
