"""The parsing and comparison logic behind the benchmarks' figures."""

import random
import sys
from argparse import Namespace
from math import isnan, nan
from pathlib import Path

import pytest

from benchmarks import floor, harness, report
from benchmarks.__main__ import SUITES, parse_arguments
from benchmarks.command import BenchmarkError, Hypothesis, Run, Skipped, run
from benchmarks.ctranslate2_driver import post_process
from benchmarks.inputs import phrases, shapes
from benchmarks.inputs.sample import spread
from benchmarks.machine import Machine
from benchmarks.quality import bleu, same_nbest, same_text
from benchmarks.report import Figure

OUTPUT = """\
2024-01-01 12:00:00 | INFO | fairseq_cli.generate | loading model(s) from H-1.pt
S-7\ta dog
T-7\tein hund
H-7\t-0.25\tein hund
D-7\t-0.25\tEin Hund
P-7\t-0.1000 -0.4000 -0.2500
H-7\t-inf\t
"""


def speed_line(sentences: str, seconds: str, rate: str) -> str:
    return (
        f"2024-01-01 12:00:09 | INFO | fairseq_cli.generate | Translated {sentences} sentences "
        f"(9,999 tokens) in {seconds}s ({rate} sentences/s, 99.99 tokens/s)\n"
    )


def transcript(*lists: list[tuple[str, float]]) -> Run:
    lines = (f"H-{n}\t{score}\t{text}\n" for n, nbest in enumerate(lists) for text, score in nbest)
    return Run("".join(lines))


def test_a_run_keeps_the_whole_list_with_its_empty_hypothesis() -> None:
    parsed = Run(OUTPUT)
    assert parsed.lines("S") == [(7, "a dog")]
    assert parsed.hypotheses == {7: [Hypothesis("ein hund", -0.25), Hypothesis("", float("-inf"))]}


@pytest.mark.parametrize(
    ("line", "seconds"),
    [(speed_line("1,000", "0.1", "8000.00"), 0.125), (speed_line("2", "44.4", "0.05"), 44.4)],
)
def test_decoding_time_comes_from_the_more_precise_figure(line: str, seconds: float) -> None:
    assert Run(OUTPUT + line).seconds == pytest.approx(seconds)


@pytest.mark.parametrize("output", [OUTPUT, speed_line("1", "0.5", "2.00")])
def test_incomplete_output_is_refused(output: str) -> None:
    with pytest.raises(BenchmarkError, match="printed no"):
        (Run(output).seconds, Run(output).texts)


def test_a_failed_command_names_its_cause_and_keeps_its_log(tmp_path: Path) -> None:
    log = tmp_path / "failed.log"
    with pytest.raises(BenchmarkError, match="exited with 1: ValueError: no model"):
        run([sys.executable, "-c", "raise ValueError('no model')"], log)
    assert "Traceback" in log.read_text()


@pytest.mark.parametrize(
    ("other", "same"),
    [
        ([("a", -1.0009), ("b", -2.0)], True),
        ([("a", -1.0), ("b", -2.002)], False),
        ([("a", -1.0), ("b", float("nan"))], False),
        ([("a", -1.0), ("c", -2.0)], False),
        ([("b", -2.0), ("a", -1.0)], False),
        ([("a", -1.0)], False),
    ],
)
def test_lists_agree_only_as_a_whole(other: list[tuple[str, float]], same: bool) -> None:
    stock = transcript([("a", -1.0), ("b", -2.0)])
    assert same_nbest(stock, transcript(other)) == same


def test_same_text_ignores_scores_and_later_hypotheses() -> None:
    stock = transcript([("a", -1.0), ("b", -2.0)], [("c", -1.0)])
    assert same_text(stock, transcript([("a", -5.0)], [("d", -1.0)])) == 0.5


def test_a_sentence_lost_on_either_side_counts_against_agreement() -> None:
    whole, part = transcript([("a", -1.0)], [("", -1.0)]), transcript([("a", -1.0)])
    for agreement in [same_text, same_nbest]:
        assert agreement(whole, part) == agreement(part, whole) == 0.5


def test_bleu_pairs_by_sentence_number_and_needs_references() -> None:
    output = transcript([("a b c d", -1.0)], [("e f g h", -1.0)])
    assert isnan(bleu(output))
    assert bleu(Run(output.output + "T-1\te f g h\nT-0\ta b c d\n")) == pytest.approx(100)


