"""What only the imitated GPU can show: its waits, its memory limit, and failed captures."""

import threading
import weakref
from unittest import mock

import pytest
import torch
from fairseq.utils import move_to_cuda
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import assert_same, decode, schedulers_of

from fairseq_plugin import kernels
from fairseq_plugin.engine.fast.model import fast_model
from fairseq_plugin.engine.streams import lease_streams
from fairseq_plugin.kernels import tensor_cores
from fairseq_plugin.kernels.linear import Linear
from fairseq_plugin.search import cache
from fairseq_plugin.search.step import Search

KEYS = ("score", "positional_scores", "attention")


@pytest.fixture
def on_gpu(zoo, imitated_gpu):
    def load(names, device="cuda"):
        task, models = zoo.load(names)
        return task, [model.to(device) for model in models]

    return load


def test_while_sentences_run_the_host_waits_only_for_earlier_steps(zoo, on_gpu, imitated_gpu):
    loaded, sample = on_gpu("postnorm"), move_to_cuda(zoo.sample())
    decode(*loaded, sample)
    imitated_gpu.waits.clear()
    decode(*loaded, sample)
    inside = [place for place in imitated_gpu.waits if ".engine." in place or ".search." in place]
    # Before the search starts, a stranger's weights are compared and the sample's ids are read.
    modules = [place.partition(":")[0].removeprefix("fairseq_plugin.engine.") for place in inside]
    assert {*modules} == {"fast.model", "samples"}


@pytest.mark.parametrize("when", ["warm-up", "capture"])
def test_running_out_of_memory_keeps_the_graphs(
    zoo, on_gpu, imitated_gpu, monkeypatch, caplog, when
):
    expected, step = decode(*zoo.load("postnorm:prenorm"), zoo.sample()), Search.step

    def step_in_little_memory(search, beam, extent):
        step(search, beam, extent)
        if len(beam.slots) > 10 and torch.cuda.is_current_stream_capturing() == (when == "capture"):
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Search, "step", step_in_little_memory)
    assert_same(decode(*on_gpu("postnorm:prenorm"), move_to_cuda(zoo.sample())), expected, KEYS)
    assert imitated_gpu.replays > 10
    assert "without CUDA graphs" not in caplog.text


def test_a_batch_is_decoded_in_the_memory_that_one_sentence_needs(zoo, on_gpu, imitated_gpu):
    loaded, memory = on_gpu("postnorm"), imitated_gpu.memory
    sample = move_to_cuda(zoo.sample(slice(8)))
    expected = decode(*zoo.load("postnorm"), zoo.sample(slice(8)), beam=20)
    fast_model(loaded[1][0])
    memory.reset_peak()  # the trial of the tensor cores takes more than this tiny model
    decode(*loaded, move_to_cuda(zoo.sample(slice(1))), beam=20)
    memory.limit = memory.peak * 1.2
    assert_same(decode(*loaded, sample, beam=20), expected)
    assert schedulers_of(loaded[1][0])[-1].shared.capacity.slots < 8


def test_the_cache_is_not_reserved_for_the_length_limit(zoo, on_gpu, imitated_gpu):
    def cache_bytes(limit):
        task, models = on_gpu("postnorm")
        ends = torch.tensor([[5, 2]] * 20).cuda()
        decode(task, models, move_to_cuda(zoo.sample()), ends, max_len_b=limit)
        pool = schedulers_of(models[0])[-1].shared.search.cache.target
        return sum(table.rows.nbytes for table, is_small in pool.tables if not is_small)

    assert cache_bytes(1000) == cache_bytes(20)


def test_longer_sentences_mostly_fit_the_same_graphs(zoo, on_gpu, imitated_gpu):
    loaded = on_gpu("postnorm")
    for limit in (130, 200, 250):
        ends = torch.tensor([[5, 2]]).cuda()
        decode(*loaded, move_to_cuda(zoo.sample(slice(1))), ends, max_len_b=limit)
    assert imitated_gpu.captures == 1


def test_a_growing_cache_keeps_its_graphs(zoo, on_gpu, imitated_gpu, monkeypatch):
    monkeypatch.setattr(cache, "FIRST_POSITIONS", 1)
    monkeypatch.setattr(cache, "FEWEST_CACHE_SLOTS", 1)
    grow, captures = cache.PagePool._grow, []
    monkeypatch.setattr(
        cache.PagePool, "_grow", lambda *args: captures.append(imitated_gpu.captures) or grow(*args)
    )
    flags, sample = (
        {"min_len": 20, "max_len_b": 20, "no_repeat_ngram_size": 3},
        zoo.sample(slice(4)),
    )
    expected = decode(*zoo.load("postnorm"), sample, **flags)
    captures.clear()
    assert_same(decode(*on_gpu("postnorm"), move_to_cuda(sample), **flags), expected, KEYS)
    assert captures.count(1) >= 2
    assert imitated_gpu.captures == 1


