"""Beam search on a CPU, against CTranslate2 at its best and stock fairseq."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf, isnan
from pathlib import Path

from benchmarks import floor
from benchmarks.command import Run, Skipped
from benchmarks.harness import WHOLE, WORK, Bench, Job
from benchmarks.inputs import bart
from benchmarks.inputs.sample import sample_of, write_lines
from benchmarks.quality import bleu, same_text
from benchmarks.report import COUNT, DECIMAL, SHARE, Figure, Results

DEVICE = "cpu"
OVER_STOCK, OVER_CTRANSLATE2 = "decoding, over stock", "decoding, over CTranslate2"
# The plugin's flags, its kernels' backend, and the precision of CTranslate2 that it is held to.
PRECISIONS = {
    "fp32": ((), "best", "float32"),
    "fp16": (("--fp16",), "int16", "float32"),
    "int8": (("--quantize", "int8"), "int8", "int8"),
}


def precision(name: str, decoding: float, command: float, bench: Bench) -> Iterator[Figure]:
    """The base shape at batch 32. Stock is not timed here, since it takes minutes."""
    job, (flags, backend, their_precision) = bench.job("base", 640), PRECISIONS[name]
    stock, work = _stock_and_work(bench, job)
    theirs, ours = bench.ctranslate2(job, their_precision), bench.plugin(job, *flags)
    yield Figure(OVER_CTRANSLATE2, theirs.seconds / ours.seconds, low=decoding)
    yield _whole_command("CTranslate2", theirs, ours, command)
    if flags:
        gain = bench.plugin(job).seconds / ours.seconds
        yield Figure("decoding, over our fp32", gain, low=1.45 if name == "fp16" else -inf)
    yield _rate(ours)
    yield Figure("peak memory, MiB", ours.peak_rss / 2**20, COUNT)
    yield _over_floor(bench, job, work, ours, backend, high=inf if flags else 1.05)
    their_share = same_text(stock, theirs)
    least = {"fp32": 1, "fp16": 0.98, "int8": their_share}[name]
    yield Figure("lines equal to stock's in fp32", same_text(stock, ours), SHARE, low=least)
    yield Figure("CTranslate2's share of them", their_share, SHARE)
    yield Figure("BLEU, less stock's", bleu(ours) - bleu(stock), "{:+.2f}", low=-0.3)


def all_systems(
    model: str, sentences: int, batch_size: int, goal: float, bench: Bench
) -> Iterator[Figure]:
    job = bench.job(model, sentences, batch_size)
    theirs, ours, stock = bench.ctranslate2(job), bench.plugin(job), bench.stock(job)
    yield from _against_stock(stock, ours)
    yield Figure(OVER_CTRANSLATE2, theirs.seconds / ours.seconds, low=goal)


def int8_one_by_one(bench: Bench) -> Iterator[Figure]:
    job = bench.job("base", 64, batch_size=1)
    theirs, ours = bench.ctranslate2(job, "int8"), bench.plugin(job, *PRECISIONS["int8"][0])
    yield Figure(OVER_CTRANSLATE2, theirs.seconds / ours.seconds)
    yield _rate(ours)


def lstm(bench: Bench) -> Iterator[Figure]:
    job = bench.job("lstm", 500)
    ours, stock = bench.plugin(job), bench.stock(job)
    yield from _against_stock(stock, ours, 3)


def busy_core(bench: Bench) -> Iterator[Figure]:
    job = bench.job("base", 128)
    theirs_alone, ours_alone = bench.ctranslate2(job), bench.plugin(job)
    with bench.with_a_busy_core():
        theirs, ours = bench.ctranslate2(job), bench.plugin(job)
    their_loss = theirs.seconds / theirs_alone.seconds
    yield Figure(OVER_CTRANSLATE2, theirs.seconds / ours.seconds)
    yield Figure("time, over ours alone", ours.seconds / ours_alone.seconds, high=their_loss)
    yield Figure("CTranslate2's time, over its own alone", their_loss)


def start_up(bench: Bench) -> Iterator[Figure]:
    job = bench.job("base", 1)
    ours = bench.plugin(job, "--input-file", write_lines(WORK / "one.txt", job.sources[:1]))
    bare = bench.run("the import", [sys.executable, "-c", "import fairseq_cli.generate"])
    ratio = ours.command_seconds / bare.command_seconds
    yield Figure("time of one line, over importing `fairseq_cli.generate`", ratio, high=1.2)


def nllb(bench: Bench) -> Iterator[Figure]:
    """NLLB-600M's shape, whose output layer is most of the work."""
    job = bench.job("nllb", 32, batch_size=16)
    stock, work = _stock_and_work(bench, job)
    theirs = {each: bench.ctranslate2(job, each) for each in ("float32", "int8")}
    for name, (flags, backend, their_precision) in PRECISIONS.items():
        ours = bench.plugin(job, *flags)
        for figure in (
            Figure(OVER_CTRANSLATE2, theirs[their_precision].seconds / ours.seconds),
            _over_floor(bench, job, work, ours, backend),
            Figure("lines equal to stock's in fp32", same_text(stock, ours), SHARE),
        ):
            yield replace(figure, what=f"{name}: {figure.what}")


