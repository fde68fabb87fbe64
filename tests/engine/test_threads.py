"""Real models that threads share, and a process that forks while one of them decodes."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from zoo import assert_same, build, decode, texts

from fairseq_plugin import UsageError
from fairseq_plugin.engine.running import RunningBatch


@pytest.mark.parametrize("names", ["postnorm:prenorm", "bart:lstm"])
def test_threads_take_turns_in_a_model_and_a_bad_call_fails_alone(zoo, monkeypatch, names):
    task, models = zoo.load(names)
    expected, generator = decode(task, models, zoo.sample(slice(8))), build(task, models)
    step, inside, together = RunningBatch.step, threading.Lock(), threading.Barrier(9)

    def step_alone(*arguments):
        assert inside.acquire(blocking=False)
        step(*arguments)
        inside.release()

    def call(row):
        sample = zoo.sample(slice(row, row + 1))
        sample["net_input"]["src_tokens"][0, 0] += 1000 * (row == 8)
        together.wait()
        return generator.generate(models, sample)[0]

    monkeypatch.setattr(RunningBatch, "step", step_alone)
    with ThreadPoolExecutor(9) as pool:
        *good, bad = [pool.submit(call, row) for row in range(9)]
    assert isinstance(bad.exception(), UsageError)
    assert_same([each.result() for each in good], expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["wide", "lstm"])
def test_a_child_that_is_forked_while_a_thread_decodes_can_decode(zoo, monkeypatch, request, name):
    task, models = zoo.load(name)
    torch.set_num_threads(2)  # so that the parent has OpenMP threads, which the child lacks
    request.addfinalizer(lambda: torch.set_num_threads(1))
    expected = texts(decode(task, models, zoo.sample()))
    step, is_inside, may_go_on = RunningBatch.step, threading.Event(), threading.Event()

    def pause_once(*arguments):
        if not is_inside.is_set():
            is_inside.set()
            may_go_on.wait()
        step(*arguments)

    def check():
        assert texts(decode(task, models, zoo.sample())) == expected

    monkeypatch.setattr(RunningBatch, "step", pause_once)
    with ThreadPoolExecutor(1) as pool:
        in_parent = pool.submit(check)
        is_inside.wait()
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        may_go_on.set()
    child.join(60)
    child.kill()
    in_parent.result()
    assert child.exitcode == 0
