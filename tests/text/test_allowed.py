"""`--allowed-outputs`, and `prefix_allowed_tokens_fn` as GENRE uses it."""

import gzip
import json
import random
from argparse import Namespace

import pytest
import torch
from fairseq.utils import move_to_cuda
from zoo import WORDS, assert_same, build, decode, texts

from fairseq_plugin import UsageError
from fairseq_plugin.generators.beam import BeamGenerator

LABELS = ["w1", "w1 w2", "w1 w2 w3 w4", "p0@@ w5", "w6 w6"]


@pytest.fixture
def save(tmp_path):
    def write(text, name="allowed.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


def lines_of(task, hypotheses):
    return [task.target_dictionary.string(each["tokens"]) for each in hypotheses]


def entity_function(zoo, count=40):
    """Each sentence has its own entities, of which there are enough to fill a beam."""
    chance = random.Random(0)
    entities = [
        [[2, *chance.choices(range(4, 12), k=chance.randint(1, 4)), 2] for _ in range(count)]
        for _ in zoo.lines["xx"]
    ]

    def allowed_tokens(number, tokens):
        known = tokens.tolist()
        rests = (each[len(known) :] for each in entities[number] if each[: len(known)] == known)
        return sorted({rest[0] for rest in rests if rest})

    return allowed_tokens


def ask(task, models, sample, function, **flags):
    flags = Namespace(**{"max_len_b": 8, **flags})
    generator = task.build_generator(models, flags, prefix_allowed_tokens_fn=function)
    assert isinstance(generator, BeamGenerator) != (vars(flags).get("generator") == "stock")
    return task.inference_step(generator, models, sample)


@pytest.mark.parametrize("engine", ["fast", "generic"])
@pytest.mark.parametrize("kind", ["many entities", "few entities", "a fixed tensor"])
def test_a_function_gives_what_it_gives_in_stock(zoo, engine, kind):
    function = {
        "many entities": entity_function(zoo),
        "few entities": entity_function(zoo, 3),
        "a fixed tensor": lambda number, tokens: torch.tensor([2, 4, 5, 6 + number % 9]),
    }[kind]
    arguments = *zoo.load("postnorm"), zoo.sample(slice(5, 15)), function
    assert_same(ask(*arguments, engine=engine), ask(*arguments, generator="stock"))


@pytest.mark.parametrize("flags", [{"sampling": True}, {"diverse_beam_groups": 5}], ids=str)
def test_unlike_in_stock_a_function_holds_beside_another_search(zoo, flags):
    results = ask(*zoo.load("postnorm"), zoo.sample(), lambda *_: [2, 7, 9], **flags)
    assert {token for row in texts(results) for each in row for token in each} == {2, 7, 9}


def test_a_function_that_fails_leaves_the_model_usable(zoo):
    arguments = *zoo.load("postnorm"), zoo.sample(slice(3))
    with pytest.raises(IndexError, match="24"):
        ask(*arguments, lambda *_: [24])
    function = entity_function(zoo)
    assert_same(ask(*arguments, function), ask(*arguments, function, generator="stock"))


@pytest.mark.parametrize("name", ["postnorm", "lstm"])
def test_a_wide_beam_ranks_every_line_by_the_models_score(zoo, save, name):
    (task, models), sample = zoo.load(name), zoo.sample(slice(3))
    results = decode(task, models, sample, allowed_outputs=save("\n".join(LABELS * 2)), beam=8)
    scores = {}
    for label in LABELS:
        forced = zoo.dictionary.encode_line(label).long().expand(3, -1)
        found = decode(task, models, sample, forced, generator="stock", beam=1)
        scores[label] = [float(best["score"]) for (best,) in found]
    for row, hypotheses in enumerate(results):
        expected = sorted(((scores[label][row], label) for label in LABELS), reverse=True)
        assert lines_of(task, hypotheses) == [label for _, label in expected]
        found = [float(each["score"]) for each in hypotheses]
        assert found == pytest.approx([score for score, _ in expected], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("windows.txt", b"\xef\xbb\xbfw1\r\n\r\n w1\tw2 \r\nw6  w6"),
        ("packed.gz", gzip.compress(b"w1\nw1 w2\nw6 w6\n")),
    ],
    ids=["windows", "gzip"],
)
def test_a_file_as_users_save_it(zoo, save, name, contents):
    task, models = zoo.load("postnorm")
    (found,) = decode(task, models, zoo.sample(slice(1)), allowed_outputs=save(contents, name))
    assert sorted(lines_of(task, found)) == ["w1", "w1 w2", "w6 w6"]


