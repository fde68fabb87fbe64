"""The ensemble step, and the files that run without fairseq."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from extended_zoo import ExtendedZoo
from zoo import decode

from fairseq_plugin import UsageError, cli
from fairseq_plugin.export import EnsembleEncoder, EnsembleStep, programs
from fairseq_plugin.export.ensemble import StatelessStep

PAGE = Path(__file__).parents[2] / "docs" / "export.md"
LOOP = re.findall(r"```python\n(.*?)^print", PAGE.read_text(), re.DOTALL | re.MULTILINE)[0]
AS_TORCHSCRIPT = (
    'torch.export.load(f"{folder}/{n}.pt2").module()',
    'torch.jit.load(f"{folder}/{n}.ts")',
)
# Of different widths, with and without positions.
PAIR = "wide:relative"
CAFFE2 = {"ensemble_mode": "logprobs", "search_style": "caffe2", "beam": 3}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return ExtendedZoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def export(zoo, tmp_path, monkeypatch):
    def run_export(names, *flags, data=zoo.data):
        words = [data, "--path", zoo.path(names), "--output-dir", tmp_path / "out", *flags]
        monkeypatch.setattr("sys.argv", ["fairseq-plugin", "export", *map(str, words)])
        cli.main()
        return tmp_path / "out"

    return run_export


@pytest.mark.parametrize("suffix", ["pt2", "ts"])
def test_the_documented_loop_needs_only_torch(zoo, export, suffix):
    folder = export(PAIR, "--beam", 3, "--format", suffix)
    assert json.loads((folder / "export.json").read_text())["format_version"] == 1
    lines = ["", "w1", " ".join(zoo.lines["xx"])]
    assert AS_TORCHSCRIPT[0] in LOOP
    script = "import sys\nsys.modules.update(fairseq=None, fairseq_plugin=None)\n"
    script += LOOP.replace(*AS_TORCHSCRIPT) if suffix == "ts" else LOOP
    script += f"print(json.dumps([translate({str(folder)!r}, line) for line in {lines}]))"
    found = json.loads(subprocess.check_output([sys.executable, "-c", script]))

    task, models = zoo.load(PAIR)
    for line, hypotheses in zip(lines, found, strict=True):
        tokens = zoo.dictionary.encode_line(line).long()[None]
        net_input = {"src_tokens": tokens, "src_lengths": torch.tensor([tokens.numel()])}
        (wanted,) = decode(task, models, {"net_input": net_input}, **CAFFE2, num_steps=30)
        words = [[zoo.dictionary[token] for token in each["tokens"]] for each in wanted]
        assert [path for _, path in hypotheses] == words
        scores = [float(each["score"]) for each in wanted]
        assert [score for score, _ in hypotheses] == pytest.approx(scores, abs=1e-3)


def members(zoo, names):
    return [zoo.build(name)[1] for name in names.split(":")]


@pytest.mark.parametrize(
    "names",
    [
        "extended --encoder-embed-dim 16 --decoder-output-dim 20:length_ratio --no-scale-embedding",
        "source_sum:source_concat --layernorm-embedding:adaptive_input",
        "clip:wrap --encoder-normalize-before --decoder-normalize-before:raise:one_band:relative",
    ],
)
@pytest.mark.parametrize("form", ["module", "ts"])
@torch.no_grad()
def test_each_step_is_the_best_of_the_full_passes(zoo, tmp_path, names, form):
    models = members(zoo, names)
    encoder, step = EnsembleEncoder(models), EnsembleStep(models, 3, record_attention=True)
    source = [torch.tensor([5, 9, 4, 17, 6, 2])]
    if encoder.factors:
        source.append(torch.tensor([[4, 5], [5, 8], [6, 4], [4, 4], [5, 7], [2, 2]]))
    factors = source[1][None] if encoder.factors else None
    if form == "ts":
        programs.write(encoder, StatelessStep(models, 3, True), tmp_path, form)
        encoder, step = (torch.jit.load(tmp_path / f"{name}.ts") for name in ("encoder", "step"))
    states, paths, scores = encoder(*source), torch.tensor([[2]]), torch.zeros(1)
    for timestep in range(7):
        rows = len(paths)
        tiled = {"src_factors": factors.expand(rows, -1, -1)} if len(source) > 1 else {}
        passes = [model(source[0].expand(rows, -1), None, paths, **tiled) for model in models]
        sums = torch.stack([logits[:, -1].log_softmax(1) for logits, _ in passes]).mean(0)
        sums[:, 1] = -torch.inf
        best = (sums + scores[:, None]).flatten().topk(3)
        shares = torch.stack([extra["attn"][0][:, -1] for _, extra in passes]).mean(0)

        place = torch.tensor(timestep) if form == "ts" else timestep
        tokens, scores, parents, attention, states = step(paths[:, -1], scores, place, states)
        assert torch.equal(parents * 24 + tokens, best.indices)
        torch.testing.assert_close(scores, best.values, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(attention, shares[parents], atol=1e-4, rtol=1e-4)
        paths = torch.cat([paths[parents], tokens[:, None]], dim=1)
        if timestep == 0:  # as PyText's callers do
            states[: len(models)] = [each.repeat(1, 3, 1) for each in states[: len(models)]]


def test_the_reset_starts_a_sentence(zoo):
    models = members(zoo, "extended")
    step = EnsembleStep(models, 5, record_attention=True)
    start = torch.tensor([2]), torch.zeros(1), 0, EnsembleEncoder(models)(torch.tensor([7, 2]))
    tokens, scores, _, _, encodings = step(*start)
    step(tokens, scores, 1, encodings)
    with pytest.raises(UsageError, match="reset_incremental_states"):
        step(*start)
    step.reset_incremental_states()
    again, fresh = step(*start), EnsembleStep(models, 5)(*start)
    torch.testing.assert_close(again[:3], fresh[:3])
    assert torch.equal(fresh[3], torch.zeros(5, 2))


def run_steps(step, sources, first_timestep=0):
    step.reset_incremental_states()
    tokens, scores, results = torch.tensor([2]), torch.zeros(1), []
    for timestep in range(first_timestep, first_timestep + 4):
        *result, returned = step(tokens, scores, timestep, decoder_ips=sources)
        assert returned is sources
        tokens, scores, _, _ = result
        results.append(result)
    return results


@torch.no_grad()
def test_pytexts_dicts_and_timesteps_give_the_same_steps(zoo):
    models, source = members(zoo, "extended --encoder-embed-dim 16:relative"), torch.tensor([7, 2])
    step, encodings = EnsembleStep(models, 3, True), EnsembleEncoder(models)(source)
    assert (list(step.models), step.beam_size) == (models, 3)
    own = [model.encoder(source[None], None) for model in models]
    tiled = [{"encoder_out": each["encoder_out"][0].repeat(1, 3, 1)} for each in own]
    wrapped = [{"encoder_out": each} for each in encodings]
    expected = run_steps(step, encodings)
    for sources in (own, tiled, wrapped):
        torch.testing.assert_close(run_steps(step, sources, 1), expected, atol=1e-4, rtol=1e-4)

    batch = [model.encoder(torch.tensor([[7, 2], [8, 2]]), None) for model in models]
    for sources, fault in [(batch, "one sentence"), ([{}, {}], "encoder_out"), (own[1:], "of 2")]:
        with pytest.raises(UsageError, match=fault):
            run_steps(step, sources)


def test_pytexts_aggregation_on_a_known_problem(zoo):
    step = EnsembleStep(members(zoo, "extended"), 1)
    first = torch.tensor([[[-1.0, -2, -9]], [[-9, -1, -1]]])
    second = torch.tensor([[[-3.0, -1, -9]], [[-9, -9, -1]]])
    attention = [torch.eye(2)[:, None], torch.zeros(2, 1, 2)]
    results = step.beam_search_aggregate_topk(
        [first, second], attention, torch.tensor([0, -0.75]), 3, True
    )
    scores, tokens, parents, attention = (each.tolist() for each in results)
    assert (scores, tokens, parents) == ([-1.5, -1.75, -2], [1, 2, 0], [0, 1, 0])
    assert attention == [[0.5, 0], [0, 0.5], [0.5, 0]]


def test_the_modules_name_bad_input(zoo):
    models = members(zoo, "raise --learned-positions 2")
    encoder, step = EnsembleEncoder(models), EnsembleStep(models, 1)
    with pytest.raises(UsageError, match="takes one sentence"):
        encoder(torch.tensor([[7], [2]]))
    with pytest.raises(UsageError, match="longer than the models' 2 positions"):
        encoder(torch.tensor([7, 7, 2]))
    previous, encodings = (torch.tensor([2]), torch.zeros(1)), encoder(torch.tensor([7, 2]))
    for timestep in range(2):
        step(*previous, timestep, encodings)
    with pytest.raises(UsageError, match="timestep 2 is past the models' 2 positions"):
        step(*previous, 2, encodings)


def test_validation_in_training_is_no_part_of_an_export(zoo, export, tmp_path):
    state = torch.load(zoo.path("wide"), weights_only=False)
    state["cfg"]["task"].update(eval_bleu=True, eval_bleu_detok="not installed")
    torch.save(state, tmp_path / "a.pt")
    folder = export("wide", "--path", tmp_path / "a.pt", "--format", "ts", "--beam", 1)
    assert (folder / "step.ts").exists()


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [
        ("wide:lstm", [], "lstm.pt cannot be exported: its decoder is a LSTMDecoder"),
        ("target_factors", [], "cannot be exported: it has target factors"),
        ("wide", ["--beam", 24], "the beam must be between 1 and 23"),
        ("wide", ["--path", "nowhere.pt"], "there is no checkpoint at nowhere.pt"),
    ],
)
def test_a_refusal_is_one_line(export, tmp_path, names, flags, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}[^\n]*$"):
        export(names, *flags)
    assert not list(tmp_path.iterdir())


def test_a_folder_of_dictionaries_alone(zoo, export, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "write", lambda *_: None)
    state = torch.load(zoo.path("wide"), weights_only=False)
    state["cfg"]["task"].update(source_lang=None, target_lang=None)  # as when they were inferred
    torch.save(state, tmp_path / "unnamed.pt")
    for side in ("xx", "yy"):  # as an editor may save them
        text = (zoo.data / "dict.txt").read_text().replace(" ", "\t").replace("\n", "\r\n")
        (tmp_path / f"dict.{side}.txt").write_bytes(text.encode("utf-8-sig"))
    flags = ["--path", tmp_path / "unnamed.pt"]
    with pytest.raises(SystemExit, match="does not name its languages: pass -s and -t"):
        export("wide", *flags, data=tmp_path)
    folder = export("wide", *flags, "-s", "xx", "-t", "yy", data=tmp_path)
    assert (
        json.loads((folder / "dictionaries.json").read_text())["source"] == zoo.dictionary.symbols
    )


def test_a_failed_export_leaves_nothing(export, tmp_path, monkeypatch):
    def fail_on_the_step(module, path):
        path.touch()
        if path.stem == "step":
            raise RuntimeError("no such operator")

    monkeypatch.setattr(torch.jit, "save", fail_on_the_step)
    monkeypatch.setattr(torch.jit, "load", lambda path: None)
    with pytest.raises(SystemExit, match=r"could not export.*no such operator"):
        export("wide", "--format", "ts", "--output-dir", tmp_path / "new" / "out")
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_kept(export, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="not an empty folder"):
        export("wide")
    assert (tmp_path / "out" / "notes").read_text() == "mine"