def summaries(bench: Bench) -> Iterator[Figure]:
    job = _bart_job(bench)
    ours = bench.plugin(job)
    # Left alone, fairseq blocks no n-grams without a CUDA extension, and writes other text.
    yield from _against_stock(bench.plugin(job, "--generator", "stock"), ours, 2.5)


def narrow_summaries(bench: Bench) -> Iterator[Figure]:
    """BART's weights have full rank, unlike a widened model's, so it shows what rounding does."""
    job = _bart_job(bench)
    exact = bench.plugin(job)
    for name in ("fp16", "int8"):
        ours = bench.plugin(job, *PRECISIONS[name][0])
        yield Figure(f"{name}: decoding, over our fp32", exact.seconds / ours.seconds)
        yield Figure(f"{name}: summaries equal to fp32's", same_text(exact, ours), SHARE)


def _bart_job(bench: Bench) -> Job:
    if bench.args.path:
        raise Skipped("it is for BART")
    folder = bart.convert()
    bench.note_inputs(f"{bart.MODEL}, on news articles")
    sample = sample_of(folder, "test", bench.args.sentences or 4)
    return Job(sample, [folder / "model.pt"], bench.args.batch_size or 4, bart.flags(folder))


def _stock_and_work(bench: Bench, job: Job) -> tuple[Run, floor.Work]:
    """Return stock's best translations, and the work that its whole n-best lists show."""
    lists = bench.stock_output(replace(job, flags=("--nbest", 1000)))
    return Run(f"{lists.output} ".replace("@@ ", "")), floor.work_of(lists)


def _over_floor(
    bench: Bench, job: Job, work: floor.Work, ours: Run, backend: str, high: float = inf
) -> Figure:
    least = bench.call(floor.seconds, job.checkpoints[0], work, job.batch_size, backend)
    return Figure("time, over the floor", ours.seconds / least, high=high)


def _against_stock(stock: Run, ours: Run, goal: float = -inf) -> Iterator[Figure]:
    yield Figure(OVER_STOCK, stock.seconds / ours.seconds, low=goal)
    yield _whole_command("stock", stock, ours)
    yield _rate(ours)
    yield Figure("peak memory, MiB", ours.peak_rss / 2**20, COUNT)
    yield Figure("peak memory, over stock's", ours.peak_rss / stock.peak_rss, high=1)
    yield Figure("lines equal to stock's", same_text(stock, ours), SHARE, low=1)


def _whole_command(rival: str, theirs: Run, ours: Run, goal: float = -inf) -> Figure:
    ratio = theirs.command_seconds / ours.command_seconds
    return Figure(f"whole command, over {rival}", ratio, low=goal)


def _rate(ours: Run) -> Figure:
    return Figure("sentences a second", len(ours.texts) / ours.seconds, DECIMAL)


ROWS = {
    "fp32": partial(precision, "fp32", 1.15, 1.05),
    "fp16": partial(precision, "fp16", 1.7, -inf),
    "int8": partial(precision, "int8", 1.8, 1.35),
    "batch-1": partial(all_systems, "base", 32, 1, 1),
    "batch-32": partial(all_systems, "base", 128, 32, 1),
    "small": partial(all_systems, "small", WHOLE, 32, 1.15),
    "int8-batch-1": int8_one_by_one,
    "lstm": lstm,
    "busy-core": busy_core,
    "start-up": start_up,
    "nllb": nllb,
    "bart": summaries,
    "bart-narrow": narrow_summaries,
}
PLOTTED = {
    "batch-1": "transformer-base, batch 1",
    "batch-32": "transformer-base, batch 32",
    "small": "a small transformer, batch 32",
    "lstm": "a small LSTM, batch 32",
    "bart": "BART-large-cnn, batch 4",
}


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(7, 3.2), layout="constrained")
    axes, rows = picture.subplots(), [row for row in PLOTTED if row in results]
    for place, row in enumerate(rows):
        values = {figure.what: figure.value for figure in results[row]}
        ours = values.get(OVER_STOCK, float("nan"))
        bars = [
            ("this plugin", "#c2410c", ours),
            ("CTranslate2", "#64748b", ours / values.get(OVER_CTRANSLATE2, float("nan"))),
            ("stock fairseq", "#cbd5e1", 1),
        ]
        for offset, (label, colour, value) in enumerate(bars, -1):
            if not isnan(value):
                label = "" if place else label
                drawn = axes.barh(place + offset * 0.27, value, 0.26, color=colour, label=label)
                axes.bar_label(drawn, fmt="%.1fx", padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [PLOTTED[row] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("decoding speed in fp32 on a CPU, as a multiple of stock fairseq's")
    axes.spines[["top", "right"]].set_visible(False)
    picture.legend(loc="outside upper right", ncols=3, frameon=False)
    picture.savefig(path, dpi=110)
