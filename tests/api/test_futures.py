"""`submit` and `stream`, and calls that meet threads, interrupts and each other."""

import asyncio
import itertools
import random
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pytest

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.api.model import STREAM_WINDOW
from fairseq_plugin.engine.running import RunningBatch

ENDLESS = {"text": "w1 w2", "avoid": ["</s>"], "max_output_length": 900}


@pytest.fixture(scope="module")
def models(zoo):
    loaded = {}

    def model_of(name):
        if name not in loaded:
            loaded[name] = fairseq_plugin.load(zoo.path(name), zoo.data, max_len_b=8, cpu=True)
        return loaded[name]

    yield model_of
    for model in loaded.values():
        model.close()


@pytest.fixture
def long_steps(monkeypatch):
    """The steps that `ENDLESS` has taken. It lingers in each, so that a test can outrun it."""
    steps, step = [], RunningBatch.step

    def watch(batch, *how):
        if any(request.limit == 900 for request in batch.live.values()):
            steps.append(None)
            time.sleep(0.02)
        step(batch, *how)

    monkeypatch.setattr(RunningBatch, "step", watch)
    return steps


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("name", ["postnorm", "lstm", "cmlm"])
def test_futures_and_streams_give_what_generate_gives(zoo, models, name):
    model, inputs = models(name), [*zoo.lines["xx"][:6], "", {"text": "w1", "page": 7}]
    expected = [each.translation for each in model.generate(inputs)]
    futures = [model.submit(each) for each in inputs]
    assert [each.result(60).translation for each in futures] == expected
    assert futures[-1].result().to_dict()["page"] == 7
    streamed = list(model.stream(iter(inputs)))
    assert [(each.id, each.translation) for each in streamed] == list(enumerate(expected))


def test_a_future_works_with_asyncio_and_fails_alone(models):
    model = models("postnorm")

    async def ask():
        inputs = ["w1", "w1 " * 2000, {"text": "w1", "constraints": ["☃"]}]
        futures = [asyncio.wrap_future(model.submit(each, beam=3)) for each in inputs]
        return await asyncio.gather(*futures, return_exceptions=True)

    good, too_long, impossible = asyncio.run(ask())
    assert [good.translation] == model.translate(["w1"], beam=3)
    assert isinstance(too_long, UsageError)
    assert "unknown word" in impossible.error


@pytest.mark.parametrize("name", ["postnorm", "lstm"])
def test_a_long_request_holds_nobody_up_and_cancelling_stops_it(models, long_steps, name):
    model = models(name)
    long = model.submit(ENDLESS)
    wait_until(lambda: long_steps)
    for options in ({}, {"beam": 2}, {"rerank_mbr": True}):
        assert "w9" in model.translate([{"text": "w3", "constraints": ["w9"]}], **options)[0]
    assert model.submit("w3").result(60).translation == model.translate(["w3"])[0]
    assert long.cancel()
    assert wait([long], 60).done
    taken = len(long_steps)
    model.translate(["w3"])
    assert len(long_steps) == taken < 900


@pytest.mark.parametrize(
    ("long", "options"),
    [
        (ENDLESS, {"batch_size": 1}),
        (ENDLESS, {"max_tokens": 3}),
        (ENDLESS, {"rerank_mbr": True, "beam": 2}),
        (ENDLESS | {"text": "w1 w2\nw3", "constraints": ["w4"]}, {"split_sentences": "on"}),
    ],
    ids=["sentences", "tokens", "reranked", "paragraph"],
)
def test_no_options_let_a_long_future_hold_up_a_short_one(models, long_steps, long, options):
    model, short = models("postnorm"), {"text": "w3", "constraints": ["w9"]}
    expected = model.translate([short], **options)
    future = model.submit(long | {"constraints": ["w4"]}, **options)
    wait_until(lambda: long_steps)
    assert [model.submit(short, **options).result(60).translation] == expected
    assert future.cancel()
    assert wait([future], 60).done
    assert len(long_steps) < 400