@pytest.mark.parametrize(
    ("name", "fault", "keeps_graphs"),
    [
        ("top_k", "is wrong", True),
        ("write_rows", "does not compile", True),
        ("split_linear", "fails later", True),
        ("attend_to_source", "fails later", False),
    ],
)
def test_a_run_goes_on_without_a_kernel_that_fails(
    zoo, on_gpu, imitated_gpu, monkeypatch, caplog, name, fault, keeps_graphs
):
    from fairseq_plugin.kernels import in_triton

    kernel, calls = getattr(in_triton, name), []

    def faulty(*args):
        calls.append(name)
        if fault == "is wrong":
            return [each.flip(1) for each in kernel(*args)]
        if fault == "fails later" and len(calls) < 3:
            return kernel(*args)
        raise RuntimeError("at 3:4:\nout of resources")

    monkeypatch.setattr(in_triton, name, faulty)
    expected, loaded = decode(*zoo.load("postnorm"), zoo.sample(slice(4))), on_gpu("postnorm")
    assert_same(decode(*loaded, move_to_cuda(zoo.sample(slice(4)))), expected, KEYS)
    (said,) = [line for line in caplog.messages if "going on without" in line]
    assert name in said
    assert "\n" not in said
    assert bool(imitated_gpu.replays) == keeps_graphs


def test_where_triton_does_not_work_one_line_says_so(zoo, on_gpu, monkeypatch, caplog):
    from fairseq_plugin.kernels import in_triton

    for name in in_triton.__all__:
        monkeypatch.setattr(in_triton, name, mock.Mock(side_effect=RuntimeError("no C compiler")))
    expected = decode(*zoo.load("postnorm"), zoo.sample(slice(2)))
    assert_same(decode(*on_gpu("postnorm"), move_to_cuda(zoo.sample(slice(2)))), expected)
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == [
        "decoding without Triton kernels or CUDA graphs: RuntimeError: no C compiler"
    ]


@pytest.mark.parametrize("verdict", ["on tensor cores", "less exact"])
def test_tensor_cores_take_fp32_only_if_they_are_as_exact(
    zoo, on_gpu, monkeypatch, caplog, verdict
):
    from fairseq_plugin.kernels import in_triton

    product = in_triton.split_linear
    if verdict == "less exact":
        monkeypatch.setattr(in_triton, "split_linear", lambda *args: product(*args) * (1 - 1e-5))
    expected, loaded = decode(*zoo.load("postnorm"), zoo.sample(slice(2))), on_gpu("postnorm")
    assert_same(decode(*loaded, move_to_cuda(zoo.sample(slice(2)))), expected, KEYS)
    (said,) = [line for line in caplog.messages if line.startswith("fp32 products")]
    assert verdict in said
    is_split = fast_model(loaded[1][0]).weights.vocabulary_projection.split is not None
    assert is_split == (verdict == "on tensor cores")


def test_a_failed_capture_falls_back_to_launching_each_step(zoo, on_gpu, monkeypatch, caplog):
    end = torch.cuda.CUDAGraph.capture_end

    def fail_at_the_end(graph):
        end(graph)
        raise RuntimeError("the capture was invalidated")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", fail_at_the_end)
    expected, loaded = decode(*zoo.load("postnorm"), zoo.sample(slice(6))), on_gpu("postnorm")
    for _ in range(2):
        assert_same(decode(*loaded, move_to_cuda(zoo.sample(slice(6)))), expected)
    assert sum("without CUDA graphs" in line for line in caplog.messages) == 1


def test_other_graphs_outlast_a_voided_capture(zoo, on_gpu, imitated_gpu, monkeypatch, caplog):
    sample, kept, step = move_to_cuda(zoo.sample(slice(2))), on_gpu("postnorm"), Search.step
    expected = decode(*kept, sample)
    with monkeypatch.context() as patch:
        patch.setattr(Search, "step", lambda *args: step(*args) or args[1].steps[0].item())
        decode(*on_gpu("prenorm"), sample)
    assert "capture failed" in caplog.text
    captures = imitated_gpu.captures
    assert_same(decode(*kept, sample), expected)
    assert imitated_gpu.captures == captures