def test_a_sample_spans_the_lengths() -> None:
    lengths = [37 * n % 100 for n in range(100)]
    assert sorted(lengths[index] for index in spread(lengths, 5)) == [10, 30, 50, 70, 90]
    assert spread(lengths, 500) == list(range(100))


@pytest.mark.parametrize("subwords", ["subword_nmt", "sentencepiece", "none"])
def test_ctranslate2_output_is_joined_as_fairseq_joins_it(subwords: str) -> None:
    from fairseq.data import data_utils

    text = "\u2581ein hun@@ d \u2581bell@@"
    assert post_process(text, subwords) == data_utils.post_process(text, subwords)


def test_interactive_gives_its_translation_time():
    line = "Total time: 9.000 seconds; translation time: 1.250\n"
    assert Run(OUTPUT + line).seconds == 1.25


def test_the_floor_has_one_row_at_first_and_none_for_an_ended_sentence():
    lines = "S-0\ta b c\nS-1\td\nP-0\t-1 -1\nP-0\t-1 -1 -1 -1\nP-1\t-1 -1\n"
    lists = transcript([("a", -1), ("b", -2)], [("c", -1)])
    assert floor.work_of(Run(lists.output + lines)) == (2, 2, 4 + 2, 7 + 3)


def test_the_floor_multiplies_as_much_as_fairseq_does(tmp_path, monkeypatch):
    """With one sentence and one beam, fairseq has no padding or repeated row to leave out."""
    import torch
    from fairseq.data import Dictionary
    from fairseq.models.transformer import TransformerModel, tiny_architecture
    from torch.utils.flop_counter import FlopCounterMode

    tiny_architecture(args := Namespace())
    task = Namespace(source_dictionary=Dictionary(), target_dictionary=Dictionary())
    model = TransformerModel.build_model(args, task).eval()
    torch.save({"model": model.state_dict()}, tmp_path / "model.pt")
    with FlopCounterMode(display=False) as counter:
        model(torch.full((1, 7), 3), torch.tensor([7]), torch.full((1, 3), 3))
    counts = counter.get_flop_counts()["Global"]
    expected = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]

    def operations(products):
        return sum(2 * inputs.numel() * linear(inputs).size(1) for linear, inputs in products)

    monkeypatch.setattr(floor, "_time", operations)
    assert floor.seconds(tmp_path / "model.pt", floor.Work(1, 1, 7, 3), 1, "best") == expected


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """A harness whose commands do not run. Its `commands` lists them."""
    monkeypatch.setattr(harness, "call_in_child", lambda *_: Machine("here", 2, None))
    monkeypatch.setattr(harness.models, "for_ctranslate2", lambda *_: tmp_path)
    monkeypatch.setattr(harness.os, "environ", {})
    bench = harness.Bench(parse_arguments(["beam", "--repeats", "3"]))
    bench.commands = []

    def pretend(command, log):
        bench.commands.append(" ".join(map(str, command)))
        rate = "4.00" if "--workers 2" in bench.commands[-1] else "2.00"
        return Run(speed_line("1", "0.0", rate), command_seconds=len(bench.commands))

    monkeypatch.setattr(harness, "run", pretend)
    return bench


def test_rows_share_a_command_within_a_turn_and_give_medians(bench):
    def row(bench):
        yield Figure("seconds", bench.run("it", ["a"]).command_seconds ** 2, high=3)

    table = report.markdown(bench.measure({"one": row, "other": row}))
    assert bench.commands == ["a"] * 3
    assert table.splitlines()[2] == "| one | seconds | 4.00x | at most 3.00x | no |"


def test_ctranslate2_gets_its_faster_layout(bench, tmp_path):
    def row(bench):
        yield Figure("seconds", bench.ctranslate2(harness.Job(tmp_path, [tmp_path], 8)).seconds)

    assert report.by_key(bench.measure({"row": row})) == {"row: seconds": 0.25}
    assert sum("--workers 1 --threads 2" in each for each in bench.commands) == 1
    assert sum("--workers 2 --threads 1" in each for each in bench.commands) == 3


def test_a_failed_row_or_an_absent_rival_is_never_shown_as_met(bench, tmp_path):
    def ensemble(bench):
        theirs = bench.ctranslate2(harness.Job(tmp_path, [tmp_path] * 2, 8))
        yield Figure("ratio", theirs.seconds / 2, low=1)

    def raising(error):
        raise error

    rows = {"a": lambda _: raising(BenchmarkError("no")), "b": lambda _: raising(Skipped("why"))}
    assert report.markdown(bench.measure(rows | {"c": ensemble})).splitlines()[2:] == [
        "| a | failed | not measured |  |  |",
        "| b | skipped: why | not measured |  |  |",
        "| c | ratio | not measured | at least 1.00x |  |",
    ]
    assert bench.failures == ["a: no"]


