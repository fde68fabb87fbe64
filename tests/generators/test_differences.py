"""Each deliberate difference from fairseq's generator, and what it adds."""

import pytest
import torch
from zoo import assert_same, decode, texts

from fairseq_plugin.engine import scheduler
from fairseq_plugin.search.step import Search

ENGINES = ["fast", "generic"]


def has_repeat(tokens, size):
    ngrams = [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]
    return len(set(ngrams)) < len(ngrams)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_length_limit_is_each_sentences_own(zoo, engine):
    task, models = zoo.load("postnorm")
    flags = {"max_len_a": 0.8, "max_len_b": 1}
    alone = [
        decode(task, models, zoo.sample(slice(index, index + 1)), generator="stock", **flags)[0]
        for index in range(20)
    ]
    assert_same(decode(task, models, zoo.sample(), engine=engine, **flags), alone)
    assert texts(decode(task, models, zoo.sample(), generator="stock", **flags)) != texts(alone)


def test_min_len_holds_after_a_short_prefix_beside_a_long_one(zoo):
    task, models = zoo.load("postnorm")
    models[0].decoder.output_projection.bias = torch.nn.Parameter(torch.eye(24)[2] * 9)
    prefix = torch.tensor([[5, 6, 7], [8, 1, 1]])
    results = decode(task, models, zoo.sample(slice(2)), prefix, min_len=3)
    assert [len(each[0]["tokens"]) for each in results] == [4, 4]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ngram_blocking_needs_no_extension(zoo, size):
    task, models = zoo.load("postnorm")

    def outputs(**flags):
        return texts(decode(task, models, zoo.sample(), min_len=10, **flags))

    assert any(has_repeat(tokens, size) for each in outputs() for tokens in each)
    ours = outputs(no_repeat_ngram_size=size)
    assert not any(has_repeat(tokens, size) for each in ours for tokens in each)
    assert outputs(no_repeat_ngram_size=size, generator="stock") == ours


@pytest.mark.parametrize("generator", ["beam", "stock"])
def test_a_prefix_overrides_ngram_blocking(zoo, generator):
    task, models = zoo.load("postnorm")
    flags = {"no_repeat_ngram_size": 1, "generator": generator}
    (found,) = decode(task, models, zoo.sample(slice(1)), torch.tensor([[5, 5, 5]]), **flags)
    assert found[0]["tokens"][:3].tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("names", "engine"), [("postnorm", "fast"), ("postnorm", "generic"), ("postnorm:lstm", "auto")]
)
def test_a_nan_sentence_is_named_and_the_rest_are_decoded(zoo, caplog, names, engine):
    task, models = zoo.load(names)
    expected = decode(task, models, zoo.sample(slice(4, 9)), engine=engine)
    models[0].encoder.embed_tokens.weight.data[0] = torch.nan
    sample = zoo.sample(slice(4, 9))
    sample["net_input"]["src_tokens"][2, -2] = 0
    found = decode(task, models, sample, engine=engine)
    assert "sentence 6: the model gave NaN, so it is left empty" in caplog.messages
    assert texts(found)[2] == [[2]] * 5
    assert found[2][0]["score"] == -torch.inf
    assert_same(found[:2] + found[3:], expected[:2] + expected[3:])


@pytest.mark.parametrize("engine", ENGINES)
def test_nan_in_some_hypotheses_is_reported_too(zoo, caplog, engine):
    task, models = zoo.load("postnorm")
    sample = zoo.sample(slice(1))
    first_token = texts(decode(task, models, sample))[0][0][0]
    models[0].decoder.embed_tokens.weight.data[first_token] = torch.nan
    stock = decode(task, models, sample, generator="stock")
    assert_same(decode(task, models, sample, engine=engine), stock)
    assert "sentence 0: the model gave NaN, so some hypotheses were lost" in caplog.messages


