"""The jobs that take one pass over given tokens: scoring, perplexity and prompts."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.command import Run
from benchmarks.harness import WHOLE, WORK, Bench, Job
from benchmarks.inputs.cache import cached
from benchmarks.inputs.models import untrained
from benchmarks.inputs.sample import languages_of, write_lines
from benchmarks.quality import same_nbest, same_text
from benchmarks.report import SHARE, Figure

PROMPTS, PROMPT_TOKENS = 4, 200


def references(bench: Bench) -> Iterator[Figure]:
    job = _scoring_job(bench)
    theirs, ours, stock = bench.ctranslate2(job), bench.plugin(job), bench.stock(job)
    yield Figure("scoring, over CTranslate2", theirs.seconds / ours.seconds, low=1.1)
    yield Figure("scoring, over stock", stock.seconds / ours.seconds)
    yield Figure("peak memory, over stock's", ours.peak_rss / stock.peak_rss, high=1)
    yield Figure("scores within 0.001 of stock's", same_nbest(stock, ours), SHARE, low=0.995)


def references_in_int8(bench: Bench) -> Iterator[Figure]:
    job = _scoring_job(bench)
    in_fp32, in_int8 = bench.ctranslate2(job), bench.ctranslate2(job, "int8")
    ours = bench.plugin(job, "--quantize", "int8")
    yield Figure("scoring, over CTranslate2 in fp32", in_fp32.seconds / ours.seconds, low=2)
    yield Figure("scoring, over CTranslate2 in int8", in_int8.seconds / ours.seconds)


def perplexity(bench: Bench) -> Iterator[Figure]:
    job = _language_model_job(bench, "fairseq-eval-lm", "--tokens-per-sample", "128")
    ours, stock = bench.plugin(job), bench.stock(job)
    yield Figure("`fairseq-eval-lm`, over stock", stock.seconds / ours.seconds, low=1)
    difference = abs(_perplexity(ours) / _perplexity(stock) - 1)
    yield Figure("its perplexity's distance from stock's", difference, "{:.2%}", high=0.001)


def prompt(bench: Bench) -> Iterator[Figure]:
    bench.note_inputs("a language model of the base shape, with random weights")
    words = " ".join(bench.job("transformer", WHOLE).references).split()
    starts = range(0, PROMPTS * PROMPT_TOKENS, PROMPT_TOKENS)
    lines = [" ".join(words[start : start + PROMPT_TOKENS]) for start in starts]
    flags = ["--task", "language_modeling", "--input", str(write_lines(WORK / "prompts", lines))]
    flags += ["--buffer-size", "32", "--max-len-b", str(PROMPT_TOKENS + 5)]
    job = _language_model_job(bench, "fairseq-interactive", *flags)
    ours, stock = bench.plugin(job), bench.stock(job)
    yield Figure("decoding, over stock", stock.seconds / ours.seconds)
    yield Figure("lines equal to stock's", same_text(stock, ours), SHARE)


def _scoring_job(bench: Bench) -> Job:
    return bench.job("base", 640).plus("--score-reference")


def _language_model_job(bench: Bench, program: str, *flags: str) -> Job:
    """Return a job on a language model of the base shape. Its weights do not change its cost."""
    bench.note_inputs("a language model of the base shape, with random weights")
    sample = bench.job("base", 500).sample
    source, target = languages_of(sample)

    def keep_targets(out: Path) -> None:
        shutil.copyfile(sample / f"dict.{target}.txt", out / "dict.txt")
        for suffix in ("bin", "idx"):
            shutil.copyfile(
                sample / f"test.{source}-{target}.{target}.{suffix}", out / f"test.{suffix}"
            )

    data = cached("monolingual", [sample / "target.txt"], keep_targets)
    shape = "--task language_modeling --arch transformer_lm --tokens-per-sample 256"
    return Job(data, [untrained(data, shape)], bench.args.batch_size or 32, flags, program)


def _perplexity(run: Run) -> float:
    return float(re.findall(r"Perplexity: ([\d.]+)", run.output)[-1])


ROWS = {
    "references": references,
    "references-int8": references_in_int8,
    "eval-lm": perplexity,
    "prompt": prompt,
}
