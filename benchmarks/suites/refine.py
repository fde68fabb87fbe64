"""BLEU against speed for iterative refinement, beside stock fairseq and beam search."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import WHOLE, Bench, Row
from benchmarks.quality import bleu, same_text
from benchmarks.report import COUNT, DECIMAL, SHARE, Figure, Results


def decode(model: str, flags: str, beside_stock: bool, bench: Bench) -> Iterator[Figure]:
    job = bench.job(model, WHOLE, batch_size=50).plus(*flags.split())
    ours = bench.plugin(job)
    yield Figure("BLEU", bleu(ours), DECIMAL)
    yield Figure("sentences a second", len(ours.texts) / ours.seconds, COUNT)
    if beside_stock:
        stock = bench.stock(job)
        yield Figure("decoding, over stock", stock.seconds / ours.seconds)
        yield Figure("lines equal to stock's, which may leave masks", same_text(stock, ours), SHARE)


def cmlm(lengths: int, iterations: int, more: str = "", model: str = "cmlm") -> Row:
    flags = f"--task translation_lev --iter-decode-max-iter {iterations}"
    flags += f" --iter-decode-with-beam {lengths} {more}"
    return partial(decode, model, flags, iterations == 4 and not more)


# A name is a series of the plot, and then the number of iterations or the beam.
ROWS = {
    **{f"cmlm-lengths-{k}/{n}": cmlm(k, n) for k in (1, 5) for n in (0, 2, 4, 9)},
    "cmlm-likeliest-lengths/4": cmlm(5, 4, "--length-beam likeliest"),
    "cmlm-mbr/4": cmlm(5, 4, "--rerank-mbr"),
    "cmlm-reranked/4": cmlm(5, 4, "--iter-decode-with-external-reranker", "cmlm:transformer"),
    **{f"beam/{k}": partial(decode, "transformer", f"--beam {k}", False) for k in (1, 5)},
}
PLOTTED = list(ROWS)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(7, 4.2), layout="constrained")
    axes = picture.subplots()
    series: dict[str, list[tuple[float, float]]] = {}
    for row, (score, rate, *_) in results.items():
        name, number = row.split("/")
        series.setdefault(name, []).append(point := (rate.value, score.value))
        axes.annotate(number, point, (5, 3), textcoords="offset points", fontsize=8)
    for name, points in series.items():
        axes.plot(*zip(*points, strict=True), "o-", label=name)
    axes.set(
        xscale="log", xlabel="sentences/s (numbers are iterations, or the beam)", ylabel="BLEU"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:g}"[0] in "25" else "")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left")
    picture.savefig(path, dpi=110)
