"""Decodes a sample of the test set's text, for the benchmark of guided search."""

import argparse
import json
import random
from pathlib import Path
from statistics import median
from typing import ClassVar, NamedTuple

from benchmarks import BUILD, phrases
from benchmarks.command import (
    Command,
    Finished,
    decoding_seconds,
    parse,
    run,
    script,
    user_dir_flags,
)
from benchmarks.models import model_of_shape, shared_file
from benchmarks.quality import corpus_bleu
from benchmarks.sample import spread

WORK = BUILD / "guided"
BATCH_SIZE, SEED = 32, 1
# Stock's constrained search is slow, so its rows get samples. BLEU needs the whole set.
SENTENCES = {"transformer.pt": 320, "base": 96, "whole": 1000}


class Output(NamedTuple):
    texts: list[str]  # in subwords
    seconds: float  # of decoding
    command_seconds: float


def _timed(texts: list[str], runs: list[Finished]) -> Output:
    seconds = median(decoding_seconds(each.output) for each in runs)
    return Output(texts, seconds, median(each.seconds for each in runs))


class Trial:
    """A model and a sample of the test set. A command that several rows need runs once a turn.

    A time is the median of the command's runs so far.
    """

    _finished: ClassVar[dict[Path, list[Finished]]] = {}

    def __init__(self, args: argparse.Namespace, model: str, whole: bool, turn: int) -> None:
        self.args, self.data = args, shared_file(args.shared, "multi30k/bin")
        self.turn = turn
        if model == "base":
            self.data, self.checkpoint = model_of_shape(args.shared, model)
        else:
            self.checkpoint = shared_file(args.shared, f"models/{model}")
        sources, references = (self._read(f"test.{language}") for language in ["en", "de"])
        count = args.sentences or SENTENCES["whole" if whole else model]
        chosen = spread([len(line.split()) for line in sources], count)
        self.sources, self.references = (
            [sources[n] for n in chosen],
            [references[n] for n in chosen],
        )
        self.known = {line.split()[0] for line in self._read("bin/dict.de.txt")}
        self.draw = random.Random(SEED)
        self.required = [
            phrases.required_phrases(r, self.known, self.draw) for r in self.references
        ]
        self.name = f"{model}, {len(chosen):,} sentences"
        self.folder = WORK / f"{model}-{len(chosen)}"

    def write(self, name: str, lines: list[str]) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return self.folder / name

    def decode(self, name: str, *flags: str | int | Path, lines: list[str] | None = None) -> Output:
        """With fairseq-interactive, which sorts its whole buffer into batches by length."""
        flags += ("--input", self.write(f"{name}.txt", lines or self.sources))
        flags += ("--buffer-size", max(BATCH_SIZE, len(self.sources)))
        runs = self._run("fairseq-interactive", name, *flags)
        transcript = parse(runs[-1].output)
        lists = (transcript.hypotheses.get(n) for n in range(len(self.sources)))
        texts = [nbest[0].text if nbest else "" for nbest in lists]
        return _timed(texts, runs)

    def decode_records(self, name: str, **keys: list[list[str]]) -> Output:
        records = [
            json.dumps({"text": text} | {key: values[n] for key, values in keys.items()})
            for n, text in enumerate(self.sources)
        ]
        given, written = self.write(f"{name}.jsonl", records), self.folder / f"{name}.out"
        runs = self._run("fairseq-generate", name, "--input-file", given, "--output-file", written)
        return _timed(written.read_text(encoding="utf-8").splitlines(), runs)

    def bleu(self, output: Output) -> float:
        return corpus_bleu(*([*map(phrases.joined, x)] for x in (output.texts, self.references)))

    def _run(self, program: str, name: str, *flags: str | int | Path) -> list[Finished]:
        log = self.folder / f"{name}.log"
        runs = self._finished.setdefault(log, [])
        if len(runs) <= self.turn:
            command: Command = [script(program), self.data, "--path", self.checkpoint]
            command += ["--batch-size", BATCH_SIZE, "--beam", self.args.beam, *flags]
            command += ["--cpu"] * (self.args.device == "cpu")
            command += [] if name.startswith("stock") else user_dir_flags()
            runs.append(run(command, log))
        return runs

    def _read(self, name: str) -> list[str]:
        file = shared_file(self.args.shared, f"multi30k/{name}")
        return file.read_text(encoding="utf-8").splitlines()
