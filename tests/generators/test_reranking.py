"""Reranking a length beam, or a beam search's n-best list."""

import math

import pytest
import sacrebleu
import torch
from zoo import assert_same, build, decode, texts

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.engine import encoding
from fairseq_plugin.generators.reranking import BayesRiskReranker
from fairseq_plugin.search import prompts

BOS, EOS = 0, 2
EXTERNAL = {"iter_decode_with_external_reranker": True}


def sample_for(zoo, name):
    """With `<s>` before each source, where the model's task adds one."""
    sample = zoo.sample(slice(0, 20, 4))
    if name == "cmlm":
        net_input = sample["net_input"]
        tokens = torch.nn.functional.pad(net_input["src_tokens"], (1, 0), value=1)
        tokens[range(5), (tokens == 1).sum(1) - 1] = BOS
        net_input.update(src_tokens=tokens, src_lengths=net_input["src_lengths"] + 1)
    return sample


def flags_for(name):
    return {"iter_decode_with_beam": 4} if name == "cmlm" else {"beam": 4}


@torch.no_grad()
def mean_log_probability(model, source, target, with_bos):
    source, target = (
        torch.tensor([BOS] * with_bos + side[side[0] == BOS :]) for side in (source, target)
    )
    inputs = torch.cat([torch.tensor([EOS]), target[:-1]])
    logits = model(source[None], torch.tensor([len(source)]), inputs[None])[0][0]
    return float(logits.log_softmax(1)[range(len(target)), target].mean())


def scores_by_text(found):
    return {tuple(each["tokens"].tolist()): float(each["score"]) for each in found}


def assert_ranked(found, expected):
    assert scores_by_text(found) == pytest.approx(expected, abs=1e-4)
    scores = [float(each["score"]) for each in found]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize("weight", [1.0, 0.3])
@pytest.mark.parametrize("reranker", ["prenorm", "lstm", "with_bos"])
@pytest.mark.parametrize("name", ["cmlm", "postnorm"])
def test_a_second_model_scores_each_hypothesis_as_it_would_alone(
    zoo, monkeypatch, name, reranker, weight
):
    monkeypatch.setitem(prompts.POSITIONS_AT_ONCE, "cpu", 80)
    task, models = zoo.load(f"{name}:{reranker}")
    sample = sample_for(zoo, name)
    plain = decode(task, models[:1], sample, **flags_for(name))
    encoded, encode_with = [], encoding.encode_with

    def count(member, net_input, tokens):
        encoded.extend([len(tokens)] * (member.model is models[1]))
        return encode_with(member, net_input, tokens)

    monkeypatch.setattr(encoding, "encode_with", count)
    reranked = decode(task, models, sample, rerank_weight=weight, **EXTERNAL, **flags_for(name))
    assert encoded == [5]
    for found, before, padded in zip(
        reranked, plain, sample["net_input"]["src_tokens"], strict=True
    ):
        source = padded[padded != 1].tolist()
        expected = {
            tokens: (1 - weight) * own
            + weight * mean_log_probability(models[1], source, list(tokens), reranker == "with_bos")
            for tokens, own in scores_by_text(before).items()
        }
        assert_ranked(found, expected)


@pytest.mark.parametrize("weight", [1.0, 0.5])
@pytest.mark.parametrize("name", ["cmlm", "postnorm"])
def test_minimum_bayes_risk_is_the_mean_chrf_against_the_others(zoo, name, weight):
    task, models = zoo.load(name)
    sample = sample_for(zoo, name)
    plain = decode(task, models, sample, **flags_for(name))
    reranked = decode(
        task, models, sample, rerank_mbr=True, rerank_weight=weight, **flags_for(name)
    )
    assert texts(reranked) != texts(plain)
    for found, before in zip(reranked, plain, strict=True):
        words = [zoo.dictionary.string(each["tokens"], "subword_nmt") for each in before]
        expected = {}
        for text, (tokens, own) in zip(words, scores_by_text(before).items(), strict=True):
            chrf = sum(sacrebleu.sentence_chrf(text, [other]).score for other in words) / len(words)
            expected[tokens] = (1 - weight) * own + weight * math.log(max(chrf / 100, 1e-9))
        assert_ranked(found, expected)


def test_a_reranker_with_other_words_is_refused(zoo):
    task, models = zoo.load("cmlm")
    _, (reranker,) = zoo.load("postnorm")
    reranker.decoder.dictionary.symbols[5] = "other"
    with pytest.raises(UsageError, match="another target dictionary"):
        build(task, [*models, reranker], **EXTERNAL, **flags_for("cmlm"))


def test_a_reranker_keeps_no_dropout(zoo):
    task, models = zoo.load("postnorm:prenorm")
    expected = decode(task, models, zoo.sample(), **EXTERNAL)
    models[1].make_generation_fast_(retain_dropout=True)
    assert_same(decode(task, models, zoo.sample(), **EXTERNAL), expected)


def test_a_line_that_outgrows_the_reranker_fails_alone(zoo):
    flags = {"cpu": True, "min_len": 14, "max_len_b": 14, **EXTERNAL}
    with fairseq_plugin.load(zoo.path("postnorm:short"), zoo.data, **flags) as model:
        long, short = model.generate([{"text": "w1"}, {"text": "w1", "max_output_length": 11}])
    assert long.error == "a hypothesis is longer than the reranker's 12 positions"
    assert (short.error, math.isfinite(short.score)) == (None, True)


def test_a_source_that_does_not_fit_the_reranker_is_refused(zoo):
    task, models = zoo.load("postnorm:with_bos --encoder-learned-pos --max-source-positions=10")
    with pytest.raises(UsageError, match="longer than the model's 10 positions"):
        decode(task, models, zoo.sample(), **EXTERNAL)


def test_a_batch_that_is_split_for_lack_of_memory_forces_each_prefix_once(zoo, monkeypatch):
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, max_len_b=8, rerank_mbr=True)
    inputs = [{"text": line, "target_prefix": "w3"} for line in zoo.lines["xx"][:4]]
    expected, score = model.translate(inputs), BayesRiskReranker.score

    def score_one_at_most(reranker, requests, *more):
        if len(requests) > 1:
            raise MemoryError
        return score(reranker, requests, *more)

    monkeypatch.setattr(BayesRiskReranker, "score", score_one_at_most)
    assert model.translate(inputs) == expected


def test_fairseqs_own_search_keeps_its_phrases_under_a_reranker(zoo):
    options = {"generator": "stock", "constraints": "ordered", "rerank_mbr": True, "max_len_b": 8}
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, **options)
    assert "w9 w4" in model.translate(["w1 w2\tw9 w4"])[0]
