"""Iterative refinement: against fairseq's generator where that runs, and beyond it."""

import re

import pytest
import torch
from job_runs import in_order
from zoo import assert_same, build, decode, texts

from fairseq_plugin.generators.refine import RefinementGenerator
from fairseq_plugin.refinement import decoder, ensemble, loop

FIXED_LENGTH = ["nat", "iterative", "cmlm", "crf"]
ALL = [*FIXED_LENGTH, "insertion", "levenshtein"]
MASK = 3
FOUR = {"iter_decode_max_iter": 3}


def twice(name):
    return f"{name}:{name} --seed=2"


def load(zoo, names):
    task, models = zoo.load(names)
    for model in models:
        model.make_generation_fast_()
    return task, models


def compare(zoo, names, engine="fast", **flags):
    task, models = load(zoo, names)
    flags = {**FOUR, "retain_iter_history": True, **flags}
    assert isinstance(build(task, models, **flags), RefinementGenerator)
    stock = decode(task, models, zoo.sample(), generator="stock", **flags)
    ours = decode(task, models, zoo.sample(), engine=engine, **flags)
    for (our, *_), (their,) in zip(ours, stock, strict=True):
        if "cmlm" in names and MASK in their["tokens"] and their["steps"] < 3:
            continue  # fairseq left its masks in, and we fill them
        assert_same([[our]], [[their]])
        assert our["steps"] == their["steps"]
        assert texts([our["history"]]) == texts([their["history"]])
    assert len({str(each) for each in texts(ours)}) > 1, "the model should heed its source"
    return ours


@pytest.mark.parametrize("engine", ["fast", "generic"])
@pytest.mark.parametrize("name", ALL)
def test_equals_stock(zoo, name, engine):
    compare(zoo, name, engine)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "flags", [{"iter_decode_max_iter": 0}, {"iter_decode_force_max_iter": True}]
)
def test_iteration_counts(zoo, name, flags):
    steps = {each[0]["steps"] for each in compare(zoo, name, **flags)}
    assert steps == {flags.get("iter_decode_max_iter", 3)}


@pytest.mark.parametrize("name", FIXED_LENGTH)
@pytest.mark.parametrize("size", [2, 5])
def test_a_length_beam(zoo, name, size):
    for found in compare(zoo, name, iter_decode_with_beam=size):
        scores = [float(each["score"]) for each in found]
        assert scores == sorted(scores, reverse=True)
        assert len({len(each["tokens"]) for each in found}) == len(found) <= size


def test_unlike_in_fairseq_a_draft_that_stops_early_keeps_no_masks(zoo, run):
    words = ["generate", zoo.data, "--path", zoo.path("cmlm"), "--task", "translation_lev"]
    stock, ours = (in_order(run(*words, stock=stock), "H") for stock in (True, False))
    assert any("<unk>" in line for line in stock)
    assert not any("<unk>" in line for line in ours)
    for their, our in zip(stock, ours, strict=True):
        assert re.fullmatch(re.escape(their).replace("<unk>", r"\S+"), our)


@pytest.mark.parametrize("name", ["insertion", "levenshtein"])
def test_eos_penalty(zoo, name):
    assert texts(compare(zoo, name, iter_decode_eos_penalty=3.0)) != texts(compare(zoo, name))


@pytest.mark.parametrize("name", ["iterative", "cmlm", "insertion"])
def test_ensembles_equal_stock(zoo, name):
    assert texts(compare(zoo, twice(name))) != texts(compare(zoo, name))


def test_a_levenshtein_ensemble_equals_stock_with_its_shared_list_emptied(zoo):
    task, models = load(zoo, twice("levenshtein"))
    ours = decode(task, models, zoo.sample(), **FOUR)
    encode = models[0].forward_encoder
    models[0].forward_encoder = lambda inputs: encode(inputs) | {"encoder_states": []}
    assert_same(ours, decode(task, models, zoo.sample(), generator="stock", **FOUR))


@pytest.mark.parametrize("mode", ["probs", "logprobs"])
@pytest.mark.parametrize("name", ALL)
def test_an_ensemble_leans_to_its_weights(zoo, name, mode):
    task, models = load(zoo, twice(name))
    flags = {**FOUR, "ensemble_mode": mode}
    second = decode(task, models[1:], zoo.sample(), **flags)
    assert texts(decode(task, models, zoo.sample(), **flags)) != texts(second)
    leaning = decode(task, models, zoo.sample(), ensemble_weights=[1e-9, 1], **flags)
    assert_same(leaning, second, tolerance=1e-3)


def test_the_likeliest_lengths(zoo):
    task, (model,) = load(zoo, "cmlm")
    sample = zoo.sample()
    encoding = model.encoder(**sample["net_input"])
    likeliest = model.decoder.forward_length(True, encoding).topk(3).indices.clamp(min=2)
    found = decode(task, [model], sample, iter_decode_with_beam=3, length_beam="likeliest")
    assert [{len(h) for h in each} for each in texts(found)] == list(map(set, likeliest.tolist()))


