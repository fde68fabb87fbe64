"""Continuous batching on toy models: against the oracles, and when things go wrong."""

import dataclasses
import itertools
import random
from concurrent.futures import CancelledError

import oracle
import pytest
import torch
from oracle import SEARCHES, VARIANTS, Sentence, ToyScorer
from toys import (
    RUNNERS,
    AsAGraphWould,
    ToyBackend,
    assert_finds,
    outcomes_of,
    outputs,
    random_settings,
    run,
    search_case,
    step,
    submit,
    toy_scheduler,
)

from fairseq_plugin.engine.runners import bucket_size
from fairseq_plugin.search import cache
from fairseq_plugin.search.step import Search

SETTINGS = dataclasses.replace(random_settings(random.Random(1), 12, 3), member_weights=(1,))
SENTENCES = [Sentence(source, limit=1 + source % 8) for source in range(40)]


def assert_right(sentences, outcomes):
    for sentence, outcome in zip(sentences, outcomes, strict=True):
        assert_finds(outcome, oracle.fairseq_search(SETTINGS, sentence), SETTINGS)


@pytest.fixture
def steps(monkeypatch):
    """For each step that is taken, the sources of its live sentences, and its size."""
    seen, real = [], Search.step

    def watch(search, beam, extent):
        live = [search.scorer.sources[slot] for slot in beam.slots[~beam.done].tolist()]
        seen.append((live, len(beam.slots)))
        real(search, beam, extent)

    monkeypatch.setattr(Search, "step", watch)
    return seen


@pytest.mark.parametrize("style", [*SEARCHES, *VARIANTS, "sampling", "sampling trie"])
def test_no_result_depends_on_the_slots_the_order_or_the_other_requests(style, monkeypatch):
    monkeypatch.setattr(cache, "FEWEST_CACHE_SLOTS", 1)  # so that the cache has to grow
    monkeypatch.setattr(cache, "FIRST_POSITIONS", 1)
    monkeypatch.setattr("fairseq_plugin.engine.running.ROWS_WORTH_A_STEP", 4)
    found = 0
    for seed in range(100, 108):
        chance = random.Random(seed)
        settings, calls = search_case(chance, style, shortlisted=seed % 4 < 2, calls=6)
        limits = chance.choice([2, 3, 5, None]), chance.choice([8, None])
        scheduler, submissions = toy_scheduler(settings, RUNNERS[seed % 2], *limits), []
        for sentences in calls:
            submissions.append(submit(scheduler, sentences))
            step(scheduler, chance.randint(1, 5))
        for sentences, submission in reversed(list(zip(calls, submissions, strict=True))):
            for sentence, outcome in zip(
                sentences, outcomes_of(scheduler, submission), strict=True
            ):
                if settings.sampling:
                    assert outputs(outcome) == outputs(*run(toy_scheduler(settings), [sentence]))
                else:
                    expected = (SEARCHES | VARIANTS)[style](settings, sentence)
                    assert_finds(outcome, expected, settings)
                found += len(outcome.hypotheses)
    assert found > 20


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(("sentences", "tokens"), [(6, None), (None, 14)])
def test_slots_are_refilled_within_the_limits(steps, runner, sentences, tokens):
    assert_right(SENTENCES, run(toy_scheduler(SETTINGS, runner, sentences, tokens), SENTENCES))
    for live, size in steps:
        assert len(live) <= size <= (sentences or 100)
        assert sum(1 + source % 5 for source in live) <= (tokens or 100)
    pairs = itertools.pairwise(steps)
    assert sum(bool({*old} & {*new} and {*new} - {*old}) for (old, _), (new, _) in pairs) > 3


def test_the_last_sentences_move_to_a_smaller_graph(steps):
    sentences = [Sentence(0, 8, prefix=(4,) * 8), *(Sentence(n, 1) for n in range(1, 12))]
    assert_right(sentences, run(toy_scheduler(SETTINGS, AsAGraphWould), sentences))
    assert [size for _, size in steps] == [12] * 3 + [1] * 7  # each end is seen one step late


def test_the_cache_holds_the_tokens_that_are_produced_and_is_reused(monkeypatch):
    monkeypatch.setattr(cache, "FEWEST_CACHE_SLOTS", 1)
    monkeypatch.setattr(cache, "FIRST_POSITIONS", 1)
    scheduler = toy_scheduler(SETTINGS, RUNNERS[0], 4)
    run(scheduler, [Sentence(n, limit=200, prefix=(4, 5, oracle.EOS)) for n in range(40)])
    assert 4 * 4 < scheduler.shared.search.cache.target.size <= 4 * 4 * cache.GROWTH + 1


def test_callers_are_batched_together(steps):
    scheduler = toy_scheduler(SETTINGS)
    calls = [submit(scheduler, [sentence]) for sentence in SENTENCES[:8]]
    assert_right(SENTENCES[:8], [outcomes_of(scheduler, each)[0] for each in calls])
    assert steps[0][1] == 8


LONG = Sentence(1, limit=60, prefix=(4,) * 60)


