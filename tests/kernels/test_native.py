"""The native CPU kernels, each against its definition in PyTorch."""

import ctypes
import functools
import mmap
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fairseq_plugin.engine.fast.weights import FeedForward, SelfAttention, SourceAttention
from fairseq_plugin.errors import UsageError
from fairseq_plugin.kernels import Norm, native
from fairseq_plugin.kernels.linear import Linear
from fairseq_plugin.kernels.native import library, matrix, sources

CAN_BUILD = (
    sysconfig.get_platform() == "linux-x86_64"
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and shutil.which("c++")
)
pytestmark = pytest.mark.skipif(not CAN_BUILD, reason="needs Linux, AVX2 and a C++ compiler")
FORMATS = ("fp32", "fp16", "int16", "int8")


@pytest.fixture(autouse=True)
def native_route():
    assert native.is_available(), "run `python hatch_build.py`"
    torch.manual_seed(0)
    yield
    torch.set_num_threads(1)


def on_any_threads(compute):
    """The result, which has to be the same to the bit on one, two and three threads."""
    results = []
    for threads, whose in [(1, nullcontext), (2, native.own_threads), (3, nullcontext)]:
        torch.set_num_threads(threads)
        with whose():
            results.append(compute())
        torch.set_num_threads(1)
        assert_close(results[-1], results[0], rtol=0, atol=0, equal_nan=True)
    return results[0]


def packed(weight, bias, activation, storage):
    if storage == "fp16":
        weight.copy_(weight.half())
    product = Linear(weight, bias, activation, storage if "int" in storage else "best")
    assert product.native.format == storage
    return product


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("activation", [None, functional.relu, functional.gelu, torch.tanh])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 3), (20, 24), (333, 203)])
def test_product(storage, activation, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
    rows = torch.randn(401, inputs)
    found = on_any_threads(lambda: packed(weight, bias, activation, storage)(rows))
    expected = (activation or torch.clone)(functional.linear(rows, weight, bias))
    assert_close(found, expected, rtol=0, atol={"int8": 0.1, "int16": 1e-3}.get(storage, 1e-5))
    if activation is not torch.tanh:
        product = packed(weight, bias, activation, storage)
        for count in (0, 1, 2, 3, 4, 5, 6, 7, 25, 70):
            assert torch.equal(product(rows[9 : 9 + count]), found[9 : 9 + count])


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("activation", [None, functional.relu, functional.gelu])
def test_nan_fills_its_row_and_no_other(storage, activation):
    rows = torch.randn(3, 20)
    rows[1, 17] = torch.nan
    found = packed(torch.randn(24, 20), None, activation, storage)(rows)
    assert found[1].isnan().all()
    assert found[::2].isfinite().all()


@pytest.mark.parametrize("storage", FORMATS)
def test_padding_of_a_vocabulary(storage):
    weight, bias = torch.randn(24, 20), torch.randn(24)
    weight[20:], bias[20:] = 0, -torch.inf
    found = packed(weight, bias, None, storage)(torch.stack([torch.randn(20), torch.zeros(20)]))
    assert found[:, 20:].isneginf().all()
    assert torch.equal(found[1], bias)


def test_one_inexact_weight_keeps_fp32_and_one_nan_spoils_its_output():
    weight = torch.ones(3, 7)
    weight[2, 6] += 2**-11
    assert native.Matrix(weight).format == "fp32"
    weight[2, 6] = torch.nan
    found = native.Matrix(weight, precision="int8")(torch.ones(1, 7))
    assert found.isnan().tolist() == [[False, False, True]]


def test_a_python_whose_mmap_has_no_name_for_huge_pages(monkeypatch):
    assert getattr(mmap, "MADV_HUGEPAGE", matrix.MADV_HUGEPAGE) == matrix.MADV_HUGEPAGE
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    monkeypatch.setattr(matrix, "_arena", matrix.Arena())
    assert native.Matrix(torch.eye(2))(torch.ones(1, 2)).tolist() == [[1, 1]]


def test_int8_does_not_saturate():
    signs = torch.tensor([[1.0], [-1.0]])
    patterns = [torch.ones(64), *(torch.rand(200, 64) < torch.rand(200, 1)).float()]
    weight = torch.cat([signs * pattern for pattern in patterns])
    rows = torch.cat([signs.expand(2, 64), weight[:40]])
    assert_close(native.Matrix(weight, precision="int8")(rows), rows @ weight.T, rtol=0.02, atol=0)


@pytest.mark.parametrize("storage", ["int16", "int8"])
def test_no_sum_of_integers_overflows(storage):
    """A vector times itself is the largest sum that its scale allows, whatever its sparsity."""
    kept = torch.rand(600, 96) < torch.rand(600, 1) ** 2
    vectors = torch.cat([torch.randn(600, 96) * kept, torch.randn(600, 96).sign() * kept])
    vectors = functional.normalize(torch.cat([vectors, vectors.abs(), -vectors.abs()]))
    for some in vectors.split(200):
        assert_close(native.Matrix(some, precision=storage)(some), some @ some.T, rtol=0, atol=0.03)


def test_int8_is_within_one_and_a_half_percent():
    weight, rows = torch.randn(64, 512) * torch.rand(64, 1), torch.randn(64, 512)
    ratios = native.Matrix(weight, precision="int8")(rows).sub(rows @ weight.T) / weight.norm(dim=1)
    assert ratios.square().mean().sqrt() < 0.015


def test_routes(monkeypatch):
    weight, bias, rows = torch.randn(512, 256), torch.randn(512), torch.randn(2, 256)
    portable = Linear(weight, bias, functional.relu, "portable")
    assert (portable.is_packed, portable.weight is weight, portable.bias is bias) == (0, 1, 1)
    assert torch.equal(portable(rows), functional.linear(rows, weight, bias).relu())
    with pytest.raises(UsageError, match="fp32 on a CPU"):
        Linear(weight.bfloat16(), None, None, "int8")
    monkeypatch.setattr(native, "is_available", lambda: False)
    with pytest.raises(UsageError, match="compiler"):
        Linear(weight, None, None, "int8")


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(17, 3), (333, 203)])
@pytest.mark.parametrize("vectors", [library.AVX512, library.VNNI])
def test_avx512_gives_the_bits_of_avx2(vectors, storage, outputs, inputs):
    product = packed(torch.randn(outputs, inputs), torch.randn(outputs), functional.gelu, storage)
    batches = [torch.randn(count, inputs) for count in (1, 2, 3, 4, 5, 6, 25, 200)]
    try:
        library.call("limit_vectors", library.AVX2)
        expected = list(map(product, batches))
        library.call("limit_vectors", vectors)
        assert_close(list(map(product, batches)), expected, rtol=0, atol=0)
    finally:
        library.call("limit_vectors", library.VNNI)


