"""What surrounds the model: the real command, from file to file, with a model that costs nothing.

A rate is of the whole command, less the time of the same command on one line. So it counts
reading, encoding and writing, which the `Translated` line need not.
"""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.command import BenchmarkError, Run
from benchmarks.harness import WORK, Bench, Job
from benchmarks.inputs.cache import cached
from benchmarks.inputs.models import untrained
from benchmarks.inputs.sample import lines_of, sample_of, write_lines
from benchmarks.inputs.toys import binarise
from benchmarks.report import COUNT, Figure

DEVICE = "cpu"
LINES, STOCK_LINES, WORDS = 20_000, 2000, 100
MODEL = """
    --arch transformer --share-decoder-input-output-embed
    --encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 16
    --decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 16
    --encoder-attention-heads 1 --decoder-attention-heads 1
"""


def rate(output_format: str, bench: Bench) -> Iterator[Figure]:
    """Stock reads no text file, so it has the easier job: binarised lines, and its own timer."""
    job, lines = _job(bench), bench.args.sentences or LINES
    one, many = (_translate(bench, job, count, output_format) for count in (1, lines))
    ours = (lines - 1) / (many.command_seconds - one.command_seconds)
    stock = len(job.sources) / bench.stock(job).seconds
    yield Figure("sentences a second, from file to file", ours, COUNT)
    yield Figure("the same by its `Translated` line", lines / many.seconds, COUNT)
    yield Figure("from file to file, over stock's decoding alone", ours / stock)


def memory(bench: Bench) -> Iterator[Figure]:
    job, lines = _job(bench), bench.args.sentences or LINES
    few, many = (_translate(bench, job, count, "text") for count in (lines, 5 * lines))
    yield Figure("peak memory with five times the lines", many.peak_rss / few.peak_rss, high=1.1)


def _job(bench: Bench) -> Job:
    def write(out: Path) -> None:
        for name in ("train.src", "train.tgt", "test.src", "test.tgt"):
            write_lines(out / name, _random_lines(STOCK_LINES))
        binarise(out, ["train", "test"])

    bench.note_inputs("one layer of width 16 with random weights, on lines of 10 to 45 words")
    data = cached("random-lines", [], write, (STOCK_LINES, WORDS)) / "bin"
    sample = sample_of(data, "test", min(STOCK_LINES, bench.args.sentences or LINES))
    flags = "--beam", 2, "--match-source-len"
    return Job(sample, [untrained(data, MODEL)], bench.args.batch_size, flags)


def _random_lines(count: int) -> list[str]:
    draw, words = random.Random(1), [f"w{number}" for number in range(WORDS)]
    return [" ".join(draw.choices(words, k=draw.randint(10, 45))) for _ in range(count)]


def _translate(bench: Bench, job: Job, count: int, output_format: str) -> Run:
    source = write_lines(WORK / "pipeline" / f"{count}.txt", _random_lines(count))
    output = source.with_suffix(f".out.{output_format}")
    files = "--input-file", source, "--output-file", output, "--output-format", output_format
    finished = bench.plugin(job.plus(*files))
    if sum(map(bool, lines_of(output))) != count:
        raise BenchmarkError(f"{output} does not have {count:,} translations")
    return finished


ROWS = {
    "free-model": partial(rate, "text"),
    "free-model-jsonl": partial(rate, "jsonl"),
    "memory": memory,
}