@pytest.mark.parametrize("suite", ["beam", "refine"])
def test_a_suite_draws_its_plot(suite, tmp_path):
    pytest.importorskip("matplotlib")
    figures = [Figure("decoding, over stock", 3), Figure("other", 20), Figure("absent", nan)]
    SUITES[suite].plot(dict.fromkeys(SUITES[suite].ROWS, figures), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("seed", range(5))
def test_phrases_are_whole_known_words_that_agree_with_the_reference(seed):
    reference, draw = "a b@@ c rare d e@@ f@@ g h", random.Random(seed)
    known = {*reference.split(), "x", "y@@"} - {"rare"}
    required = phrases.required_phrases(reference, known, draw)
    assert len(required) == 2
    for phrase in required:
        assert f" {phrases.joined(phrase)} " in " a bc rare d efg h "
        assert "rare" not in phrase
    avoided = phrases.avoided_phrases("a x <unk> y@@ h x", reference, known, draw)
    assert sorted(avoided) == ["x", "y@@ h"]


def test_phrases_are_counted_as_whole_words():
    assert phrases.count_present(["a@@ b c@@ d"], [["b", "a@@ b cd"]]) == 1
    assert phrases.count_listed(["a@@ b c@@ d"], ["d", "a@@ b cd"]) == 1
    assert phrases.count_present(["a bc d", "a b"], [["a b", "bc d"], ["a b", "d"]]) == 2
    assert phrases.count_listed(["a b a b", "ab c"], {"a b", "b", "b c", "a b a b"}) == 5


def small_checkpoint(folder, **settings):
    import torch
    from fairseq.data import Dictionary
    from fairseq.models.transformer import TransformerModel, base_architecture

    torch.manual_seed(0)
    args = Namespace(arch="transformer", task="translation", criterion="cross_entropy", **settings)
    vars(args).update(source_lang="a", target_lang="b", data=str(folder))
    vars(args).update(encoder_embed_dim=8, encoder_ffn_embed_dim=12)
    for stack in shapes.STACKS:
        vars(args).update({f"{stack}_layers": 1, f"{stack}_attention_heads": 2})
        vars(args).setdefault(f"{stack}_normalize_before", True)
    base_architecture(args)
    for language in "ab":
        (folder / f"dict.{language}.txt").write_text("".join(f"w{n} 1\n" for n in range(8)))
    words = Dictionary.load(str(folder / "dict.a.txt"))
    task = Namespace(source_dictionary=words, target_dictionary=words)
    model = TransformerModel.build_model(args, task).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5)
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state = {"optimizer_history": [history | {"num_updates": 0}], "extra_state": {}}
    torch.save({"args": args, "model": model.state_dict(), **state}, folder / "model.pt")
    return model


@pytest.mark.parametrize(
    "settings",
    [{}, {"share_all_embeddings": True, "encoder_learned_pos": True, "decoder_learned_pos": True}],
)
def test_a_grown_model_gives_the_small_ones_logits(settings, tmp_path):
    import torch
    from fairseq.checkpoint_utils import load_model_ensemble

    small, out = small_checkpoint(tmp_path, **settings), tmp_path / "out"
    out.mkdir()
    shapes.write_grown(tmp_path / "model.pt", tmp_path, shapes.Shape(3, 48, 4, 24, 40), out)
    [large], _ = load_model_ensemble([str(out / "model.pt")], {"data": str(out)})
    inputs = torch.tensor([[5, 9, 4, 2]]), torch.tensor([4]), torch.tensor([[2, 7, 6]])
    logits = large.eval()(*inputs)[0]
    assert (len(large.decoder.layers), large.decoder.embed_dim, logits.size(-1)) == (3, 48, 40)
    torch.testing.assert_close(logits[..., :12], small(*inputs)[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "width", "message"),
    [({"encoder_normalize_before": False}, 48, "pre-norm"), ({}, 40, "do not divide")],
)
def test_a_model_that_would_change_is_not_grown(settings, width, message, tmp_path):
    small_checkpoint(tmp_path, **settings)
    with pytest.raises(BenchmarkError, match=message):
        shapes.write_grown(tmp_path / "model.pt", tmp_path, shapes.Shape(3, width, 4, 24, 40), None)
