"""Each kernel against its definition. With no GPU, Triton's run in its interpreter."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from fairseq_plugin.kernels import BLOCK, BeamState, Candidates, Forced, Norm, _tried_triton, linear

HAS_GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@pytest.fixture(
    params=[
        ("in_pytorch", "cpu"),
        ("in_triton", "cpu"),
        pytest.param(("in_pytorch", "cuda"), marks=pytest.mark.gpu),
        pytest.param(("in_triton", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def kernels(request):
    name, device = request.param
    if name == "in_triton":
        pytest.importorskip("triton")
        if device == "cpu" and HAS_GPU:
            pytest.skip("Triton's interpreter is off where there is a GPU")
    torch.manual_seed(0)
    with torch.device(device):
        yield importlib.import_module(f"fairseq_plugin.kernels.{name}")


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request, kernels):
    if request.param is torch.bfloat16 and "triton" in kernels.__name__ and not HAS_GPU:
        pytest.skip("Triton's interpreter has no bfloat16 arithmetic")
    return request.param


def assert_near(actual, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("shares_cells", "has_bias"), [(False, True), (True, False)])
def test_attend(kernels, dtype, shares_cells, has_bias):
    heads, head_width, beam_size, lengths = 2, 12, 3, torch.tensor([1, 32, 45])
    width = heads * head_width
    queries = torch.randn(9, 3 * width, dtype=dtype)[:, :width]
    memory = torch.randn(500, 2 * width, dtype=dtype)
    cells = torch.rand(3, 1 if shares_cells else beam_size, 500).argsort()[:, :, :48].sort().values
    cells = cells.expand(3, beam_size, -1)

    bias = torch.randn(48, heads) if has_bias else None

    plan = kernels.plan_attention(cells, lengths, heads, memory, bias)
    mixed = kernels.attend(queries, memory, plan)

    for row, query in enumerate(queries.float()):
        sentence = row // beam_size
        seen = memory[cells[sentence, row % beam_size, : lengths[sentence]]].float()
        keys, values = seen.view(-1, 2, heads, head_width).permute(1, 2, 0, 3)
        mask = bias[: len(seen)].flip(0).T.unsqueeze(1) if has_bias else None
        query = query.view(heads, 1, -1)
        expected = functional.scaled_dot_product_attention(query, keys, values, mask)
        assert_near(mixed[row], expected.flatten(), dtype)


def test_add_norm(kernels, dtype):
    update, residual = torch.randn(2, 3, 40, dtype=dtype) + 1
    weight, bias = torch.randn(2, 40, dtype=dtype)
    expected = update.float() + residual.float()
    total, normed = kernels.add_norm(update, residual, Norm(weight, bias, 0.1))
    assert_near(total, expected, dtype)
    assert_near(
        normed, functional.layer_norm(expected, [40], weight.float(), bias.float(), 0.1), dtype
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_normalise(kernels, dtype):
    logits = (torch.randn(5, 9088) * 5).to(dtype)
    logits[1, :4200] = logits[2, 9000:] = -torch.inf
    logits[3, 5000], logits[4, 7] = torch.nan, torch.inf
    expected = logits.float().log_softmax(1)
    blocks = logits.float().nan_to_num(-torch.inf, torch.inf, -torch.inf).unflatten(1, (-1, BLOCK))
    expected_maxima = blocks.amax(2)
    normaliser, maxima = kernels.normalise(logits)
    assert maxima is None or torch.equal(maxima, expected_maxima)
    assert normaliser.dtype == torch.float32
    assert_near(logits[:3] - normaliser[:3, None], expected[:3], torch.float32)
    assert normaliser[3:].isnan().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("count", "has_ceilings"), [(1, False), (6, True), (70, True)])
def test_top_k(kernels, dtype, count, has_ceilings):
    logits = (torch.randn(3, 3, 5 * BLOCK) * 3).to(dtype)
    logits[0, 0, 130:140] += 20  # the best lie in one block, and some are equal
    logits[0, 0, 131] = logits[0, 0, 500] = logits[0, 0, 137]
    ceilings = logits.float().unflatten(2, (-1, BLOCK)).amax(3) if has_ceilings else None
    logits[1].scatter_(1, logits[1].topk(4).indices, -torch.inf)  # banned under their ceilings
    logits[0, 1, 7], logits[2, :, 2:] = torch.nan, -torch.inf
    offsets = torch.tensor([[0, 1, torch.nan], [0.3, -torch.inf, 0], [0, 0.1, 0.2]])
    is_forced = torch.tensor([[0, 0, 0], [0, 1, 1], [1, 0, 0]]).bool()
    forced = Forced(is_forced, torch.tensor([[9]]).expand(3, 3), torch.full_like(logits[..., 0], 5))
    sums = logits.float().masked_fill(is_forced.unsqueeze(2), -torch.inf)
    sums[:, :, 9] = torch.where(is_forced, 5, sums[:, :, 9])
    sums = (sums + offsets.unsqueeze(2)).nan_to_num(-torch.inf, neginf=-torch.inf).flatten(1)

    scores, tokens, parents = kernels.top_k(logits, offsets, count, ceilings, forced)

    assert torch.equal(scores, sums.topk(count).values)
    for found, entries, row in zip(scores, parents * 5 * BLOCK + tokens, sums, strict=True):
        real = entries[found.isfinite()]
        assert torch.equal(row[real], found[: len(real)])
        assert len(set(real.tolist())) == len(real)


@pytest.mark.parametrize("size", [1, 3, 40])
def test_advance_beam(kernels, size):
    steps, was_done, ends = [0, 45, 2, 3], [False, False, True, False], [False, False, False, True]
    rows = torch.randint(size, (5, 4, size))
    beam = BeamState(
        *map(torch.tensor, ([3, 1, 0, 2], steps, was_done, [[0, 2], [5, 0], [4, 4], [1, 0]])),
        *(rows[0], torch.randn(4, size), rows[1], rows[2] + 500, torch.randint(999, (4, size, 48))),
    )
    before = BeamState(*(field.clone() for field in beam))
    survivors = Candidates(torch.randn(4, size), rows[3], rows[4])
    trellis = Candidates(torch.zeros(6 * size), *torch.zeros(2, 6 * size, dtype=torch.long))

    kernels.advance_beam(beam, survivors, torch.tensor(ends), trellis, 46)

    assert beam.steps.tolist() == [1, 46, 2, 4]
    assert beam.done.tolist() == [False, False, True, True]
    assert torch.equal(beam.scores[:2], survivors.scores[:2])
    assert beam.scores[2:].isneginf().all()
    assert torch.equal(torch.stack([beam.tokens, beam.parents]), rows[3:])
    for place, step in enumerate(steps):
        slots, parents = [2, 5, 0, 1][place] * size + torch.arange(size), rows[4, place]
        path = torch.column_stack([before.indirection[place, parents, : step + 1], slots])
        assert torch.equal(beam.indirection[place, :, : step + 2], path)
        assert torch.equal(beam.cache_slots[place], slots if place < 2 else torch.arange(size))
        written = survivors.scores[place], rows[3, place], before.cache_slots[place, parents]
        assert all(map(torch.equal, (table[slots] for table in trellis), written))


@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_triton_is_used_only_if_it_passes_its_trial(precision, monkeypatch, caplog):
    in_triton = pytest.importorskip("fairseq_plugin.kernels.in_triton")
    device = torch.device("cuda" if HAS_GPU else "cpu")
    assert _tried_triton(device, precision) is in_triton
    attend = in_triton.attend
    monkeypatch.setattr(in_triton, "attend", lambda *args: attend(*args).flip(0))
    assert _tried_triton(device, precision) is None
    assert "without Triton" in caplog.text


@pytest.mark.parametrize("activation", [None, functional.relu, functional.gelu, torch.tanh])
def test_linear(activation, monkeypatch):
    monkeypatch.setattr(linear.native, "is_available", lambda: False)
    torch.manual_seed(0)
    weight, bias = torch.randn(512, 256) / 16, torch.randn(512)
    product = linear.Linear(weight, bias, activation)
    assert not product.is_packed
    for rows in (1, 7, 300):
        inputs = torch.randn(rows, 256)
        expected = (activation or torch.clone)(functional.linear(inputs, weight, bias))
        assert_near(product(inputs), expected, torch.float32)


def test_triton_builds_every_kernel_for_a_gpu_that_is_not_there(tmp_path):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    environment.pop("TRITON_INTERPRET", None)
    script = Path(__file__).with_name("compile_kernels.py")
    built = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert len(set(built.splitlines())) == 5 * 3 - 2  # the beam's has one precision