def test_a_sentence_with_no_token_left_is_named(zoo, caplog):
    task, models = zoo.load("postnorm")
    flags = {"no_repeat_ngram_size": 1, "min_len": 30, "max_len_b": 40}
    assert texts(decode(task, models, zoo.sample(slice(1)), **flags))[0][0] == [2]
    assert "sentence 0: every token was ruled out, so it is left empty" in caplog.messages


@pytest.mark.parametrize("names", ["postnorm:prenorm", "postnorm:lstm"])
@pytest.mark.parametrize("mode", ["probs", "logprobs"])
def test_weighted_ensembles_score_by_their_formula(zoo, names, mode):
    task, models = zoo.load(names)
    sample = zoo.sample(slice(1))
    (found,) = decode(task, models, sample, ensemble_mode=mode, ensemble_weights="3,1")
    for hypothesis in found:
        tokens = hypothesis["tokens"]
        outputs = [
            m(**sample["net_input"], prev_output_tokens=tokens.roll(1)[None]) for m in models
        ]
        first, second = (each[0][0].softmax(1)[range(len(tokens)), tokens] for each in outputs)
        expected = (0.75 * first + 0.25 * second).log()
        if mode == "logprobs":
            expected = 0.75 * first.log() + 0.25 * second.log()
        torch.testing.assert_close(hypothesis["positional_scores"], expected, atol=1e-4, rtol=0)
        mean = 0.75 * outputs[0][1]["attn"][0] + 0.25 * (
            outputs[1][1] if "lstm" in names else outputs[1][1]["attn"][0]
        )
        torch.testing.assert_close(hypothesis["attention"], mean[0].T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("weights", ["0,2", "0:2", "[0, 2]", [0, 2]])
def test_a_member_of_weight_zero_drops_out(zoo, weights):
    alone = decode(*zoo.load("prenorm"), zoo.sample())
    assert_same(
        decode(*zoo.load("postnorm:prenorm"), zoo.sample(), ensemble_weights=weights), alone
    )


@pytest.mark.parametrize(
    ("names", "engine"), [("postnorm:lstm:fconv", "auto"), ("bart", "generic"), ("bart", "fast")]
)
@pytest.mark.usefixtures("python_steps")
def test_a_large_batch_is_decoded_in_parts_to_the_same_result(zoo, monkeypatch, names, engine):
    task, models = zoo.load(names)
    prefix = torch.arange(4, 24).unsqueeze(1)
    stock = decode(task, models, zoo.sample(), prefix, generator="stock")
    monkeypatch.setattr(scheduler, "MOST_ROWS_ON_CPU", 35)
    sizes, step = [], Search.step
    monkeypatch.setattr(
        Search, "step", lambda *args: sizes.append(len(args[1].slots)) or step(*args)
    )
    assert_same(decode(task, models, zoo.sample(), prefix, engine=engine), stock)
    assert max(sizes) == 7


def test_bart_takes_a_beam_of_one_after_a_wider_one(zoo):
    task, models = zoo.load("bart")
    expected = decode(task, models, zoo.sample(), beam=1, generator="stock")
    decode(task, models, zoo.sample(), beam=4)
    assert_same(decode(task, models, zoo.sample(), beam=1, engine="generic"), expected)


def test_a_huge_length_penalty_does_not_overflow(zoo):
    assert len(decode(*zoo.load("postnorm"), zoo.sample(slice(1)), lenpen=400.0)[0]) == 5


def test_an_lstms_attention_is_not_shifted_by_the_batchs_padding(zoo):
    task, models = zoo.load("lstm:postnorm")
    last = decode(task, models, zoo.sample(), print_alignment="soft")[-1]
    sample = zoo.sample(slice(19, 20))
    (alone,) = decode(task, models, sample, generator="stock")
    width = sample["net_input"]["src_tokens"].size(1)
    assert len(last[0]["attention"]) > width
    torch.testing.assert_close(last[0]["attention"][-width:], alone[0]["attention"])
