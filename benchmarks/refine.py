"""BLEU against speed for iterative refinement, beside stock fairseq and beam search.

Any other flag goes to every fairseq-generate, for example `--cpu` or `--fp16`.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import BUILD
from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError, Command, parse, run, script, user_dir_flags
from benchmarks.machine import probe, versions
from benchmarks.models import DEFAULT_SHARED, shared_file
from benchmarks.quality import best_agreement, bleu

WORK = BUILD / "refine"
ROW = "| {:<32} | {:>10} | {:>11} | {:>5} | {:>11} | {:>8} | {:>9} |"


class Case(NamedTuple):
    series: str
    models: str
    flags: str
    iterations: int | None = None
    beam: int = 5
    beside_stock: bool = False


class Point(NamedTuple):
    case: Case
    bleu: float
    rate: float


def refinement(series: str, iterations: int, lengths: int, more: str = "") -> Case:
    models = "cmlm:prenorm" if "external" in more else "cmlm"
    flags = f"--task translation_lev --iter-decode-max-iter {iterations} {more}"
    flags += f" --iter-decode-with-beam {lengths}"
    return Case(series, models, flags, iterations, lengths, iterations == 4 and not more)


CASES = [
    *(refinement(f"CMLM, length beam {k}", n, k) for k in (1, 5) for n in (0, 2, 4, 9)),
    refinement("CMLM, likeliest lengths", 4, 5, "--length-beam likeliest"),
    refinement("CMLM, minimum Bayes risk", 4, 5, "--rerank-mbr"),
    refinement("CMLM, reranked by prenorm.pt", 4, 5, "--iter-decode-with-external-reranker"),
    *(Case("beam search, transformer.pt", "transformer", f"--beam {k}", beam=k) for k in (1, 5)),
]


def measure(case: Case, shared: Path, fairseq_flags: list[str]) -> Point:
    paths = (str(shared_file(shared, f"models/{name}.pt")) for name in case.models.split(":"))
    command: Command = [script("fairseq-generate"), shared_file(shared, "multi30k/bin")]
    command += ["--path", ":".join(paths), "--batch-size", 50, "--remove-bpe"]
    command += ["--required-batch-size-multiple", 1, *case.flags.split(), *fairseq_flags]
    ours = parse(run([*command, *user_dir_flags()], WORK / "plugin.log").output)
    point = Point(case, bleu(ours) or 0, len(ours.hypotheses) / ours.decoding_seconds)
    beside = ["", ""]
    if case.beside_stock:
        stock = parse(run(command, WORK / "stock.log").output)
        speed_up = stock.decoding_seconds / ours.decoding_seconds
        beside = [f"{speed_up:.2f}x", f"{best_agreement(stock, ours):.1%}"]
    cells = ["" if case.iterations is None else case.iterations, case.beam]
    print(ROW.format(case.series, *cells, f"{point.bleu:.2f}", f"{point.rate:.0f}", *beside))
    sys.stdout.flush()
    return point


def plot(points: list[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for series in dict.fromkeys(point.case.series for point in points):
        members = [point for point in points if point.case.series == series]
        axes.plot([p.rate for p in members], [p.bleu for p in members], "o-", label=series)
        for case, score, rate in members:
            label = f"beam {case.beam}" if case.iterations is None else str(case.iterations)
            axes.annotate(label, (rate, score), (5, 3), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="sentences/s (numbers are --iter-decode-max-iter)", ylabel="BLEU")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refine", description=__doc__)
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--shared", type=Path, default=DEFAULT_SHARED, help="the folder of the corpus and models")
    add("--plot", type=Path, default=WORK / "refinement.png", help="where to draw the table")
    args, fairseq_flags = parser.parse_known_args()
    machine = call_in_child(probe, "cpu" if "--cpu" in fairseq_flags else "auto")
    print(f"- Hardware: {machine.description}\n- Versions: {versions()}")
    print("- Method: all of `test` at batch 50, once, each in a new process with no warm-up.\n")
    print(
        ROW.format("decoder", "iterations", "beam", "BLEU", "sentences/s", "of stock", "same text")
    )
    print(ROW.format("---", *["---:"] * 6))
    try:
        plot([measure(case, args.shared, fairseq_flags) for case in CASES], args.plot)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    print(f"\nThe plot is {args.plot}")


if __name__ == "__main__":
    main()
