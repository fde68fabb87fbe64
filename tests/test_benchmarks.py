"""The parsing and comparison logic behind the benchmarks' figures."""

import sys
from pathlib import Path

import pytest

from benchmarks.command import BenchmarkError, Hypothesis, Transcript, parse, run
from benchmarks.ctranslate2_generate import post_process
from benchmarks.grid import default_sentences
from benchmarks.quality import best_agreement, bleu, nbest_agreement, nbest_differences
from benchmarks.sample import spread
from benchmarks.table import Measurement, Table, median_of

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


def transcript(*lists: list[tuple[str, float]], seconds: float = 1.0) -> Transcript:
    hypotheses = {n: [Hypothesis(*pair) for pair in nbest] for n, nbest in enumerate(lists)}
    return Transcript({}, {}, hypotheses, seconds)


def test_parse_keeps_the_whole_list_with_its_empty_hypothesis() -> None:
    parsed = parse(OUTPUT + speed_line("1", "0.5", "2.00"))
    assert parsed.sources == {7: "a dog"}
    assert parsed.references == {7: "ein hund"}
    assert parsed.hypotheses == {7: [Hypothesis("ein hund", -0.25), Hypothesis("", float("-inf"))]}


@pytest.mark.parametrize(
    ("line", "seconds"),
    [(speed_line("1,000", "0.1", "8000.00"), 0.125), (speed_line("2", "44.4", "0.05"), 44.4)],
)
def test_decoding_time_comes_from_the_more_precise_figure(line: str, seconds: float) -> None:
    assert parse(OUTPUT + line).decoding_seconds == pytest.approx(seconds)


@pytest.mark.parametrize("output", [OUTPUT, speed_line("1", "0.5", "2.00")])
def test_incomplete_output_is_refused(output: str) -> None:
    with pytest.raises(BenchmarkError, match="printed no"):
        parse(output)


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
    assert nbest_differences(stock, transcript(other)) == ([] if same else [0])


def test_best_agreement_ignores_scores_and_later_hypotheses() -> None:
    stock = transcript([("a", -1.0), ("b", -2.0)], [("c", -1.0)])
    assert best_agreement(stock, transcript([("a", -5.0)], [("d", -1.0)])) == 0.5


def test_a_sentence_lost_on_either_side_counts_against_agreement() -> None:
    whole, part = transcript([("a", -1.0)], [("", -1.0)]), transcript([("a", -1.0)])
    for agreement in [best_agreement, nbest_agreement]:
        assert agreement(whole, part) == agreement(part, whole) == 0.5


def test_bleu_pairs_by_sentence_number_and_needs_references() -> None:
    output = transcript([("a b c d", -1.0)], [("e f g h", -1.0)])
    assert bleu(output) is None
    output.references.update({1: "e f g h", 0: "a b c d"})
    assert bleu(output) == pytest.approx(100)


def test_a_sample_spans_the_lengths() -> None:
    lengths = [37 * n % 100 for n in range(100)]
    assert sorted(lengths[index] for index in spread(lengths, 5)) == [10, 30, 50, 70, 90]
    assert spread(lengths, 500) == list(range(100))


@pytest.mark.parametrize("batch_size", [1, 32, 128, 512])
def test_every_batch_size_gets_two_full_batches(batch_size: int) -> None:
    assert default_sentences(batch_size, decodes_quickly=False) >= 2 * batch_size


def test_a_row_gives_medians_and_ratios_to_stock(capsys: pytest.CaptureFixture[str]) -> None:
    def measurement(seconds: float, mebibytes: int) -> Measurement:
        output = transcript([("a", -1.0)], seconds=seconds)
        return Measurement(output, seconds + 4, mebibytes * 2**20, None)

    ours = median_of([measurement(1, 50), measurement(9, 40), measurement(2, 90)])
    Table(on_gpu=False).print_row(["1", "32", "64", "plugin"], ours, measurement(8, 100))
    cells = capsys.readouterr().out.replace("|", " ").split()
    assert cells[4:] == ["2.00", "4.00x", "6.0", "2.00x", "50", "0.50x", "-", "100.0%"]


@pytest.mark.parametrize("subwords", ["subword_nmt", "sentencepiece", "none"])
def test_ctranslate2_output_is_joined_as_fairseq_joins_it(subwords: str) -> None:
    from fairseq.data import data_utils

    text = "\u2581ein hun@@ d \u2581bell@@"
    assert post_process(text, subwords) == data_utils.post_process(text, subwords)
