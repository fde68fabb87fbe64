"""What a model keeps between calls, and how it is copied, forked and freed."""

import copy
import gc
import itertools
import logging
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from job_runs import TASKS

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.generators import processors
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.text import workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def load(zoo, name="postnorm", **options):
    return fairseq_plugin.load(zoo.path(name), zoo.data, max_len_b=8, cpu=True, **options)


@pytest.mark.parametrize("name", ["postnorm:lstm", "fconv", "cmlm", "mbart", "multilingual"])
def test_a_copy_and_a_pickle_decode_as_the_original(zoo, name):
    languages = {"source_lang": "xx", "target_lang": "yy"} if name in TASKS else {}
    with load(zoo, name, **languages) as model:
        expected = model.translate(zoo.lines["xx"])
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert [each.translate(zoo.lines["xx"]) for each in copies] == [expected] * 2


def test_a_pickle_opens_in_a_new_process_without_the_models_files(zoo, tmp_path):
    path, data = shutil.copy(zoo.path("postnorm"), tmp_path), zoo.copy_of_data(tmp_path)
    model = fairseq_plugin.load(path, data, max_len_b=8, cpu=True)
    pickled = pickle.dumps(model)
    shutil.rmtree(tmp_path)
    program = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).translate(['w1 w2']))"
    done = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True)
    assert (done.stdout.decode().splitlines(), done.stderr) == (model.translate(["w1 w2"]), b"")


def test_exiting_waits_for_futures_and_later_handlers_can_still_decode(zoo):
    program = f"""if True:
        import atexit, fairseq_plugin

        atexit.register(lambda: print(*model.translate(["w2"])))
        model = fairseq_plugin.load({zoo.path("postnorm")!r}, {str(zoo.data)!r}, max_len_b=8)
        model.submit("w1").add_done_callback(lambda done: print(done.result().translation))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.splitlines(), done.stderr) == (load(zoo).translate(["w1", "w2"]), "")


@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("name", ["postnorm", "lstm"])
def test_closing_or_dropping_frees_the_threads_and_the_weights(zoo, name, is_closed):
    before = set(threading.enumerate())
    model = load(zoo, name)
    weights, expected = weakref.ref(model._open.loaded.models[0]), model.translate(["w1"])
    future = model.submit("w1")
    threads = set(threading.enumerate()) - before
    if is_closed:
        model.close()
        with pytest.raises(UsageError, match="the model is closed"):
            model.translate(["w1"])
    else:
        del model
    assert [future.result(60).translation] == expected
    for thread in threads:
        thread.join(60)
    gc.collect()
    assert [len(threads), any(each.is_alive() for each in threads), weights()] == [2, False, None]


@pytest.mark.parametrize("name", ["postnorm", "lstm", "cmlm"])
def test_a_child_that_is_forked_while_threads_decode_can_decode(zoo, name):
    model, lines, is_over = load(zoo, name), zoo.lines["xx"], threading.Event()
    expected, sizes = model.translate(lines), itertools.count(1)

    def check():
        assert model.translate(lines) == expected
        assert model.translate(lines[:1], batch_size=next(sizes))  # New options need a set-up.
        assert model.submit(lines[0]).result().translation == model.translate(lines[:1])[0]

    def keep_checking():
        while not is_over.is_set():
            check()

    with ThreadPoolExecutor(1) as pool:
        in_parent = pool.submit(keep_checking)
        children = [multiprocessing.get_context("fork").Process(target=check) for _ in range(4)]
        for child in children:
            model.translate(lines[:1])
            child.start()
        is_over.set()
    for child in children:
        child.join(60)
        child.kill()
    in_parent.result()
    assert [child.exitcode for child in children] == [0] * 4


@pytest.mark.parametrize("option", ["allowed_outputs", "shortlist", "word_rewards"])
def test_an_edited_file_applies_to_the_next_call(zoo, tmp_path, option):
    file, model = tmp_path / "words", load(zoo)
    min_len = 3 if option == "shortlist" else 1  # which then needs every token of the list
    for word in ("w3", "w4"):
        file.write_text(f"{word} 50\n" if option == "word_rewards" else f"{word}\n")
        os.utime(file, ns=(0, 0))
        (found,) = model.translate(
            ["w1"], **{option: file}, no_repeat_ngram_size=1, min_len=min_len
        )
        assert word in found.split()
    flags = {"no_repeat_ngram_size": 1, "min_len": min_len}
    assert model.translate(["w1"], **flags) == load(zoo).translate(["w1"], **flags)
    file.unlink()
    with pytest.raises(UsageError, match="words"):
        model.translate(["w1"], **{option: file}, **flags)


def test_a_processor_that_is_registered_later_applies_to_the_next_call(zoo, monkeypatch):
    monkeypatch.setattr(processors, "_factories", dict(processors._factories))
    monkeypatch.setattr(processors, "_automatic", list(processors._automatic))
    model = load(zoo)
    model.translate(["w1"])

    @fairseq_plugin.register_logits_processor("only_w3", auto=True)
    def build(request):
        def prefer(tokens, lengths, log_probs):
            log_probs[:, request.task.target_dictionary.index("w3")] += 99

        return prefer

    assert set(model.translate(["w1"])[0].split()) == {"w3"}


def test_workers_tokenise_as_the_caller_would(zoo, monkeypatch):
    options = {"tokenizer": "moses", "source_lang": "xx", "target_lang": "yy"}
    lines = [f"w{number % 14},w1 (w2)" for number in range(2 * workers.FEWEST_LINES)]
    expected, model = load(zoo, **options).translate(lines), load(zoo, num_workers=2, **options)
    # The workers have been forked already, so only this process loses its tokenizer.
    monkeypatch.setattr(type(model._open.subwords), "encode", None)
    assert model.translate(lines) == expected
    monkeypatch.undo()
    children = list(model._held.tokenizers.pool._processes.values())
    children[0].kill()
    assert [model.translate(lines) for _ in range(2)] == [expected] * 2
    model.close()
    for child in children:
        child.join(60)
    assert [child.is_alive() for child in children] == [False] * 2


def test_a_file_that_load_named_stays_the_same_in_another_folder(zoo, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "labels").write_text("w3\n")
    (tmp_path / "sub/labels").write_text("w4\n")
    monkeypatch.chdir(tmp_path)
    model = load(zoo, allowed_outputs="labels")
    monkeypatch.chdir("sub")
    assert model.translate(["w1"]) == model.translate(["w1"], beam=2) == ["w3"]


def test_loading_and_new_options_leave_other_threads_logs_alone(zoo, monkeypatch, caplog):
    build, added = Inference.__init__, logging.NullHandler()

    def build_beside_an_application(*arguments, **keywords):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(logging.getLogger("application").info, "still heard")
        logging.getLogger().addHandler(added)
        build(*arguments, **keywords)

    zoo.path("postnorm")
    caplog.clear()
    monkeypatch.setattr(Inference, "__init__", build_beside_an_application)
    load(zoo).generate(["w1"], beam=2)
    assert added in logging.getLogger().handlers
    logging.getLogger().removeHandler(added)
    assert caplog.messages == ["still heard"] * 2
