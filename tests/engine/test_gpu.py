"""Graphs, kernels and streams, on a real GPU if there is one, and otherwise on the imitated one."""

import pytest
import torch
from fairseq.utils import move_to_cuda
from zoo import assert_same, build, decode, schedulers_of

from fairseq_plugin import kernels
from fairseq_plugin.engine.streams import lease_streams

pytestmark = pytest.mark.gpu
KEYS = ("score", "positional_scores", "attention")
EVERY_RULE = {"unkpen": 0.5, "min_len": 2, "no_repeat_ngram_size": 2, "temperature": 0.9}
EVERY_RULE |= {"max_len_a": 1.0, "max_len_b": 3, "beam": 3, "lm_weight": 0.3}


def on_gpu(zoo, names, dtype=torch.float32):
    task, models = zoo.load(names)
    return task, [model.to("cuda", dtype) for model in models]


def batch_of(model):
    return schedulers_of(model)[-1].shared


@pytest.mark.parametrize("names", ["postnorm", "odd", "prenorm:bart"])
def test_graphs_equal_stock_batch_after_batch(zoo, replays, names):
    task, models = on_gpu(zoo, names)
    for part in (slice(20), slice(3, 8), slice(19, 20), slice(20)):
        sample = move_to_cuda(zoo.sample(part))
        stock = decode(task, models, sample, generator="stock")
        replays.clear()
        assert_same(decode(task, models, sample), stock, KEYS)
    assert replays
    assert "triton" in kernels.for_device(sample["id"].device, torch.float32).__name__


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ("postnorm:prenorm", {"repetition_penalty": 1.3}),
        ("postnorm:prenorm", {"no_cuda_graph": True, "ensemble_mode": "logprobs"}),
        ("postnorm:prenorm", {"engine": "generic"}),
        ("lstm:postnorm", {}),
    ],
)
def test_every_rule_gives_what_a_cpu_gives(zoo, replays, names, flags):
    uses_graphs = "repetition_penalty" in flags
    flags = {**flags, **EVERY_RULE, "lm_path": zoo.path("lm")}
    prefix = torch.tensor([[5, 6], [7, 1], [1, 1], [3, 2]]).repeat(5, 1)
    expected = decode(*zoo.load(names), zoo.sample(), prefix, **flags)
    with torch.backends.cudnn.flags(allow_tf32=False):
        found = decode(*on_gpu(zoo, names), move_to_cuda(zoo.sample()), prefix.cuda(), **flags)
    assert_same(found, expected, tolerance=1e-3)
    assert bool(replays) == uses_graphs


@pytest.mark.parametrize(
    "flags",
    [
        {"diverse_beam_groups": 2, "beam": 4},
        {"diversity_rate": 0.5},
        {"sampling": True, "sampling_epsilon": 0.05},
    ],
    ids=str,
)
def test_other_selectors_run_in_a_graph(zoo, replays, flags):
    task, models = zoo.load("postnorm")
    torch.manual_seed(0)
    expected = decode(task, models, zoo.sample(slice(6)), **flags)
    torch.manual_seed(0)
    found = decode(task, [models[0].cuda()], move_to_cuda(zoo.sample(slice(6))), **flags)
    assert_same(found, expected, tolerance=1e-3)
    assert replays


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_half_precision_scores_stay_near_fp32(zoo, dtype, tolerance):
    prefix, flags = torch.arange(4, 10).expand(20, -1), {"max_len_b": 6, "beam": 1}
    exact = decode(*zoo.load("prenorm"), zoo.sample(), prefix, **flags)
    task, models = on_gpu(zoo, "prenorm", dtype)
    found = decode(task, models, move_to_cuda(zoo.sample()), prefix.cuda(), **flags)
    assert_same(found, exact, tolerance=tolerance)


@pytest.mark.parametrize("name", ["beam", "stock"])
def test_the_model_may_move_to_the_gpu_after_the_generator_is_built(zoo, name):
    task, models = zoo.load("postnorm")
    generator = build(task, models, generator=name, lm_path=zoo.path("lm"), lm_weight=0.5)
    expected = generator.generate(models, zoo.sample(slice(4)))
    models[0].cuda()
    found = generator.generate(models, move_to_cuda(zoo.sample(slice(4))))
    assert_same(
        [[{key: each[key].cpu() for key in (*KEYS, "tokens")} for each in row] for row in found],
        expected,
    )


