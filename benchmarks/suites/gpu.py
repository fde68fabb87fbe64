"""Beam search on a GPU, with the big shape and the `long` subset."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import floor, gpu_profile
from benchmarks.command import Run, Skipped, user_dir_flags
from benchmarks.harness import WHOLE, Bench, Job
from benchmarks.quality import same_text
from benchmarks.report import COUNT, DECIMAL, SHARE, Figure

DEFAULT_TOKENS = 12000  # in a batch of fairseq's


def first_run(bench: Bench) -> Iterator[Figure]:
    """Triton compiles its kernels once, and keeps them on disk for the rows that follow."""
    job = _job(bench, 2, 1)
    for precision, flags in [("fp16", ["--fp16"]), ("fp32", [])]:
        seconds = bench.plugin(job, *flags).seconds
        yield Figure(f"seconds for two sentences in {precision}, with compiling", seconds, DECIMAL)


def in_fp16(sentences: int, batch_size: int, goal: float, bench: Bench) -> Iterator[Figure]:
    job = _job(bench, sentences, batch_size)
    theirs, half = bench.ctranslate2(job, "float16"), job.plus("--fp16")
    ours = bench.plugin(half)
    yield from _against_stock(bench.stock(half), ours, goal)
    yield Figure("decoding, over CTranslate2", theirs.seconds / ours.seconds, low=1.5)


def default_flags(bench: Bench) -> Iterator[Figure]:
    job = _job(bench, WHOLE, None)
    yield from _against_stock(bench.stock(job), bench.plugin(job), 6)


def over_floor(bench: Bench) -> Iterator[Figure]:
    job = _job(bench, WHOLE, None)
    work = floor.work_of(bench.plugin(replace(job, flags=("--nbest", 1000, "--fp16"))))
    batch_size = job.batch_size or DEFAULT_TOKENS * work.sentences // work.source_rows
    for name, dtype, flags in [("fp32", "float32", []), ("fp16", "float16", ["--fp16"])]:
        least = bench.call(
            floor.seconds, job.checkpoints[0], work, batch_size, "best", "cuda", dtype
        )
        ratio = bench.plugin(job, *flags).seconds / least
        yield Figure(f"time in {name}, over that of the products alone", ratio, high=2.5)


def profile(bench: Bench) -> Iterator[Figure]:
    job = _job(bench, WHOLE, None).plus("--fp16")
    card, host_seconds = bench.call(gpu_profile.profile, [*bench.command(job), *user_dir_flags()])
    yield Figure("the card's idle share, in fp16", card.idle_share, SHARE)
    yield Figure("the host's µs for a sentence", 1e6 * host_seconds / len(job.sources), COUNT)
    for name, share in card.longest:
        yield Figure(f"share of `{name[:80]}`", share, SHARE)


def ensemble(bench: Bench) -> Iterator[Figure]:
    job = _job(bench, 768, 32).plus("--fp16")
    three = bench.plugin(replace(job, checkpoints=[*job.checkpoints] * 3))
    yield Figure(
        "three models' time, over one's", three.seconds / bench.plugin(job).seconds, high=2
    )


def _job(bench: Bench, sentences: int, batch_size: int | None) -> Job:
    if not bench.on_gpu:
        raise Skipped("there is no GPU")
    return bench.job("big", sentences, batch_size, subset="test" if bench.args.path else "long")


def _against_stock(stock: Run, ours: Run, goal: float) -> Iterator[Figure]:
    yield Figure("decoding, over stock", stock.seconds / ours.seconds, low=goal)
    yield Figure("sentences a second", len(ours.texts) / ours.seconds, DECIMAL)
    yield Figure("peak GPU memory, over stock's", ours.peak_gpu / stock.peak_gpu, high=1.25)
    yield Figure("lines equal to stock's", same_text(stock, ours), SHARE)


ROWS = {
    "first-run": first_run,
    "batch-32": partial(in_fp16, 768, 32, 10),
    "default": default_flags,
    "profile": profile,
    "batch-1": partial(in_fp16, 32, 1, 15),
    "batch-128": partial(in_fp16, 2048, 128, 6),
    "floor": over_floor,
    "ensemble": ensemble,
}
