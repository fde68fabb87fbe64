"""Registered logits processors, and `--repetition-penalty`."""

import pytest
import torch
from fairseq.search import BeamSearch
from fairseq.utils import move_to_cuda
from zoo import assert_same, build, decode, texts

from fairseq_plugin import UsageError
from fairseq_plugin.generators import processors
from fairseq_plugin.generators.processors import register_logits_processor


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(processors, "_factories", dict(processors._factories))
    return lambda processor: register_logits_processor("own")(lambda request: processor)


@pytest.mark.parametrize("penalty", [0.7, 1.6])
def test_the_repetition_penalty_is_hugging_faces_in_fairseqs_search(zoo, penalty):
    from transformers.generation.logits_process import RepetitionPenaltyLogitsProcessor

    class Penalised(BeamSearch):
        def step(self, step, lprobs, scores, tokens, *more):
            edited = RepetitionPenaltyLogitsProcessor(penalty)(tokens, lprobs.flatten(0, 1))
            return super().step(step, edited.view_as(lprobs), scores)

    task, models = zoo.load("postnorm")
    stock = build(task, models, generator="stock")
    stock.search = Penalised(task.target_dictionary)
    found = decode(task, models, zoo.sample(), repetition_penalty=penalty)
    assert_same(found, stock.generate(models, zoo.sample()))
    assert texts(found) != texts(decode(task, models, zoo.sample()))


def test_a_processor_may_raise_any_logit_but_cannot_lift_a_ban(zoo, register):
    def prefer_pad_then_the_next_word(tokens, lengths, log_probs):
        assert (tokens != 1).sum(1).tolist() == lengths.tolist()
        edited = log_probs.scatter(1, (lengths + 10).unsqueeze(1), 50.0)
        edited[:, 1] = 100
        return edited

    register(prefer_pad_then_the_next_word)
    found = decode(*zoo.load("postnorm"), zoo.sample(), logits_processors="own", max_len_b=4)
    assert {tuple(best) for best, *_ in texts(found)} == {(11, 12, 13, 14, 2)}


@pytest.mark.gpu
@pytest.mark.parametrize("says_so", [False, True])
def test_a_processor_that_cannot_be_captured_runs_eagerly(zoo, register, replays, caplog, says_so):
    def ban_the_last_token(tokens, lengths, log_probs):
        for row, length in enumerate(lengths.tolist()):
            log_probs[row, tokens[row].tolist()[length - 1]] = -torch.inf

    ban_the_last_token.capturable = not says_so
    register(ban_the_last_token)
    (task, models), sample = zoo.load("postnorm"), zoo.sample(slice(2))
    flags = {"logits_processors": ["own"], "beam": 2, "max_len_b": 5}
    expected = decode(task, models, sample, **flags)
    assert_same(decode(task, [models[0].cuda()], move_to_cuda(sample), **flags), expected)
    assert sum("without CUDA graphs" in line for line in caplog.messages) == 1
    assert not replays


def test_processors_are_refused_where_they_would_be_lost(zoo):
    with pytest.raises(UsageError, match="nope is not one of repetition_penalty"):
        build(*zoo.load("postnorm"), logits_processors="nope")
    with pytest.raises(UsageError, match="own generator has no --repetition-penalty"):
        build(*zoo.load("postnorm"), generator="stock", repetition_penalty=2.0)