def test_a_build_of_other_sources_has_another_name(tmp_path):
    copy = Path(shutil.copytree(sources.FOLDER, tmp_path / "native"))
    library_path = runpy.run_path(copy / "sources.py")["library_path"]
    assert library_path().exists()
    (copy / "simd.h").write_text("")
    assert not library_path().exists()


def test_a_failed_build_is_named_when_the_kernels_are_first_wanted(tmp_path, monkeypatch, caplog):
    root = Path(sources.__file__).parents[3]
    folder = tmp_path / sources.FOLDER.relative_to(root)
    shutil.copytree(sources.FOLDER, folder, ignore=shutil.ignore_patterns("*.so"))
    hook = shutil.copy(root / "hatch_build.py", tmp_path)
    environment = os.environ | {"CXX": "sh -c 'echo x.cpp: error: no AVX2 >&2; false'"}
    assert subprocess.run([sys.executable, hook], env=environment, capture_output=True).returncode
    monkeypatch.setattr(library, "FAILURE", folder / sources.FAILURE.name)
    monkeypatch.setattr(library, "library_path", lambda: folder / "none.so")
    assert library._loaded.__wrapped__() is None
    (warning,) = caplog.records
    assert warning.levelname == "WARNING"
    assert "(x.cpp: error: no AVX2): install g++" in warning.getMessage()


