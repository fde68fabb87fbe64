"""A long prefix is taken in one pass, with the result of taking its steps in turn."""

import pytest
import torch
from fairseq.utils import move_to_cuda
from zoo import assert_same, decode

from fairseq_plugin.search import prompts
from fairseq_plugin.search.step import Search

PAD, EOS, UNK = 1, 2, 3
KEYS = ("score", "positional_scores", "attention")
LONG = {"max_len_b": 30}


def prefixes():
    """These have many lengths, an unknown word, a free step and an early end."""
    tokens = torch.randint(4, 24, (20, 24), generator=torch.Generator().manual_seed(0))
    tokens.masked_fill_(torch.arange(24) >= torch.arange(5, 25).unsqueeze(1), PAD)
    tokens[10, 3], tokens[15, 12], tokens[18, 10] = UNK, PAD, EOS
    return tokens


@pytest.fixture
def both_ways(zoo, monkeypatch, python_steps):
    """Decode in one pass and step by step, and count the steps that each way takes."""
    monkeypatch.setitem(prompts.POSITIONS_AT_ONCE, "cpu", 150)
    steps, step = [], Search.step

    def count(search, beam, extent):
        steps[-1] += len(beam.slots)
        step(search, beam, extent)

    monkeypatch.setattr(Search, "step", count)

    def run(names, sample=None, **flags):
        results = []
        for shortest in (prompts.SHORTEST_PROMPT, 1000):
            monkeypatch.setattr(prompts, "SHORTEST_PROMPT", shortest)
            steps.append(0)
            torch.manual_seed(0)
            results.append(decode(*zoo.load(names), sample or zoo.sample(), prefixes(), **flags))
        return *results, steps[1] - steps[0]

    return run


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ("postnorm", {"unkpen": 2, "no_repeat_ngram_size": 2, "temperature": 0.7}),
        ("odd:prenorm", {"repetition_penalty": 1.5, "lm_weight": 0.3}),
        ("prenorm", {"sampling": True, "beam": 3, "nbest": 3}),
        ("prenorm", {"generator": "greedy"}),
        ("prenorm", {"search_style": "sockeye", "max_len_b": 15}),
        ("prenorm", {"search_style": "caffe2", "max_len_b": 15}),
    ],
)
def test_one_pass_equals_the_steps(zoo, both_ways, names, flags):
    lm = {"lm_path": zoo.path("lm")} if "lm_weight" in flags else {}
    at_once, in_turn, steps_saved = both_ways(names, **{**LONG, **lm, **flags})
    assert_same(at_once, in_turn, KEYS)
    assert steps_saved > 200


def test_a_search_that_tracks_phrases_takes_every_step(zoo, both_ways):
    sample = {**zoo.sample(), "records": [{"avoid": ["w1 w2"]}] * 20}
    at_once, in_turn, steps_saved = both_ways("prenorm", sample, **LONG)
    assert_same(at_once, in_turn)
    assert not steps_saved


def test_a_language_models_prompt_equals_stocks(zoo):
    task, models = zoo.load("lm")
    prompt = torch.cat([torch.full((4, 1), EOS), prefixes()[11:15, :16]], 1)
    sample = {"net_input": {"src_tokens": prompt, "src_lengths": torch.full((4,), 17)}}
    assert_same(*(decode(task, models, sample, generator=g, **LONG) for g in ("beam", "stock")))


@pytest.mark.gpu
def test_graphs_go_on_from_a_prompt(zoo, replays):
    task, models = zoo.load("postnorm:prenorm")
    expected = decode(task, models, zoo.sample(), prefixes(), **LONG)
    models = [model.cuda() for model in models]
    found = decode(task, models, move_to_cuda(zoo.sample()), prefixes().cuda(), **LONG)
    assert_same(found, expected, KEYS, tolerance=1e-3)
    assert replays