def test_a_line_that_could_never_be_chosen_is_refused(zoo, save, caplog):
    caplog.set_level("DEBUG", "fairseq_plugin")
    with pytest.raises(UsageError, match=r"line 2: 'w2 nope' has an unknown word.* all 2 such"):
        build(*zoo.load("postnorm"), allowed_outputs=save("w1\nw2 nope\nw3 </s>\n"))
    assert "line 3: 'w3 </s>' has an unknown word" in caplog.text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("\n \n", "allowed.txt is empty"),
        ("nope", "line 1: 'nope' has an unknown word, so it cannot be an output$"),
        ("w1\n" + "w1 " * 4000, "line 2: an output is longer than 10,000 characters"),
    ],
    ids=["empty", "unknown", "long"],
)
def test_a_useless_file_is_refused(zoo, save, contents, message):
    with pytest.raises(UsageError, match=message):
        build(*zoo.load("postnorm"), allowed_outputs=save(contents))


@pytest.mark.parametrize("model", ["postnorm", "multilingual", "mbart"])
def test_the_command_completes_a_prefix_to_a_line_that_fits(zoo, run, save, tmp_path, model):
    records = [
        {},
        {"target_prefix": "w1 w2 w3"},
        {"target_prefix": "w1", "max_output_length": 1 + (model != "postnorm")},
        {"target_prefix": "w2"},
        {"target_prefix": "w1 w2 w3", "max_output_length": 3 + (model != "postnorm")},
    ]
    lines = "\n".join(json.dumps({"text": "w1 w2", **record}) for record in records)
    flags = {
        "postnorm": "",
        "multilingual": "--task translation_multi_simple_epoch --lang-pairs xx-yy --langs xx,yy"
        " --decoder-langtok --encoder-langtok src",
        "mbart": "--task translation_from_pretrained_bart --langs xx,yy",
    }[model].split()
    flags += ["--input-file", save(lines, "in.jsonl"), "--output-file", tmp_path / "out.jsonl"]
    flags += ["-s", "xx", "-t", "yy", "--allowed-outputs", save("\n".join(LABELS))]
    with pytest.raises(UsageError, match="2 of 5 lines failed"):
        run("generate", zoo.data, "--path", zoo.path(model), *flags)
    free, long, short, *failed = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert free["translation"] in LABELS
    assert (long["translation"], short["translation"]) == ("w1 w2 w3 w4", "w1")
    assert "starts with the tokens of target_prefix" in failed[0]["error"]
    assert "fits the length limit" in failed[1]["error"]


def test_a_language_models_line_follows_its_prompt(zoo, save):
    task, models = zoo.load("lm")
    prompts = torch.tensor([[2, 5, 6, 7], [2, 8, 1, 1]])
    sample = {"net_input": {"src_tokens": prompts, "src_lengths": torch.tensor([4, 2])}}
    results = decode(task, models, sample, allowed_outputs=save("\n".join(LABELS)))
    for prompt, found in zip(["w1 w2 w3", "w4"], results, strict=True):
        assert sorted(lines_of(task, found)) == sorted(f"{prompt} {label}" for label in LABELS)


@pytest.mark.gpu
def test_the_trie_runs_in_a_graph(zoo, save, replays):
    chance = random.Random(0)
    path = save("\n".join(" ".join(chance.choices(WORDS[:5], k=3 + n % 4)) for n in range(300)))
    task, models = zoo.load("postnorm")
    expected = decode(task, models, zoo.sample(slice(8)), allowed_outputs=path)
    for rows in (slice(8), slice(3, 5)):
        sample = move_to_cuda(zoo.sample(rows))
        found = decode(task, [models[0].cuda()], sample, allowed_outputs=path)
        assert_same(found, expected[rows], tolerance=1e-3)
    assert replays


@pytest.mark.gpu
def test_a_function_runs_on_a_gpu_without_graphs(zoo, replays, caplog):
    (task, models), sample = zoo.load("postnorm"), zoo.sample(slice(3))
    expected = ask(task, models, sample, entity_function(zoo))
    found = ask(task, [models[0].cuda()], move_to_cuda(sample), entity_function(zoo))
    assert_same(found, expected, tolerance=1e-3)
    assert not replays
    assert "prefix_allowed_tokens_fn runs on the host" in caplog.text