@pytest.mark.parametrize("layout", library.Layout.__subclasses__())
def test_a_ctypes_struct_has_the_size_of_the_one_that_it_mirrors(layout):
    name = layout.__name__.removesuffix("Layout")
    size = library.Index.in_dll(ctypes.CDLL(sources.library_path()), f"size_of_{name}")
    assert ctypes.sizeof(layout) == size.value


def test_the_threads_are_torchs_own():
    rows = torch.randn(500, 500)
    torch.set_num_threads(3)
    rows.sin()
    threads = set(Path("/proc/self/task").iterdir())
    native.Matrix(rows)(rows)
    assert set(Path("/proc/self/task").iterdir()) <= threads


class Model:
    """Two layers of random blocks, as a native stack and by their definition."""

    def __init__(self, width, heads, is_pre_norm, has_source, route="best"):
        def product(outputs, inputs, activation=None):
            weight = torch.randn(outputs, inputs) / inputs**0.5
            return Linear(weight, torch.randn(outputs), activation, route)

        def norm():
            return Norm(torch.rand(width) + 0.5, torch.randn(width), 1e-3)

        self.blocks = []
        for activation in (functional.relu, functional.gelu):
            layer = [SelfAttention(product(3 * width, width), product(width, width))]
            if has_source:
                layer.append(SourceAttention(product(width, width), None, product(width, width)))
            inner = 3 * width  # as wide as queries, keys and values
            layer.append(FeedForward(product(inner, width, activation), product(width, inner)))
            self.blocks += [(block, norm()) for block in layer]
        if is_pre_norm and not has_source:
            self.blocks[-1] = (self.blocks[-1][0], None)
        self.first_norm = norm() if is_pre_norm else None
        self.width, self.heads, self.is_pre_norm = width, heads, is_pre_norm
        self.stack = native.Stack(self.blocks, self.first_norm, is_pre_norm, heads)

    def __call__(self, residual, attend):
        def normed(rows, norm):
            return functional.layer_norm(rows, [self.width], *norm) if norm else rows

        hidden = normed(residual, self.first_norm)
        for index, (block, norm) in enumerate(self.blocks):
            hidden = block.input(hidden)
            hidden = hidden if isinstance(block, FeedForward) else attend(index, hidden)
            total = residual + block.output(hidden)
            hidden = normed(total, norm)
            residual = total if self.is_pre_norm else hidden
        return hidden

    def attention(self, queries, memory, bias=0):
        queries = queries.unflatten(1, (self.heads, -1))
        keys, values = memory.unflatten(1, (2, self.heads, -1)).unbind(1)
        scores = torch.einsum("qhd,thd->qth", queries, keys) / keys.size(2) ** 0.5
        weights = (scores + bias).softmax(1)
        return torch.einsum("qth,thd->qhd", weights, values).flatten(1), weights.mean(2)

    def step(self, beam=4):
        """Arguments of `decode`. Whatever must not be read is NaN, or far out of range."""
        steps, lengths = torch.tensor([0, 7, 18]), torch.tensor([1, 37, 8])
        cache_slots = (100 + torch.randperm(6 * beam)).view(3, -1)[:, :beam]
        indirection = torch.randint(100, (3, beam + 1, 25))[:, :beam, :20]
        for sentence, step in enumerate(steps):
            indirection[sentence, :, step], indirection[sentence, :, step + 1 :] = (
                cache_slots[sentence],
                10**9,
            )

        def memories(kind, real):
            rows = [i for i, (block, _) in enumerate(self.blocks) if isinstance(block, kind)]
            blank = torch.full((100 + 6 * beam, 2 * self.width), torch.nan)
            return {
                i: blank.index_put([real], torch.randn(len(real), 2 * self.width)) for i in rows
            }

        real_sources = torch.tensor([60, *range(2, 39), *range(50, 58)])
        source_rows = torch.nn.utils.rnn.pad_sequence(
            real_sources[torch.randperm(46)].split(lengths.tolist()), True, 10**9
        )
        return {
            "hidden": torch.randn(3 * beam, self.width),
            "past": memories(SelfAttention, torch.arange(100)),
            **{"cache_slots": cache_slots, "indirection": indirection, "steps": steps},
            "source": memories(SourceAttention, real_sources),
            **{"source_rows": source_rows, "source_lengths": lengths},
        }


