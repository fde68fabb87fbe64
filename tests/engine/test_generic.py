"""What the generic engine changes in a model for the length of a step."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from torch import nn
from zoo import assert_same, decode

from fairseq_plugin.engine.generic import GenericDecoder
from fairseq_plugin.engine.packed_weights import Swap, swapped
from fairseq_plugin.kernels import native


@pytest.mark.parametrize("name", ["fconv", "bart"])
def test_each_step_has_its_own_beam_size(zoo, monkeypatch, name):
    task, models = zoo.load(name)
    sample, score = zoo.sample(slice(6)), GenericDecoder.score
    expected = {beam: decode(task, models, sample, beam=beam, engine="generic") for beam in (1, 3)}
    models[0].make_generation_fast_(beamable_mm_beam_size=2)

    def score_after_another_batch(decoder, *arguments):
        if decoder.capacity.beam_size == 3:
            assert_same(decode(task, models, sample, beam=1, engine="generic"), expected[1])
        return score(decoder, *arguments)

    monkeypatch.setattr(GenericDecoder, "score", score_after_another_batch)
    assert_same(decode(task, models, sample, beam=3, engine="generic"), expected[3])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_in_a_step_gets_its_weights_back():
    layer, is_inside, may_go_on = nn.Linear(2, 2), Event(), Event()
    weight = layer.weight

    def step():
        with swapped([Swap(layer._parameters, "weight", None)]):
            is_inside.set()
            may_go_on.wait()

    def check():
        assert layer.weight is weight

    with ThreadPoolExecutor(1) as pool:
        pool.submit(step)
        is_inside.wait()
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        may_go_on.set()
    child.join(60)
    assert child.exitcode == 0
    check()


@pytest.mark.parametrize(("engine", "is_called"), [("generic", True), ("auto", False)])
def test_an_lstm_runs_its_own_forward_if_that_is_asked_for(zoo, monkeypatch, engine, is_called):
    task, models = zoo.load("lstm")
    calls, forward = [], GenericDecoder._forward
    monkeypatch.setattr(GenericDecoder, "_forward", lambda *a: calls.append(None) or forward(*a))
    decode(task, models, zoo.sample(), engine=engine)
    assert bool(calls) == (is_called or not native.is_available())