def test_one_model_does_not_replay_while_another_captures(zoo, on_gpu, monkeypatch):
    sample, kept, step = move_to_cuda(zoo.sample(slice(2))), on_gpu("postnorm"), Search.step
    expected, found = decode(*kept, sample), []
    other = threading.Thread(target=lambda: found.append(decode(*kept, sample)))

    def step_beside_the_other(search, beam, extent):
        step(search, beam, extent)
        if torch.cuda.is_current_stream_capturing() and other.ident is None:
            other.start()
            other.join(0.5)  # It has to wait for the end of this capture.

    monkeypatch.setattr(Search, "step", step_beside_the_other)
    decode(*on_gpu("prenorm"), sample)
    other.join()
    assert_same(*found, expected)


def test_a_lease_ends_with_its_stream_and_takes_no_weak_reference_to_it(imitated_gpu):
    device = torch.device("cuda", 0)
    streams = [stream for (stream,) in iter(lambda: lease_streams(device, 1), [])]
    assert not any(map(weakref.getweakrefcount, streams))
    freed = streams.pop().cuda_stream
    assert lease_streams(device, 1)[0].cuda_stream == freed


def test_splitting_an_output_layer_takes_little_more_than_its_size(imitated_gpu, monkeypatch):
    monkeypatch.setattr(tensor_cores, "SPLIT_AT_ONCE", 64 * 64)
    weight, bias, inputs = torch.randn(1000, 64), torch.randn(1024), torch.randn(3, 64)
    on_card, memory = (weight.cuda(), bias.cuda()), imitated_gpu.memory
    assert tensor_cores.are_better(on_card[0].device)
    memory.limit = memory.live + 1.25 * weight.nbytes
    found = Linear(*on_card)(inputs.cuda()).cpu()
    torch.testing.assert_close(found, functional.pad(inputs @ weight.T, (0, 24)) + bias)


def test_a_shared_output_layer_is_written_before_any_stream_may_read_it(on_gpu, imitated_gpu):
    weights = fast_model(on_gpu("postnorm")[1][0].half()).weights
    imitated_gpu.waits.clear()
    assert weights.vocabulary_projection.weight.is_cuda
    assert imitated_gpu.waits.total() == 1


def test_a_model_on_the_second_device(zoo, on_gpu, imitated_gpu):
    sample = zoo.sample(slice(4))
    expected = decode(*zoo.load("postnorm:prenorm"), sample)
    found = decode(*on_gpu("postnorm:prenorm", "cuda:1"), move_to_cuda(sample, "cuda:1"))
    assert_same(found, expected)
    assert imitated_gpu.replays
    assert not imitated_gpu.memories[0].peak


@pytest.mark.interpreted
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ("prenorm", {"max_len_b": 4}),
        ("postnorm:postnorm", {"sampling": True, "sampling_topp": 0.8, "no_cuda_graph": True}),
    ],
)
def test_a_whole_search_on_tritons_own_kernels(
    zoo, on_gpu, imitated_gpu, monkeypatch, names, flags
):
    monkeypatch.setattr(tensor_cores, "_objection", lambda *_: "take long in the interpreter")
    flags, sample = {"beam": 2, "max_len_b": 2, **flags}, zoo.sample(slice(0, 20, 10))
    found = []
    for (task, models), own in [(zoo.load(names), sample), (on_gpu(names), move_to_cuda(sample))]:
        torch.manual_seed(0)
        found.append(decode(task, models, own, **flags))
    assert_same(*found, KEYS)
    assert bool(imitated_gpu.replays) != ("no_cuda_graph" in flags)
    assert not kernels.for_device(torch.device("cuda", 0), torch.float32).failed


@pytest.mark.parametrize(
    ("name", "engine"), [("bart", "fast"), ("bart", "generic"), ("cmlm", "fast")]
)
def test_cudnn_never_gets_to_plan_an_attention(zoo, on_gpu, monkeypatch, name, engine):
    attend, allowed = functional.scaled_dot_product_attention, []
    torch.backends.cuda.enable_cudnn_sdp(True)  # it starts off in torch 2.4

    def watch(*arguments, **keywords):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watch)
    decode(*on_gpu(name), move_to_cuda(zoo.sample(slice(2))), engine=engine, max_len_b=2)
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_no_step_uses_take_which_apples_mps_lacks(zoo):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation.overloadpacket.__name__)
            return operation(*args, **kwargs or {})

    operations, loaded = set(), zoo.load("lstm:postnorm")
    sample = {**zoo.sample(slice(1)), "records": [{"avoid": ["w1 w2"]}]}
    with Watch():
        decode(*loaded, sample, no_repeat_ngram_size=2, max_len_b=4)
    assert {"index", "searchsorted"} <= operations
    assert "take" not in operations