SHAPES = [(20, 4), (24, 2), (192, 3)]


@pytest.mark.parametrize(("width", "heads"), SHAPES)
@pytest.mark.parametrize("is_pre_norm", [False, True])
@pytest.mark.parametrize(("has_source", "has_bias", "beam"), [(1, 0, 5), (1, 1, 8), (0, 1, 1)])
def test_decode(width, heads, is_pre_norm, has_source, has_bias, beam):
    model = Model(width, heads, is_pre_norm, has_source)
    step, bias = model.step(beam), torch.randn(22, heads) * has_bias
    past = {block: memory.clone() for block, memory in step["past"].items()}
    attention = torch.zeros(3, beam, 37) if has_source else None

    def attend(block, projected):
        if block in past:
            past[block][step["cache_slots"].flatten()] = projected[:, width:]
        mixed = []
        for row, query in enumerate(projected[:, None, :width]):
            b, k = divmod(row, beam)
            if block in past:
                cache_slots = step["indirection"][b, k, : step["steps"][b] + 1]
                value, _ = model.attention(
                    query, past[block][cache_slots], bias[: len(cache_slots)].flip(0)
                )
            else:
                length = step["source_lengths"][b]
                memory = step["source"][block][step["source_rows"][b, :length]]
                value, attention[b, k, :length] = model.attention(query, memory)
            mixed.append(value)
        return torch.cat(mixed)

    expected = model(step["hidden"], attend)
    extras = {"distance_bias": bias if has_bias else None, "wants_attention": True}
    found = on_any_threads(lambda: model.stack.decode(**step, **extras))
    assert_close(found, (expected, attention), rtol=0, atol=5e-5)
    assert_close(step["past"], past, rtol=0, atol=5e-5, equal_nan=True)


@pytest.mark.parametrize(("width", "heads"), SHAPES)
@pytest.mark.parametrize("is_pre_norm", [False, True])
@pytest.mark.parametrize("route", ["best", "int16", "int8"])
def test_encode(width, heads, is_pre_norm, route):
    model = Model(width, heads, is_pre_norm, False, route)
    lengths = [1, 17, 0, 101, 700 if width == 24 else 7, 16, 3]
    hidden, offsets = torch.randn(sum(lengths), width), torch.tensor([0, *lengths]).cumsum(0)

    def attend(block, projected):
        sentences = projected.split(lengths)
        return torch.cat([model.attention(s[:, :width], s[:, width:])[0] for s in sentences])

    found = on_any_threads(lambda: model.stack.encode(hidden, offsets))
    # In int8, a difference in the last bit may round an input the other way.
    assert_close(
        found, model(hidden, attend), rtol=0, atol={"int8": 0.3, "int16": 5e-3}.get(route, 5e-5)
    )
    assert torch.equal(model.stack.encode(hidden[1:18], torch.tensor([0, 17])), found[1:18])


@pytest.mark.parametrize(("width", "heads"), SHAPES)
@pytest.mark.parametrize("has_source", [False, True])
def test_prefill(width, heads, has_source):
    model = Model(width, heads, not has_source, has_source)
    lengths, asking, source_lengths = [1, 17, 61, 8], [1, 78, 8], [33, 1, 9]
    hidden, cache_slots = torch.randn(87, width), torch.randperm(100)[:87]
    kinds = dict(enumerate(type(block) for block, _ in model.blocks))
    past = {i: torch.zeros(100, 2 * width) for i in kinds if kinds[i] is SelfAttention}
    source = {i: torch.randn(43, 2 * width) for i in kinds if kinds[i] is SourceAttention}
    written = {}

    def attend(block, projected):
        if block in source:
            pairs = zip(projected.split(asking), source[block].split(source_lengths), strict=True)
        else:
            written[block] = past[block].index_put([cache_slots], projected[:, width:])
            prefixes = (s[:n] for s in projected.split(lengths) for n in range(1, len(s) + 1))
            pairs = ((each[-1:, :width], each[:, width:]) for each in prefixes)
        return torch.cat([model.attention(queries, memory)[0] for queries, memory in pairs])

    expected = model(hidden, attend)
    targets, *spans = (torch.tensor([0, *n]).cumsum(0) for n in (lengths, asking, source_lengths))
    run = functools.partial(model.stack.prefill, hidden, targets, (source, *spans), past)
    assert_close(on_any_threads(lambda: run(cache_slots)), expected, rtol=0, atol=5e-5)
    assert_close(past, written, rtol=0, atol=5e-5)
    with pytest.raises(IndexError):
        run(cache_slots + 50)