def test_a_callback_may_call_and_close_the_model_but_not_wait_for_a_future(zoo, long_steps):
    model, found = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, max_len_b=8), []
    expected, first, second = model.translate(["w2"]), model.submit(ENDLESS), Future()

    def callback(_):
        found.append(model.translate(["w2"]))
        later = model.submit("w2")
        with pytest.raises(UsageError, match="cannot wait"):
            later.result()
        model.close()
        second.set_result(later)

    model.submit({**ENDLESS, "max_output_length": 20}).add_done_callback(callback)
    later = second.result(60)
    first.cancel()
    assert found == [expected] == [[later.result(60).translation]]
    wait_until(lambda: model._held.parts is None)


def test_an_endless_stream_is_read_only_a_little_ahead_and_stops_when_closed(models, long_steps):
    model, numbers = models("postnorm"), itertools.count()
    results = model.stream(f"w{number % 9}" for number in numbers)
    assert [each.id for each in itertools.islice(results, 300)] == list(range(300))
    assert next(numbers) <= 300 + 2 * STREAM_WINDOW
    results = model.stream(["w1", "w2", "w3", ENDLESS, ENDLESS], window_lines=2)
    next(results), next(results)
    results.close()
    model.translate(["w3"])
    taken = len(long_steps)
    model.translate(["w3"])
    assert len(long_steps) == taken


def test_a_stream_answers_a_producer_that_waits_and_all_before_a_bad_input(models):
    model, answered = models("postnorm"), []

    def conversation():
        for turn in range(3):
            assert len(answered) == turn
            yield "w1"

    for result in model.stream(conversation(), window_lines=1):
        answered.append(result)

    def failing():
        yield from ["w1", "w1 " * 2000, "w2", 7]
        raise OSError("the disk has gone")

    results = model.stream(failing())
    assert [bool(next(results).error) for _ in range(4)] == [False, True, False, True]
    with pytest.raises(OSError, match="the disk has gone"):
        next(results)


@pytest.mark.parametrize(("name", "rounds"), [("postnorm", 300), ("lstm", 60), ("cmlm", 60)])
def test_threads_bad_requests_cancelling_and_interrupts_leave_every_answer_right(
    zoo, models, name, rounds
):
    model, lines, is_over = models(name), zoo.lines["xx"], threading.Event()
    choices = [{}] if name == "cmlm" else [{}, {"beam": 2}, {"no_repeat_ngram_size": 2}]
    expected = [[model.translate([line], **each)[0] for line in lines] for each in choices]

    def call(chance):
        choice, row = chance.randrange(len(choices)), chance.randrange(len(lines))
        options, kind = choices[choice], chance.randrange(5)
        if kind == 0:
            with pytest.raises(UsageError, match="sentence 1"):
                model.translate([lines[row], {"text": "w1", "constraints": ["☃"]}], **options)
        elif kind == 1:
            future = model.submit(lines[row], **options)
            time.sleep(chance.uniform(0, 0.002))
            assert future.cancel() or future.result().translation == expected[choice][row]
        elif kind == 2:
            assert model.submit(lines[row], **options).result().translation == expected[choice][row]
        else:
            assert model.translate([lines[row]], **options) == [expected[choice][row]]

    def work(seed):
        chance, calls = random.Random(seed), 0
        while not is_over.is_set():
            call(chance)
            calls += 1
        return calls

    chance, interrupts = random.Random(0), 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(work, seed) for seed in (1, 2)]
        try:
            for _ in range(rounds):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.01), 0.5)
                    while True:
                        call(chance)
                except KeyboardInterrupt:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    interrupts += 1
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
            is_over.set()
    assert interrupts == rounds
    assert all(each.result() for each in workers)
    assert [model.translate([line])[0] for line in lines] == expected[0]
