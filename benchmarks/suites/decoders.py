"""Searches other than the plain beam, and convolutional models."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.command import Word
from benchmarks.harness import WHOLE, WORK, Bench
from benchmarks.inputs.models import untrained
from benchmarks.inputs.sample import write_lines
from benchmarks.quality import bleu, chrf, same_nbest, same_text
from benchmarks.report import DECIMAL, SHARE, Figure


def greedy(bench: Bench) -> Iterator[Figure]:
    job = bench.job("transformer", WHOLE).plus("--beam", 1)
    ours, stock = bench.plugin(job, "--generator", "greedy"), bench.stock(job)
    yield Figure("decoding, over stock's `--beam 1`", stock.seconds / ours.seconds, low=3)
    yield Figure("lines equal to stock's", same_text(stock, ours), SHARE)


def diverse(flags: tuple[Word, ...], bench: Bench) -> Iterator[Figure]:
    plain = bench.job("transformer", 320).plus("--beam", 6, "--nbest", 6)
    job = plain.plus(*flags)
    cost = bench.plugin(job).seconds / bench.plugin(plain).seconds
    yield Figure("time, over the plain beam's", cost, high=1.5)
    ours, stock = bench.plugin(job), bench.stock(job)
    yield Figure("decoding, over stock", stock.seconds / ours.seconds, low=3)
    yield Figure("lists equal to stock's", same_nbest(stock, ours), SHARE, low=0.995)


def allowed_outputs(bench: Bench) -> Iterator[Figure]:
    """The list is every pair of two references: a million lines."""
    job = bench.job("transformer", WHOLE)
    references = [line for line in job.references if "<unk>" not in line]  # It would be refused.
    heads = [" ".join(line.split()[:6]) for line in references]
    lines = [*references, *(f"{head} {line}" for head in heads for line in references[1:])]
    listed = write_lines(WORK / "allowed.txt", lines)
    job = replace(job, flags=())  # the list is in subwords, and so is the output
    ours, plain = bench.plugin(job, "--allowed-outputs", listed), bench.plugin(job)
    yield Figure(f"time with {len(lines):,} lines, over none", ours.seconds / plain.seconds)
    extra = ours.command_seconds - plain.command_seconds
    yield Figure("seconds added to the command", extra, "{:.1f}")
    allowed, texts = set(lines), ours.texts.values()
    share = sum(text in allowed for text in texts) / len(job.references)
    yield Figure("outputs that are on the list", share, SHARE, low=1)


def minimum_bayes_risk(bench: Bench) -> Iterator[Figure]:
    """The best of 16 epsilon samples, by chrF against the others, beside a beam of 5."""
    job = bench.job("transformer", WHOLE)
    flags = "--sampling --sampling-epsilon 0.02 --beam 16 --nbest 16 --rerank-mbr"
    beam, sampled = bench.plugin(job), bench.plugin(job, *flags.split())
    for name, run in {"the beam": beam, "the samples": sampled}.items():
        yield Figure(f"BLEU of {name}", bleu(run), DECIMAL)
        yield Figure(f"chrF of {name}", chrf(run), DECIMAL)
    yield Figure("time, over the beam's", sampled.seconds / beam.seconds)


def convolutional(architecture: str, bench: Bench) -> Iterator[Figure]:
    """Random weights never end a sentence, so each has 15 tokens. They also make for near ties."""
    bench.note_inputs(f"{architecture}, with random weights")
    job = bench.job("transformer", 64).plus("--max-len-b", 15)
    job = replace(job, checkpoints=[untrained(job.sample, f"--arch {architecture}")])
    ours, stock = bench.plugin(job), bench.stock(job)
    yield Figure("decoding, over stock", stock.seconds / ours.seconds, low=1)
    yield Figure("lines equal to stock's", same_text(stock, ours), SHARE)


ROWS = {
    "greedy": greedy,
    "diverse-groups": partial(diverse, ("--diverse-beam-groups", 3)),
    "diverse-siblings": partial(diverse, ("--diversity-rate", 0.5)),
    "allowed-outputs": allowed_outputs,
    "epsilon-mbr": minimum_bayes_risk,
    "fconv": partial(convolutional, "fconv_iwslt_de_en"),
    "lightconv": partial(convolutional, "lightconv_iwslt_de_en"),
}