@pytest.mark.parametrize("route", ["best", "int16", "int8"])
def test_a_hypothesis_does_not_depend_on_the_batch_or_the_beam(route):
    model = Model(24, 2, True, True, route)
    step = model.step(7)
    together, _ = model.stack.decode(**step)
    for beam in range(1, 7):
        alone = {name: step[name][2:] for name in ("steps", "source_rows", "source_lengths")}
        alone |= {name: step[name][2:, :beam] for name in ("cache_slots", "indirection")}
        found, _ = model.stack.decode(**{**step, **alone, "hidden": step["hidden"][14:][:beam]})
        assert torch.equal(found, together[14:][:beam])


def test_a_sources_keys_and_values_go_to_their_rows():
    key_value, square = Linear(torch.randn(16, 5), None), Linear(torch.eye(8), None)
    stack = native.Stack([(SourceAttention(square, key_value, square), None)], None, False, 2)
    states, places, table = torch.randn(800, 5), torch.randperm(900)[:800], torch.zeros(900, 16)
    expected = table.index_put([places], key_value(states))
    stack.write_source(states, places.numpy(), {0: table})
    assert torch.equal(table, expected)
    with pytest.raises(IndexError):
        stack.write_source(states, places.numpy() + 900, {0: table})


def test_nan_stays_in_its_hypothesis():
    model = Model(20, 4, False, True)
    step = model.step()
    step["past"][0][99, 3] = torch.nan
    step["indirection"][step["indirection"] == 99] = 0
    step["indirection"][2, 1, 4] = 99
    hidden, _ = model.stack.decode(**step)
    assert torch.equal(hidden.isnan(), (torch.arange(12) == 9).unsqueeze(1).expand(-1, 20))


def test_python_threads_share_a_stack():
    model = Model(192, 3, True, True, "int8")
    steps = [model.step(beam) for beam in (1, 2, 5, 9)]

    def decode(step):
        return [model.stack.decode(**step)[0] for _ in range(5)]

    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[2]) as pool:
        found = list(pool.map(decode, steps))
    assert_close(found, list(map(decode, steps)), rtol=0, atol=0)


def test_blocks_that_a_stack_cannot_serve():
    def serves(*shape, heads=2, **options):
        block = FeedForward(Linear(torch.ones(shape), None, **options), Linear(torch.eye(8), None))
        return native.Stack.can_serve([(block, None)], heads)

    assert serves(8, 8)
    assert not any([serves(8, 8, activation=torch.tanh), serves(8, 8, backend="portable")])
    assert not any([serves(9, 8), serves(8, 6), serves(8, 8, heads=3)])


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("hidden", lambda tensor: tensor[1:]),
        ("hidden", torch.Tensor.double),
        ("hidden", lambda tensor: tensor.to("meta")),
        ("past", lambda memories: {**memories, 3: memories[3][:50]}),
        ("past", lambda memories: {**memories, 0: memories[0].T.contiguous().T}),
        ("past", lambda memories: {}),
        ("cache_slots", lambda tensor: tensor + 24),
        ("indirection", torch.neg),
        ("indirection", torch.Tensor.int),
        ("indirection", lambda tensor: tensor[:, :, :18]),
        ("steps", lambda tensor: tensor - 1),
        ("steps", lambda tensor: tensor + 1),
        ("source", lambda memories: None),
        ("source_rows", lambda tensor: tensor - 3),
        ("source_lengths", lambda tensor: tensor - 1),
        ("source_lengths", lambda tensor: tensor + 2**62),
        ("distance_bias", lambda _: torch.zeros(19, 4)),
    ],
)
def test_a_wrong_step_is_an_exception(name, spoil):
    model = Model(20, 4, False, True)
    step = model.step()
    with pytest.raises((ValueError, LookupError)):
        model.stack.decode(**{**step, name: spoil(step.get(name))}, wants_attention=True)


