"""A line gives the same result in the hub as at every other entry."""

import json

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models.bart import BARTHubInterface
from job_runs import TASKS, Jobs, in_order

import fairseq_plugin
from fairseq_plugin import UsageError

SHORT = {"max_len_b": 8}


def hub_of(zoo, name="postnorm"):
    models, cfg, task = checkpoint_utils.load_model_ensemble_and_task([zoo.path(name)])
    return GeneratorHubInterface(cfg, task, models)


class Letters:
    """Stands for a BPE, in which `1 2` is written `w1 w2`."""

    def encode(self, line):
        return " ".join(f"w{word}" for word in line.split())

    def decode(self, line):
        return line.replace("w", "")


@pytest.mark.parametrize("name", ["postnorm", "multilingual", "mbart"])
def test_a_line_gives_the_same_result_at_every_entry(zoo, run, tmp_path, capsys, name):
    jobs = Jobs(zoo, tmp_path, capsys)
    lines = ["w1 w2 w3\tw9 w4\tw7", "", " w5 </s> w6 ", "w8\tw0"]
    expected = jobs.translate(lines, name, "--constraints ordered")
    assert ["w9 w4" in expected[0], "w7" in expected[0], expected[1]] == [True, True, ""]

    words = [*jobs.words(name), "--constraints", "ordered", "--input", jobs.input]
    assert in_order(run("interactive", *words), "D") == expected
    assert hub_of(zoo, name).translate(lines, constraints="ordered", **SHORT) == expected
    flags = TASKS.get(name, "").replace("--decoder-langtok", "--decoder-langtok 1").split()
    options = {key[2:].replace("-", "_"): value for key, value in zip(*[iter(flags)] * 2)}  # noqa: B905
    options = {key: value == "1" or value for key, value in options.items()}
    model = fairseq_plugin.load(
        zoo.path(name), zoo.data, source_lang="xx", target_lang="yy", cpu=True, **SHORT, **options
    )
    assert model.translate(lines, constraints="ordered") == expected


def test_phrases_as_keywords_equal_those_of_json_lines(zoo, tmp_path, capsys):
    lines, hub = zoo.lines["xx"][::-5], hub_of(zoo)
    banned = [each.split()[0] for each in hub.translate(lines, **SHORT)]
    required = [["w3 w4"], [], ("w5", "w6"), None]
    records = [
        json.dumps({"text": text, "constraints": own, "avoid": banned})
        for text, own in zip(lines, required, strict=True)
    ]
    expected = Jobs(zoo, tmp_path, capsys).translate(records, name="in.jsonl")
    assert hub.translate(lines, constraints=required, avoid=banned, **SHORT) == expected
    assert hub.translate(lines[0], constraints="w3 w4", avoid=banned, **SHORT) == expected[0]
    assert expected != hub.translate(lines, **SHORT)


def test_phrases_go_through_the_hubs_bpe(zoo):
    hub = hub_of(zoo)
    expected = hub.translate("w1 w2", constraints=["w11 w12"], avoid="w3", **SHORT)
    hub.bpe = Letters()
    assert hub.translate("1 2", constraints=["11 12"], avoid="3", **SHORT) == hub.bpe.decode(
        expected
    )
    assert "w11 w12" in expected


def test_barts_hub_keeps_each_sentences_phrases_through_its_own_batches(zoo):
    models, cfg, task = checkpoint_utils.load_model_ensemble_and_task([zoo.path("bart")])
    cfg.dataset.batch_size = 2
    hub = BARTHubInterface(cfg, task, models[0])
    hub.bpe = Letters()
    required = [[f"{n} {n + 1} {n}"] for n in range(5)]
    found = hub.translate(["1", "2 3 4", "5 6", "7 8 9 1", "2"], constraints=required, **SHORT)
    assert all(own[0] in text for own, text in zip(required, found, strict=True))


def test_nothing_is_dropped_in_silence(zoo, caplog):
    hub = hub_of(zoo)
    hub.translate("w1", beam_size=3, output_file="x", lenpen=2, **SHORT)
    assert sorted(line for line in caplog.messages if "no effect" in line) == [
        "beam_size: no effect in the hub",
        "output_file: no effect in the hub",
    ]
    for keywords, cause in [
        ({"avoid": "w1", "generator": "stock"}, "need the plugin's beam search"),
        ({"constraints": [["w1"], ["w2"]]}, "2 list.s. of phrases for 1 sentence"),
        ({"unnormalized": "no"}, "cannot be the text 'no'"),
        ({"constraints": "nope"}, "sentence 0: the required phrase 'nope' has the unknown word"),
        ({"avoid": 3}, "must be a phrase or a list"),
    ]:
        with pytest.raises(UsageError, match=cause):
            hub.translate(["w1"], **keywords)
    with pytest.raises(UsageError, match="go to the hub's translate"):
        hub.generate(hub.encode("w1"), avoid=["w1"])


@pytest.mark.parametrize("generator", ["beam", "stock"])
def test_each_sentence_gets_its_own_row_of_the_arguments(zoo, generator):
    hub, lines = hub_of(zoo), ["w1", "", "w2 w3 w4", "w5 w6", "w7 w8 w9 w1"]
    hub.cfg.dataset.batch_size = 2
    words = [f"w{number}" for number in range(5)]
    tokens = torch.tensor([[zoo.dictionary.index(word)] for word in words])
    expected, how = ["w0", "", *words[2:]], {"generator": generator, **SHORT}

    found = hub.translate(lines, inference_step_args={"prefix_tokens": tokens}, **how)
    assert [each[:2] for each in found] == expected
    found = hub.translate(lines, prefix_allowed_tokens_fn=lambda n, _: [2, int(tokens[n])], **how)
    assert [each[:2] for each in found] == expected
    with pytest.raises(UsageError, match=r"prefix_tokens has 3 row\(s\) for 5"):
        hub.translate(lines, inference_step_args={"prefix_tokens": tokens[:3]}, **how)


def test_barts_hub_asks_for_allowed_tokens_by_the_callers_numbers(zoo):
    models, cfg, task = checkpoint_utils.load_model_ensemble_and_task([zoo.path("bart")])
    cfg.dataset.batch_size = 2
    hub = BARTHubInterface(cfg, task, models[0])
    sources = [torch.tensor([0, *[5] * length, 2]) for length in (1, 4, 2, 5, 3)]
    found = hub.generate(
        sources,
        prefix_allowed_tokens_fn=lambda n, so_far: [0] if len(so_far) == 1 else [4 + n, 2],
        max_len_b=3,
        min_len=2,
    )
    assert [{*best["tokens"].tolist()} - {0, 2} for best, *_ in found] == [{n} for n in range(4, 9)]
