"""Required and avoided phrases, and shortlists: what they do, and what they cost."""

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.command import Run, Skipped, Word, run, script
from benchmarks.harness import WHOLE, WORK, Bench, Job
from benchmarks.inputs import phrases, toys
from benchmarks.inputs.cache import cached
from benchmarks.inputs.sample import languages_of, lines_of, write_lines
from benchmarks.quality import bleu, corpus_bleu
from benchmarks.report import COUNT, DECIMAL, SHARE, Figure

AVOID_LIST_SIZE = 100_000


class Trial:
    """A sample in subwords, with phrases to require that are drawn from its references."""

    def __init__(self, bench: Bench, model: str, sentences: int):
        self.job = job = replace(bench.job(model, sentences), flags=())
        dictionary = job.sample / f"dict.{languages_of(job.sample)[1]}.txt"
        self.known = {line.split()[0] for line in lines_of(dictionary)}
        self.draw = random.Random(1)
        self.required = [phrases.required_phrases(r, self.known, self.draw) for r in job.references]

    def write(self, name: str, lines: list[str]) -> Path:
        return write_lines(WORK / "guided" / self.job.sample.name / name, lines)

    def interactive(self, name: str, lines: list[str]) -> Job:
        """fairseq-interactive sorts its whole buffer into batches by length."""
        flags = "--input", self.write(name, lines), "--buffer-size", max(len(lines), 1000)
        return replace(self.job, flags=flags, program="fairseq-interactive")

    def plain(self) -> Job:
        return self.interactive("plain.txt", self.job.sources)

    def texts(self, run: Run) -> list[str]:
        texts = run.texts
        return [texts.get(number, "") for number in range(len(self.required))]

    def bleu(self, what: str, texts: list[str]) -> Figure:
        joined = ([*map(phrases.joined, each)] for each in (texts, self.job.references))
        return Figure(f"BLEU {what}", corpus_bleu(*joined), DECIMAL)


def constraints(model: str, sentences: int, bench: Bench) -> Iterator[Figure]:
    trial = Trial(bench, model, sentences)
    pairs = zip(trial.job.sources, trial.required, strict=True)
    job = trial.interactive("constraints.txt", ["\t".join([line, *own]) for line, own in pairs])
    job = job.plus("--constraints", "ordered")
    ours, stock, plain = bench.plugin(job), bench.stock(job), bench.plugin(trial.plain())
    yield Figure("decoding, over stock's", stock.seconds / ours.seconds, low=3)
    yield Figure("time, over unconstrained", ours.seconds / plain.seconds, high=1.3)
    yield Figure("phrases present", _present(trial.texts(ours), trial.required), SHARE, low=1)
    for what, each in [("without", plain), ("with them", ours), ("of stock with them", stock)]:
        yield trial.bleu(what, trial.texts(each))


def records(bench: Bench) -> Iterator[Figure]:
    """Required and avoided phrases, from JSON Lines."""
    trial = Trial(bench, "transformer", 320)
    pairs = zip(trial.texts(bench.plugin(trial.plain())), trial.job.references, strict=True)
    avoided = [phrases.avoided_phrases(*pair, trial.known, trial.draw) for pair in pairs]
    lines = [
        json.dumps({"text": text, "constraints": required, "avoid": avoid})
        for text, required, avoid in zip(trial.job.sources, trial.required, avoided, strict=True)
    ]
    given = trial.write("records.jsonl", lines)
    bench.plugin(trial.job, "--input-file", given, "--output-file", given.with_suffix(".txt"))
    texts = lines_of(given.with_suffix(".txt"))
    yield Figure("required phrases present", _present(texts, trial.required), SHARE, low=1)
    yield Figure("avoided phrases present", _present(texts, avoided), SHARE, high=0)
    yield trial.bleu("with them", texts)


def avoid_list(bench: Bench) -> Iterator[Figure]:
    trial = Trial(bench, "transformer", 320)
    plain = bench.plugin(trial.plain())
    listed = phrases.avoid_list(trial.texts(plain), trial.known, AVOID_LIST_SIZE, trial.draw)
    ours = bench.plugin(trial.plain(), "--avoid-list", trial.write("avoid.txt", listed))
    before, after = (phrases.count_listed(trial.texts(each), listed) for each in (plain, ours))
    yield Figure(f"time with {len(listed):,} phrases, over none", ours.seconds / plain.seconds)
    yield Figure("listed phrases present without it", before, COUNT, low=1)
    yield Figure("and with it", after, COUNT, high=0)
    yield Figure("empty lines", trial.texts(ours).count(""), COUNT, high=0)


def shortlist_speed(bench: Bench) -> Iterator[Figure]:
    ours, plain = _with_and_without_shortlist(bench, bench.job("base", 128))
    yield Figure("decoding, over none", plain.seconds / ours.seconds, low=1.3)


def shortlist_bleu(bench: Bench) -> Iterator[Figure]:
    """The base shape is this model widened, and translates nearly as it does."""
    ours, plain = _with_and_without_shortlist(bench, bench.job("small", WHOLE))
    yield Figure("BLEU, less that with none", bleu(ours) - bleu(plain), "{:+.2f}", low=-0.2)


def _with_and_without_shortlist(bench: Bench, job: Job) -> tuple[Run, Run]:
    if bench.args.path:
        raise Skipped("it learns its lexicon from the made-up languages")
    corpus = [toys.corpus() / f"train.{language}" for language in ("src", "tgt")]
    learn: list[Word] = [script("fairseq-plugin"), "lexicon", *corpus, "--output"]
    lexicon = cached("lexicon", corpus, lambda out: run([*learn, out / "lexicon"])) / "lexicon"
    return bench.plugin(job, "--shortlist", lexicon), bench.plugin(job)


def _present(texts: list[str], lists: list[list[str]]) -> float:
    return phrases.count_present(texts, lists) / sum(map(len, lists))


ROWS = {
    "constraints": partial(constraints, "transformer", 320),
    "constraints-base": partial(constraints, "base", 96),
    "records": records,
    "avoid-list": avoid_list,
    "shortlist": shortlist_speed,
    "shortlist-bleu": shortlist_bleu,
}