@pytest.mark.parametrize("name", ["iterative", "insertion", "levenshtein"])
def test_lengths_are_capped_at_the_models_positions(zoo, name):
    task, models = load(zoo, f"{name} --max-target-positions=6 --decoder-learned-pos")
    flags = (
        {"iter_decode_with_beam": 5} if name == "iterative" else {"iter_decode_eos_penalty": 9.0}
    )
    found = decode(task, models, zoo.sample(), **flags)
    assert max(len(tokens) for each in texts(found) for tokens in each) == 6
    for each in (hypothesis for hypotheses in found for hypothesis in hypotheses):
        assert ("finish_reason" in each) == (len(each["tokens"]) == 6)


def test_a_draft_of_the_last_length_class_is_marked_as_cut(zoo):
    task, (model,) = load(zoo, "cmlm")
    model.decoder.forward_length = lambda **_: torch.eye(256)[[255, 9]]
    found = decode(task, [model], zoo.sample(slice(2)), **FOUR)
    assert [best.get("finish_reason") for best, *_ in found] == ["length", None]


@pytest.mark.parametrize("name", [name for name in ALL if name != "nat"])  # it copies padding
def test_a_sentence_does_not_depend_on_its_batch(zoo, name):
    task, models = load(zoo, name)
    alone = [decode(task, models, zoo.sample(slice(n, n + 1)), **FOUR)[0] for n in range(20)]
    assert_same(decode(task, models, zoo.sample(), **FOUR), alone)


@pytest.mark.parametrize("name", ["cmlm", "levenshtein"])
def test_retained_dropout_varies_the_output(zoo, name):
    task, models = zoo.load(name)
    models[0].make_generation_fast_(retain_dropout=True)
    torch.manual_seed(0)
    first, second = (texts(decode(task, models, zoo.sample(), **FOUR)) for _ in range(2))
    assert first != second


def test_alignments_come_from_the_last_layers_attention(zoo):
    task, (model,) = zoo.load("cmlm")
    sample = zoo.sample(slice(1))
    ((found,),) = decode(task, [model], sample, print_alignment="hard")
    encoding = model.encoder(**sample["net_input"])
    attention = model.decoder.extract_features(found["tokens"][None], encoding)[1]["attn"][0]
    torch.testing.assert_close(found["hypo_attn"], attention)
    words = attention[found["tokens"] > 2, :-1].argmax(1).tolist()
    assert found["alignment"] == [(source, target) for target, source in enumerate(words)]


@pytest.mark.parametrize("name", ["iterative", "cmlm", "insertion", "levenshtein"])
def test_a_nan_sentence_is_named_and_the_rest_are_decoded(zoo, caplog, name):
    task, models = load(zoo, name)
    expected = decode(task, models, zoo.sample(), **FOUR)
    poison = torch.tensor([torch.nan] + [0] * 19).unsqueeze(1)
    models[0].encoder.layers[0].register_forward_hook(lambda _, inputs, output: output + poison)
    found = decode(task, models, zoo.sample(), **FOUR)
    assert "sentence 0: the model gave NaN, so it is left empty" in caplog.messages
    assert_same(found[1:], expected[1:])


def test_sources_are_projected_once_and_only_masks_reach_the_output_layer(zoo, monkeypatch):
    task, (model,) = load(zoo, "cmlm")
    generator = build(task, [model], iter_decode_with_beam=3, retain_iter_history=True, **FOUR)
    projections, outputs, masks = [], [], []
    source_keys = model.decoder.layers[0].encoder_attn.k_proj
    word_logits = decoder.ParallelDecoder.word_logits
    step = generator.refiner.step
    monkeypatch.setattr(generator, "_members", lambda: [(model, True)])
    source_keys.register_forward_hook(lambda _, inputs, output: projections.append(len(output)))
    monkeypatch.setattr(
        decoder.ParallelDecoder,
        "word_logits",
        lambda member, rows: outputs.append(len(rows)) or word_logits(member, rows),
    )
    monkeypatch.setattr(
        generator.refiner,
        "step",
        lambda *args: masks.append(int(args[1].tokens.eq(3).sum())) or step(*args),
    )
    generator.generate([model], zoo.sample())
    assert projections == [20]
    assert len(masks) == 4
    assert sum(outputs) == sum(masks)


@pytest.mark.parametrize("name", ALL)
@torch.no_grad()
def test_the_device_is_read_once_an_iteration(zoo, monkeypatch, name):
    """On `meta` tensors, which have no values: only `fetch`, replayed from a real run, can read."""
    task, (model,) = load(zoo, name)
    net_input = zoo.sample()["net_input"]
    generator = build(task, [model], **FOUR)
    encoding = model.encoder(**net_input)

    def run(device):
        moved = {key: [each.to(device) for each in value] for key, value in encoding.items()}
        members = [decoder.ParallelDecoder(model.to(device), moved, is_fast=True)]
        models = ensemble.ParallelEnsemble(members, [1], True)
        return loop.refine(
            generator.refiner(models, generator._settings(), net_input["src_lengths"])
        )

    fetched = []
    monkeypatch.setattr(ensemble.ParallelEnsemble, "fetch", lambda _, *xs: fetched.append(xs) or xs)
    iterations = max(each.iteration for each in run("cpu")) + 1
    assert len(fetched) <= 1 + iterations  # one more to start
    monkeypatch.setattr(ensemble.ParallelEnsemble, "fetch", lambda *_: fetched.pop(0))
    run("meta")
    assert not fetched