def test_a_graph_captured_without_a_prefix_serves_a_batch_with_one(zoo):
    task, models = on_gpu(zoo, "postnorm")
    prefix, pair = torch.full((8, 3), 5).cuda(), move_to_cuda(zoo.sample(slice(2)))
    decode(task, models, move_to_cuda(zoo.sample(slice(8))), prefix)
    decode(task, models, pair)
    assert 8 in batch_of(models[0]).runner.graphs
    found = decode(task, models, pair, prefix[:2])
    assert_same(found, decode(task, models, pair, prefix[:2], generator="stock"))


def test_nan_does_not_outlive_its_sentence_in_the_buffers(zoo, caplog):
    task, models = on_gpu(zoo, "postnorm")
    models[0].encoder.embed_tokens.weight.data[0] = torch.nan
    clean, poisoned = move_to_cuda(zoo.sample(slice(16, 20))), zoo.sample(slice(4))
    poisoned["net_input"]["src_tokens"][1, -2] = 0
    decode(task, models, move_to_cuda(poisoned))
    assert_same(decode(task, models, clean), decode(task, models, clean, generator="stock"), KEYS)
    assert [line for line in caplog.messages if "NaN" in line] == [
        "sentence 1: the model gave NaN, so it is left empty"
    ]


def test_replays_stop_two_steps_after_the_end(zoo, replays):
    task, models = on_gpu(zoo, "postnorm")
    prefix = torch.tensor([[5, 6, 7, 2]]).cuda()
    decode(task, models, move_to_cuda(zoo.sample(slice(1))), prefix, max_len_b=50, beam=1)
    assert len(replays) == 5  # step 0 is launched, and then come 1, 2, 3 and two late ones


def test_calls_that_alternate_between_settings_and_shapes_keep_their_graphs(zoo):
    task, models = on_gpu(zoo, "postnorm")
    samples = [zoo.sample(slice(4)), {"net_input": {"src_tokens": torch.full((1, 70), 5)}}]

    def graphs_of_a_round():
        for beam in (2, 3):
            for sample in samples:
                decode(task, models, move_to_cuda(sample), max_len_b=4, beam=beam)
        return [dict(each.shared.runner.graphs) for each in schedulers_of(models[0])]

    graphs_of_a_round()  # the buffers grow in this one
    settled = graphs_of_a_round()
    assert all(settled)
    assert graphs_of_a_round() == settled


def test_destroying_one_models_graphs_leaves_anothers_whole(zoo):
    sample, kept = move_to_cuda(zoo.sample(slice(2))), on_gpu(zoo, "postnorm")
    expected, other = decode(*kept, sample), on_gpu(zoo, "prenorm")
    for _ in range(30):  # the next of torch's pool are now the streams that `kept` has
        torch.cuda.Stream(priority=-1)
    decode(*other, sample)
    schedulers_of(other[1][0])[0].shared = None
    assert_same(decode(*kept, sample), expected)


def test_with_no_stream_left_there_are_no_graphs(zoo, gpu, replays, caplog):
    held = list(iter(lambda: lease_streams(gpu, 1), []))
    assert len({stream.cuda_stream for (stream,) in held}) == len(held) <= 32
    found = decode(*on_gpu(zoo, "postnorm"), move_to_cuda(zoo.sample(slice(2))))
    assert_same(found, decode(*zoo.load("postnorm"), zoo.sample(slice(2))))
    assert not replays
    assert "too many models hold CUDA streams" in caplog.text


@pytest.mark.parametrize("name", ["nat", "cmlm", "crf", "insertion", "levenshtein"])
def test_refinement_gives_what_a_cpu_gives(zoo, name):
    flags = {"iter_decode_max_iter": 3, "print_alignment": "hard"}
    if name == "cmlm":
        name = "cmlm:postnorm"
        flags |= {"iter_decode_with_beam": 3, "iter_decode_with_external_reranker": True}
    expected = decode(*zoo.load(name), zoo.sample(), **flags)
    found = decode(*on_gpu(zoo, name), move_to_cuda(zoo.sample()), **flags)
    assert_same(found, expected, tolerance=1e-3)
