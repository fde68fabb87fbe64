"""The stream of calls that the pipeline sends through a task's `inference_step`."""

import itertools
import logging

import pytest
from fairseq import options
from zoo import decode, texts

from fairseq_plugin.engine.running import RunningBatch
from fairseq_plugin.hooks.config import config_of
from fairseq_plugin.hooks.decoder import Call, Decoder
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.search.step import Search
from fairseq_plugin.text.subwords import Subwords

BATCHES = [slice(first, first + 4) for first in range(0, 20, 4)]


@pytest.fixture
def decoder(zoo):
    words = [zoo.data, "--path", zoo.path("postnorm"), "--cpu", "--batch-size", 4]
    words += ["--max-len-a", 2, "--max-len-b", 1]
    arguments = options.parse_args_and_arch(options.get_generation_parser(), [*map(str, words)])
    cfg = config_of(arguments)
    return Decoder(LoadedModels(cfg, logging.getLogger()), cfg.generation, Subwords())


@pytest.fixture
def steps(monkeypatch, python_steps):
    """For each step that is taken, how far each of its sentences has come."""
    seen, step = [], Search.step

    def watch(search, beam, extent):
        seen.append(beam.steps.tolist())
        step(search, beam, extent)

    monkeypatch.setattr(Search, "step", watch)
    return seen


def calls(zoo):
    return (Call(number, zoo.sample(rows)) for number, rows in enumerate(BATCHES))


def expected(zoo, rows):
    found = decode(*zoo.load("postnorm"), zoo.sample(rows), max_len_a=2, max_len_b=1)
    return [best[:1] for best in texts(found)]


def test_later_calls_fill_the_slots_that_earlier_ones_free(zoo, decoder, steps):
    results = list(decoder.decode(calls(zoo)))
    assert max(map(len, steps)) == 4
    assert any(len({*progress}) > 1 for progress in steps)
    assert [(tag, texts(rows)) for tag, rows in results] == [
        (number, expected(zoo, rows)) for number, rows in enumerate(BATCHES)
    ]


def test_the_calls_before_a_failure_are_finished(zoo, decoder):
    def fail_after_three():
        yield from itertools.islice(calls(zoo), 3)
        raise OSError("the disk has gone")

    results = decoder.decode(fail_after_three())
    assert [tag for tag, _ in itertools.islice(results, 3)] == [0, 1, 2]
    with pytest.raises(OSError, match="the disk has gone"):
        next(results)


def test_an_endless_stream_is_read_only_a_little_ahead(zoo, decoder):
    numbers = itertools.count()
    results = decoder.decode(Call(number, zoo.sample(BATCHES[0])) for number in numbers)
    assert [tag for tag, _ in itertools.islice(results, 5)] == [0, 1, 2, 3, 4]
    assert next(numbers) <= 8


def test_a_closed_stream_starts_no_more_of_its_sentences(zoo, decoder, monkeypatch):
    results = decoder.decode(calls(zoo))
    next(results)
    results.close()
    started, admit = [], RunningBatch.admit
    monkeypatch.setattr(RunningBatch, "admit", lambda *a: started.extend(a[1]) or admit(*a))
    ((_, rows),) = decoder.decode([Call(0, zoo.sample(slice(19, 20)))])
    assert len(started) == 1
    assert texts(rows) == expected(zoo, slice(19, 20))
