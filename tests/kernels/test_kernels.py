"""Each kernel against its definition. With no GPU, Triton's run in its interpreter."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from fairseq_plugin.kernels import (
    BLOCK,
    BeamState,
    Candidates,
    Endings,
    Forced,
    Kernels,
    Mixture,
    MovableTable,
    Norm,
    PastView,
    Rows,
    Rules,
    SourceView,
    Truncation,
    in_pytorch,
    linear,
    tensor_cores,
)
from fairseq_plugin.kernels.fallback import TriedKernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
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


def beam_of(steps, size):
    """Return a beam whose sentences have their slots in reverse."""
    count = len(steps)
    rows = torch.zeros(count, size, dtype=torch.long)
    by_sentence = torch.arange(count).flip(0), torch.tensor(steps), rows[:, 0] > 0, rows
    return BeamState(*by_sentence, rows, rows.float(), rows, rows, rows[:, :, None])


def attention_to(seen, query, heads, mask=None):
    """Return one query's result and its weights, which are averaged over the heads."""
    keys, values = seen.float().view(len(seen), 2, heads, -1).permute(1, 2, 0, 3)
    scores = query.float().view(heads, 1, -1) @ keys.mT / keys.size(2) ** 0.5
    weights = (scores if mask is None else scores + mask).softmax(2)
    return (weights @ values).flatten(), weights.mean(0)[0]


def test_embed(kernels, dtype):
    table, positions = torch.randn(2, 9, 40, dtype=dtype)
    tokens, steps = torch.randint(9, (3, 4))[:, :2], torch.tensor([8, 0, 3])
    expected = table[tokens].float() * 1.7 + positions[steps, None]
    assert_near(kernels.embed(table, tokens, 1.7, positions, steps), expected.flatten(0, 1), dtype)


