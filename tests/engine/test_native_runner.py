"""The native library's whole steps, against the same search in Python."""

import functools

import numpy as np
import pytest
import torch
from fairseq.models.lstm import AttentionLayer
from zoo import assert_same, decode

from fairseq_plugin.engine import backend
from fairseq_plugin.engine.native_runner import NativeRunner
from fairseq_plugin.engine.runners import Runner
from fairseq_plugin.kernels import native

pytestmark = pytest.mark.skipif(not native.is_available(), reason="needs the native kernels")
PREFIX = torch.tensor([[5, 1, 7], [3, 3, 1], [1, 1, 1], [6, 2, 1]]).repeat(5, 1)
LSTM = "lstm --decoder-hidden-size 20"


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each native call, and then the number of steps that it took."""
    made, search = [], native.search

    def recorded(*arguments):
        made.append((*arguments, search(*arguments)))
        return made[-1][-1]

    monkeypatch.setattr(native, "search", recorded)
    return made


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, {}) for name in ("postnorm", "prenorm", "odd", "bart", "lstm", "lstm_lm")),
        ("postnorm", {"beam": 1}),
        ("postnorm", {"beam": 13, "max_len_b": 3}),
        ("postnorm", {"min_len": 9, "unkpen": -3, "no_repeat_ngram_size": 2}),
        ("postnorm", {"no_repeat_ngram_size": 1, "max_len_b": 30, "min_len": 20}),
        ("prenorm", {"match_source_len": True, "beam": 2}),
        ("prenorm", {"prefix": PREFIX, "unkpen": 2, "min_len": 4}),
        ("prenorm", {"prefix": PREFIX[:, :1].repeat(1, 9)}),
        ("prenorm", {"prefix": PREFIX, "quantize": "int8"}),
        (f"{LSTM} --decoder-layers 2 --encoder-layers 2 --encoder-bidirectional", {}),
        (f"{LSTM} --decoder-attention 0 --share-decoder-input-output-embed", {"prefix": PREFIX}),
        ("lstm_lm --decoder-layers 2 --decoder-hidden-size 16 --residuals", {}),
    ],
)
def test_it_finds_what_python_does(zoo, monkeypatch, calls, name, flags):
    with monkeypatch.context() as patch:
        patch.setattr(backend, "eager_runner", Runner)
        expected = decode(*zoo.load(name), zoo.sample(), **flags)
    assert not calls
    found = decode(*zoo.load(name), zoo.sample(), **flags)
    keys = "score", "positional_scores", "attention"
    assert_same(found, expected, keys, tolerance=0.01 if "quantize" in flags else 1e-5)
    assert max(call[-1] for call in calls) > 1


@pytest.mark.parametrize("name", ["wide", "lstm"])
def test_no_result_depends_on_the_threads(zoo, request, name):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    translate = functools.partial(decode, *zoo.load(name), zoo.sample())
    expected = translate()
    torch.set_num_threads(3)
    assert_same(translate(), expected, tolerance=0)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("postnorm", {"temperature": 2}),
        ("postnorm", {"sampling": True}),
        ("postnorm", {"ban_unk": True}),
        ("postnorm:prenorm", {}),
        ("lstm", {"temperature": 2}),
    ],
)
def test_any_other_search_stays_in_python(zoo, calls, name, flags):
    assert len(decode(*zoo.load(name), zoo.sample(slice(2)), **flags)) == 2
    assert not calls


def test_a_model_that_predicts_fewer_words_than_it_reads(zoo):
    task, models = zoo.load("postnorm")
    expected = decode(task, models, zoo.sample(slice(2)))
    words = models[0].decoder.embed_tokens
    words.weight = torch.nn.Parameter(torch.cat([words.weight, torch.zeros(200, 24)]))
    assert_same(decode(task, models, zoo.sample(slice(2))), expected)


def test_an_lstm_with_a_hook_runs_its_own_forward(zoo, calls):
    task, models = zoo.load("lstm")
    models[0].decoder.attention.register_forward_hook(lambda *_: None)
    decode(task, models, zoo.sample(slice(2)))
    assert not calls


def test_an_lstm_whose_attention_has_biases(zoo):
    task, models = zoo.load("lstm")
    torch.manual_seed(0)
    models[0].decoder.attention = AttentionLayer(16, 16, 16, bias=True).eval()
    expected = decode(task, models, zoo.sample(slice(4)), generator="stock")
    assert_same(decode(task, models, zoo.sample(slice(4))), expected)


def test_the_bell_ends_a_call_after_its_step(zoo, monkeypatch, calls):
    run = NativeRunner.run

    def run_with_bell_rung(runner, *arguments):
        runner.bell = np.ones(1, dtype=np.int32)
        return run(runner, *arguments)

    monkeypatch.setattr(NativeRunner, "run", run_with_bell_rung)
    decode(*zoo.load("postnorm"), zoo.sample(slice(2)))
    assert {call[-1] for call in calls} == {1}


def test_a_call_outlasts_only_as_many_endings_as_it_may(zoo, monkeypatch):
    search, ended = native.search, []

    def with_patience_of_three(model, beam, *rest):
        steps = search(model, beam, *rest[:-2], 3)
        ended.append(int(beam.done.sum()))
        return steps

    sample = zoo.sample(slice(4, 20, 4))
    assert sample["net_input"]["src_lengths"].tolist() == [10, 8, 6, 3]
    expected = decode(*zoo.load("postnorm"), sample, match_source_len=True)
    monkeypatch.setattr(native, "search", with_patience_of_three)
    assert_same(decode(*zoo.load("postnorm"), sample, match_source_len=True), expected, tolerance=0)
    assert ended[0] == 3


def test_an_index_out_of_range_is_an_exception(zoo, monkeypatch):
    search, refused = native.search, []

    def spoil_each_table(model, beam, rules, bans, endings, *rest):
        tables = [beam.slots, beam.steps, beam.next_pages, beam.tokens, beam.parents]
        tables += [beam.cache_slots, beam.indirection, rules.prefixes, endings.counts]
        for table in [*tables, *model.source[1:], model.pinned]:
            kept = table.clone()
            for wrong in (-1, 10**6):
                table.fill_(wrong)
                with pytest.raises(IndexError):
                    search(model, beam, rules, bans, endings, *rest)
            refused.append(table.copy_(kept))
        for name in ("logits", "pinned"):
            short = model._replace(**{name: getattr(model, name)[:1]})
            with pytest.raises((ValueError, IndexError)):
                search(short, beam, rules, bans, endings, *rest)
        for name in ("table", "positions"):
            short = model.embedding._replace(**{name: getattr(model.embedding, name)[:1]})
            with pytest.raises((ValueError, IndexError)):
                search(model._replace(embedding=short), beam, rules, bans, endings, *rest)
        return search(model, beam, rules, bans, endings, *rest)

    monkeypatch.setattr(native, "search", spoil_each_table)
    decode(*zoo.load("postnorm"), zoo.sample(slice(2)), quantize="int8", max_len_b=2)
    assert refused