@pytest.mark.parametrize(
    "short",
    [
        Sentence(2, 3),
        Sentence(2, 3, required=((5,),)),
        Sentence(2, 3, avoided=(("a",),)),
        Sentence(2, 70, prefix=(5, oracle.EOS)),
    ],
    ids=["more slots", "required", "avoided", "more positions"],
)
@pytest.mark.parametrize("can_refill", [True, False])
def test_a_request_that_does_not_fit_starts_beside_a_long_one(monkeypatch, short, can_refill):
    monkeypatch.setattr(ToyBackend, "can_refill", can_refill)
    scheduler = toy_scheduler(SETTINGS)
    long = submit(scheduler, [LONG])
    step(scheduler, 3)
    assert_right([short], run(scheduler, [short]))
    assert not long.done()
    assert_right([LONG], outcomes_of(scheduler, long))


@pytest.mark.parametrize(("enough_rows", "slots"), [(12, [4]), (60, [4, 24])])
def test_a_gpus_batch_is_replaced_only_while_it_is_small(monkeypatch, enough_rows, slots):
    monkeypatch.setattr("fairseq_plugin.engine.scheduler.ENOUGH_ROWS_ON_GPU", enough_rows)
    scheduler = toy_scheduler(SETTINGS, AsAGraphWould)
    first = submit(scheduler, SENTENCES[4:8], caller="bulk")
    step(scheduler, 1)
    second = submit(scheduler, SENTENCES[8:20], caller="bulk")
    assert_right(SENTENCES[4:20], outcomes_of(scheduler, first) + outcomes_of(scheduler, second))
    assert [batch.capacity.slots for batch in scheduler.backend.batches] == slots


def test_a_caller_does_not_wait_behind_anothers_backlog(steps):
    scheduler = toy_scheduler(SETTINGS, RUNNERS[0], 4)
    backlog = [submit(scheduler, SENTENCES, caller="bulk") for _ in range(5)]
    step(scheduler, 2)
    assert_right(SENTENCES[:1], run(scheduler, SENTENCES[:1]))
    assert len(steps) < 12
    assert not backlog[0].done()


@pytest.mark.parametrize("runner", RUNNERS)
def test_cancelling_at_any_step_stops_the_work_and_leaves_the_others_right(steps, runner):
    scheduler = toy_scheduler(SETTINGS, runner, 6)
    for delay in range(10):
        doomed, other = submit(scheduler, SENTENCES[20:]), submit(scheduler, SENTENCES[:9])
        step(scheduler, delay)
        scheduler.cancel(doomed)
        steps.clear()
        assert_right(SENTENCES[:9], outcomes_of(scheduler, other))
        assert all(source < 9 for live, _ in steps for source in live)
        assert isinstance(doomed.error, CancelledError)
        assert not scheduler.is_busy
    pool = scheduler.shared.search.cache.target
    scheduler.shared.collect()
    assert pool._free_count == pool.size - 1


@pytest.mark.parametrize("where", ["encode", "step"])
def test_one_bad_request_fails_alone(monkeypatch, where):
    score = ToyScorer.score

    def fail(*_):
        raise IndexError("bad request")

    def score_or_fail(scorer, beam, *more):
        is_bad = 99 in (scorer.sources[slot] for slot in beam.slots[beam.steps == 1].tolist())
        return fail() if is_bad else score(scorer, beam, *more)

    monkeypatch.setattr(ToyScorer, "score", score_or_fail)
    scheduler = toy_scheduler(SETTINGS)
    before = submit(scheduler, SENTENCES[:5])
    bad = submit(scheduler, [Sentence(99, 5, (4, 4))])
    if where == "encode":
        monkeypatch.setattr("fairseq_plugin.engine.encoding.encode", fail)
        bad.requests[0].encodings = ()
    after = submit(scheduler, SENTENCES[5:9])
    assert_right(SENTENCES[5:9], outcomes_of(scheduler, after))
    assert_right(SENTENCES[:5], outcomes_of(scheduler, before))
    with pytest.raises(IndexError, match="bad request"):
        outcomes_of(scheduler, bad)
    assert_right(SENTENCES[:3], run(scheduler, SENTENCES[:3]))


def test_out_of_memory_goes_on_with_fewer_sentences_until_one_does_not_fit(monkeypatch):
    score, room = ToyScorer.score, 3

    def score_in_little_memory(scorer, beam, *more):
        if len(beam.slots) > room and beam.steps.max() > 0:
            torch.empty(2**60, dtype=torch.uint8)
        return score(scorer, beam, *more)

    monkeypatch.setattr(ToyScorer, "score", score_in_little_memory)
    scheduler = toy_scheduler(SETTINGS)
    assert_right(SENTENCES[:16], run(scheduler, SENTENCES[:16]))
    assert [batch.capacity.slots for batch in scheduler.backend.batches][:3] == [16, 8, 4]
    room = 0
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        run(scheduler, SENTENCES[4:6])


def test_buckets_are_few_and_waste_under_a_third():
    buckets = {size: bucket_size(size) for size in range(1, 1025)}
    assert all(size <= bucket < 1.5 * size for size, bucket in buckets.items())
    assert len(set(buckets.values())) == 20