@pytest.mark.parametrize(("size", "has_bias"), [(3, True), (1, False)])
def test_attend_to_past(kernels, dtype, size, has_bias):
    heads, width, steps = 2, 24, torch.tensor([0, 16, 37])
    projected = torch.randn(3 * size, 3 * width, dtype=dtype)
    memory = MovableTable(torch.empty(0))
    memory.move_to(torch.randn(500, 2 * width, dtype=dtype))
    indirection = torch.rand(500).argsort()[: 9 * 40].view(3, 3, 40).sort().values
    cache_slots = indirection.gather(2, steps.view(3, 1, 1).expand(3, 3, 1))[:, :size, 0]
    bias = torch.randn(40, heads) if has_bias else None
    expected = memory.rows.index_copy(0, cache_slots.flatten(), projected[:, width:])

    past = PastView(indirection[:, :size], steps, cache_slots, heads, bias, {})
    mixed = kernels.attend_to_past(projected, memory, past)

    assert torch.equal(memory.rows, expected)
    for row, query in enumerate(projected[:, :width]):
        seen = expected[indirection[row // size, row % size, : steps[row // size] + 1]]
        mask = bias[: len(seen)].flip(0).T.unsqueeze(1) if has_bias else None
        assert_near(mixed[row], attention_to(seen, query, heads, mask)[0], dtype)


@pytest.mark.parametrize(("size", "wants_weights"), [(3, False), (18, True)])
def test_attend_to_source(kernels, dtype, size, wants_weights):
    heads, width, lengths, slots = 2, 24, torch.tensor([1, 9, 32, 45]), torch.tensor([3, 0, 2])
    queries = torch.randn(3 * size, width, dtype=dtype)
    memory = MovableTable(torch.randn(300, 2 * width, dtype=dtype))
    rows = torch.rand(300).argsort()[:256].view(4, 64).sort().values[:, :48]

    source = SourceView(rows, lengths, slots, heads, {})
    mixed, weights = kernels.attend_to_source(queries, memory, source, wants_weights)

    assert (weights is not None) == wants_weights
    for row, query in enumerate(queries):
        slot = slots.tolist()[row // size]
        result, shares = attention_to(memory.rows[rows[slot, : lengths[slot]]], query, heads)
        assert_near(mixed[row], result, dtype)
        if wants_weights:
            padded = functional.pad(shares, (0, 48 - len(shares)))
            assert_near(weights[row // size, row % size], padded, dtype)


@pytest.mark.parametrize(
    ("rows", "activation", "stored"),
    [
        (5, None, torch.float32),
        (40, functional.relu, torch.float16),
        (3, torch.tanh, torch.float32),
        (1030, functional.gelu, torch.float32),
    ],
)
def test_split_linear_is_as_exact_as_fp32_at_any_scale(kernels, rows, activation, stored):
    weight = (torch.randn(40, 200) * torch.logspace(-3, 3, 40)[:, None]).to(stored).float()
    inputs = torch.randn(rows, 200) * torch.logspace(-25, 25, rows)[:, None]
    weight[3], inputs[1, :64], bias = 0, 0, torch.randn(40) * 1e-25
    split = tensor_cores.split(weight, bias)
    assert (split.low is None) == (stored == torch.float16)

    found = kernels.split_linear(inputs, split, activation)

    inputs, weight, bias = inputs.double(), weight.double(), bias.double()
    exact = (activation or torch.clone)(functional.linear(inputs, weight, bias))
    rounding = functional.linear(inputs.abs(), weight.abs(), bias.abs()) * 2**-21
    assert ((found - exact).abs() <= rounding).all()


@pytest.mark.parametrize(
    ("times", "objection"), [([1, 3, 1, 2], None), ([1, 3, 2, 2], "are no faster on this card")]
)
def test_tensor_cores_must_be_faster_at_both_sizes(monkeypatch, times, objection):
    """A clock that each product moves on takes the place of the card's."""
    clock, costs = [0], iter([0] * 4 + [each for each in times for _ in range(15)])

    def ticking(function):
        return lambda *args: clock.append(clock[-1] + next(costs)) or function(*args)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = clock[-1]

        def elapsed_time(self, later):
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(functional, "linear", ticking(functional.linear))
    monkeypatch.setattr(in_pytorch, "split_linear", ticking(in_pytorch.split_linear))
    monkeypatch.setattr(tensor_cores, "TIMED_WEIGHT", (8, 8))
    assert tensor_cores._objection_at_full_size(in_pytorch, torch.device("cpu")) == objection


@pytest.mark.parametrize("rows", tensor_cores.TIMED_ROWS)
@pytest.mark.parametrize("has_low", [True, False])
def test_tensor_cores_must_be_exact_in_every_tile(monkeypatch, rows, has_low):
    product = in_pytorch.split_linear

    def without_the_low_inputs(inputs, weight, activation):
        is_faulty = len(inputs) == rows and (weight.low is not None) == has_low
        return product(inputs.half().float() if is_faulty else inputs, weight, activation)

    monkeypatch.setattr(in_pytorch, "split_linear", without_the_low_inputs)
    monkeypatch.setattr(tensor_cores, "TIMED_WEIGHT", (8, 512))
    objection = tensor_cores._objection_at_full_size(in_pytorch, torch.device("cpu"))
    assert objection == "are less exact on this card"


@pytest.mark.parametrize(("weights", "sums"), [((0.2, 0.5, 0.3), True), ((1, -0.4), False)])
def test_mix(kernels, dtype, weights, sums):
    words, shape = 33 * BLOCK - 9, (1, 3, 33 * BLOCK)
    members = [(torch.randn(shape) * 9).to(dtype) for _ in weights]
    members[1] = functional.pad(members[1], (0, BLOCK))  # a language model may know more words
    for member in members:
        member[:, :, words:] = -torch.inf
    members[0][0, 0, :200] = members[-1][0, 0, 100 : 300 * sums] = -torch.inf
    normalisers = [member.float().logsumexp(2) for member in members]
    normalisers[1][0, 2] = torch.nan
    pairs = zip(members, normalisers, strict=True)
    log_probs = torch.stack([each[..., :words].double() - own[..., None] for each, own in pairs], 3)
    shares = torch.tensor(weights).double()
    expected = (log_probs + shares.log()).logsumexp(3) if sums else (log_probs * shares).sum(3)
    expected, out = functional.pad(expected.float(), (0, 9), value=-torch.inf), torch.zeros(shape)

    normaliser, ceilings = kernels.mix(members, normalisers, Mixture(weights, sums, words), out)

    assert_near(out[:, :2], expected[:, :2], torch.float32)
    assert normaliser.nan_to_num(7).tolist() == [[0, 0, 7]]
    if ceilings is not None:
        assert torch.equal(ceilings[0, :2], out[0, :2].view(2, -1, BLOCK).amax(2))


def test_apply_rules(kernels, dtype):
    pad, eos, unk = 1, 2, 3
    beam, logits = beam_of([0, 1, 1, 1, 7], 3), torch.randn(5, 3, BLOCK).to(dtype)
    normaliser = torch.zeros(5, 3)
    normaliser[0, 1] = normaliser[1, 2] = torch.nan
    beam.scores[0, 1] = -torch.inf  # an empty row's NaN is no fault
    prefixes = torch.tensor([[9, 9], [9, 8], [9, unk], [pad, eos], [pad, 7]])
    prefixes = functional.pad(prefixes, (0, 1), value=pad)
    rules = Rules(pad, unk, eos, 0.5, 2, torch.tensor([9, 1, 9, 9, 9]), prefixes, beam.steps * 0)
    expected = logits.clone()
    expected[:, :, unk] -= 0.5
    kept = [expected[place, :, token].clone() for place, token in enumerate([eos, unk, eos], 1)]
    expected[:, :, pad] = expected[:4, :, eos] = -torch.inf

    forced = kernels.apply_rules(logits, normaliser, beam, rules, True)

    assert torch.equal(logits, expected)
    assert rules.saw_nan.tolist() == [0, 0, 0, 1, 0]
    assert forced.rows.tolist() == [[each] * 3 for each in (False, True, True, True, False)]
    assert forced.tokens[1:4].tolist() == [[eos] * 3, [unk] * 3, [eos] * 3]
    assert torch.equal(forced.logits[1:4], torch.stack(kept))


@pytest.mark.parametrize(
    "truncation", [(0, 0, 0), (4, 0, 0), (0, 0.7, 0), (0, 0, 0.003), (90, 0.9, 0.002), (0, 0, 0.99)]
)
def test_draw_gives_the_samples_of_a_cpu(kernels, truncation):
    logits = torch.randn(3, 2, 34 * BLOCK) * torch.tensor([1, 3, 6]).view(3, 1, 1)
    logits[1, 0, :4200], logits[2, 1, 2:] = -torch.inf, -torch.inf
    logits[1, 1] = logits[1, 1].round()  # those that tie with the last token kept are kept too
    parents = torch.tensor([[0, 0, 1], [0, 1, 1], [1, 0, 0]])
    arguments = logits, parents, torch.tensor([5, -(2**62), 2**62]), torch.tensor([0, 3, 900])
    with torch.device("cpu"):
        expected = in_pytorch.draw(*(each.cpu() for each in arguments), Truncation(*truncation))
    assert kernels.draw(*arguments, Truncation(*truncation)).tolist() == expected.tolist()


@pytest.mark.parametrize("broken", [-torch.inf, torch.inf, torch.nan])
def test_a_draw_from_a_broken_row_is_some_token(kernels, broken):
    beam, logits = beam_of([0], 1), torch.full((1, 1, 2 * BLOCK), broken)
    token = kernels.draw(logits, beam.parents, beam.slots, beam.steps, Truncation(3, 0.5, 0.1))
    assert 0 <= token.item() < 2 * BLOCK


@pytest.mark.parametrize("size", [1, 3, 20])
def test_keep_first_finished(kernels, size):
    eos, shape, beam = 2, (12, 2 * size), beam_of(list(range(12)), size)
    scores = torch.randn(shape).masked_fill_(
        torch.arange(2 * size) >= torch.arange(12)[:, None] * size // 4, -torch.inf
    )
    candidates = Candidates(scores, torch.randint(2, 5, shape), torch.randint(size, shape))
    counts, places = torch.randint(size, (12,)), torch.zeros(12, 1 + 2 * size, dtype=torch.long)
    endings = Endings(counts.clone(), places, places.float())

    survivors, done = kernels.keep_first_finished(candidates, beam, endings, eos)

    for step, slot in enumerate(beam.slots.tolist()):
        own = list(zip(*(field[step].tolist() for field in candidates), strict=True))
        ended = [
            (s, step * size + p) for s, token, p in own[:size] if token == eos and s > -torch.inf
        ]
        first, count = int(counts[slot]) + 1, int(endings.counts[slot])
        noted = (table[slot, first : count + 1].tolist() for table in (endings.totals, places))
        assert list(zip(*noted, strict=True)) == ended
        live = [each for each in own if each[1] != eos and each[0] > -torch.inf][:size]
        found = list(zip(*(field[step].tolist() for field in survivors), strict=True))
        assert found[: len(live)] == live
        assert all(each[:2] == (-torch.inf, eos) for each in found[len(live) :])
        assert done[step] == (not live or count >= size)


def test_rows_are_written_swapped_and_read(kernels):
    tables = [torch.randint(99, (6, 3, 50)), torch.rand(6) > 0.5, torch.randn(6, 7)[:, 1:4]]
    tables += [torch.randn(6, 2), torch.zeros(6, 0, dtype=torch.long)]
    expected, rows = [each.cpu().numpy().copy() for each in tables], np.array([4, 0, 3])
    values = [
        np.array([-1, 2**40, 7]),
        np.array([1, 0, 1]),
        np.arange(9).reshape(3, 3),
        np.array(0.5),
    ]
    kernels.write_rows([(Rows(t, rows), v) for t, v in zip(tables[:4], values, strict=True)])
    kernels.swap_rows(tables, np.array([0, 1]), np.array([5, 3]))
    found = kernels.read_rows([Rows(each, np.array([5, 1, 0, 2, 4])) for each in tables]).wait()
    for table, own in zip(expected[:4], [values[0][:, None, None], *values[1:]], strict=True):
        table[rows] = own
    for ours, table in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, table[[0, 3, 5, 2, 4]], strict=True)


def test_put_rows(kernels):
    table, values = MovableTable(torch.zeros(4, 150)), torch.randn(2, 140)
    kernels.put_rows(table, torch.tensor([3, 1]), values)
    assert torch.equal(table.rows[1::2, :140].flip(0), values)
    assert table.rows.count_nonzero() == values.numel()


def test_add_norm(kernels, dtype):
    update, residual = torch.randn(2, 3, 40, dtype=dtype) + 1
    weight, bias = torch.randn(2, 40, dtype=dtype)
    expected = update.float() + residual.float()
    total, normed = kernels.add_norm(update, residual, Norm(weight, bias, 0.1))
    assert_near(total, expected, dtype)
    assert_near(
        normed, functional.layer_norm(expected, [40], weight.float(), bias.float(), 0.1), dtype
    )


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
def test_every_kernel_passes_its_trial(precision):
    in_triton = pytest.importorskip("fairseq_plugin.kernels.in_triton")
    tried = TriedKernels(in_triton, torch.device("cuda" if HAS_GPU else "cpu"), precision)
    for name in in_triton.__all__:
        tried.try_out(name)
    assert tried.passed == {name for name in vars(Kernels) if not name.startswith("_")}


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


@pytest.mark.parametrize("capability", ["80", "90"])
def test_triton_builds_every_kernel_for_a_gpu_that_is_not_there(tmp_path, capability):
    in_triton = pytest.importorskip("fairseq_plugin.kernels.in_triton")
    environment = {**os.environ, "TRITON_CACHE_DIR": str(tmp_path)}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), capability]
    built = subprocess.check_output(command, env=environment, text=True)
    modules = [each for each in vars(in_triton).values() if inspect.ismodule(each)]
    assert {*built.split()} == {n for each in modules for n in vars(each) if n.endswith("_kernel")}
