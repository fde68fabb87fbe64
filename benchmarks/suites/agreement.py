"""Whether whole 5-best lists equal stock's in fp32: the same text, and scores within 0.001."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.harness import WHOLE, Bench
from benchmarks.inputs import bart
from benchmarks.quality import same_nbest
from benchmarks.report import SHARE, Figure

GOALS_ARE_REQUIRED = True


def lists(model: str, engines: list[str], bench: Bench) -> Iterator[Figure]:
    job = replace(bench.job(model, WHOLE), flags=("--nbest", 5))
    stock = bench.stock_output(job)
    for engine in engines:
        ours = bench.plugin(job, "--engine", engine)
        yield Figure(f"{engine} engine", same_nbest(stock, ours), SHARE, low=0.995)


def batch_sizes(bench: Bench) -> Iterator[Figure]:
    job = bench.job("transformer", 96).plus("--nbest", 5)
    same = same_nbest(bench.plugin(job), bench.plugin(replace(job, batch_size=1)))
    yield Figure("batch 1 and batch 32", same, SHARE, low=0.995)


def bart_conversion(bench: Bench) -> Iterator[Figure]:
    difference = bench.call(bart.logit_difference, bart.convert())
    yield Figure("largest difference from transformers' logits", difference, "{:.1e}", high=1e-3)


ROWS = {
    "transformer": partial(lists, "transformer", ["fast", "generic"]),
    "postnorm": partial(lists, "postnorm", ["fast", "generic"]),
    "transformer:postnorm": partial(lists, "transformer:postnorm", ["fast", "generic"]),
    "lstm": partial(lists, "lstm", ["auto"]),
    "transformer:lstm": partial(lists, "transformer:lstm", ["auto", "generic"]),
    "batch-sizes": batch_sizes,
    "bart-conversion": bart_conversion,
}