def test_other_mistakes_are_exceptions():
    rows, logits = torch.ones(4, 20), torch.ones(1, 1, 128)
    product, encoder = native.Matrix(torch.ones(20, 20)), Model(20, 4, False, False).stack
    for mistake, *arguments in [
        (native.Matrix, rows, torch.ones(3)),
        (product, rows.T),
        (product, rows, rows),
        (product, rows, torch.ones(3, 20)),
        *((encoder.encode, rows, torch.tensor(ends)) for ends in ([], [0, 5], [1, 4], [0, 5, 4])),
        (encoder.encode_tokens, native.Embedding(rows), np.array([4]), np.array([1])),
        (encoder.encode_tokens, native.Embedding(rows), np.array([0]), np.array([2])),
        (encoder.encode_tokens, native.Embedding(rows, 1, rows), np.zeros(5), np.array([5])),
        (native.normalise_and_maxima, torch.ones(2, 130)),
        (native.top_k, logits, torch.ones(1, 1), 0),
        (native.top_k, logits, torch.ones(1, 2), 1),
        (native.top_k, logits, torch.ones(1, 1), 1, torch.ones(1, 1, 2)),
    ]:
        with pytest.raises((ValueError, IndexError)):
            mistake(*arguments)


def test_normalise_and_maxima():
    logits = torch.randn(9, 40 * 128) * torch.logspace(-2, 2, 9).unsqueeze(1)
    logits[:, -200:] = logits[2] = -torch.inf
    logits[0, 77], logits[1, 4000] = torch.nan, torch.inf
    normalisers, maxima = on_any_threads(lambda: native.normalise_and_maxima(logits))
    assert normalisers[:3].isnan().all()
    assert_close(normalisers[3:], logits[3:].double().logsumexp(1).float(), rtol=2e-7, atol=0)
    assert torch.equal(maxima[1:], logits[1:].view(8, -1, 128).amax(2))


def test_a_screened_layer_is_exact_for_the_best_tokens_and_the_pinned_ones():
    weight, rows = torch.randn(1000, 40), torch.randn(70, 40)
    bias = functional.pad(torch.randn(1000), (0, 24), value=-torch.inf)
    layer, pinned = native.ScreenedLayer(weight, bias), torch.randint(1000, (70, 2))
    logits = torch.empty(70, 1024)
    normalisers, maxima = on_any_threads(lambda: layer(rows, logits, 32, pinned))
    expected = functional.linear(rows, weight, bias[:1000]).log_softmax(1)
    exact = torch.cat([expected.topk(10).indices, pinned], 1)
    found = logits - normalisers.unsqueeze(1)
    assert_close(found.gather(1, exact), expected.gather(1, exact), rtol=0, atol=1e-3)
    assert torch.equal(maxima, logits.view(70, -1, 128).amax(2))
    with pytest.raises(IndexError):
        layer(rows, logits, 32, pinned + 1000)


@pytest.mark.parametrize("count", [1, 10, 300])
@pytest.mark.parametrize("has_bounds", [False, True])
def test_top_k(count, has_bounds):
    logits, offsets = torch.randn(5, 3, 90 * 128).round(decimals=2), torch.randn(5, 3)
    bounds = logits.view(5, 3, -1, 128).amax(3) if has_bounds else None
    logits[0, :, ::3], logits[1, :, 2:] = torch.nan, -torch.inf
    offsets[2, 0], offsets[2, 1], offsets[3] = torch.nan, -torch.inf, -torch.inf
    sums = (logits + offsets.unsqueeze(2)).flatten(1).nan_to_num(-torch.inf, neginf=-torch.inf)
    best, entries = (part[:, :count] for part in sums.sort(descending=True, stable=True))
    found = on_any_threads(lambda: native.top_k(logits, offsets, count, bounds))
    assert_close(found, (best, entries * best.isfinite()), rtol=0, atol=0)
