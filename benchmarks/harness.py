"""The one harness. A row asks it to run a job on each system, and yields figures from the runs."""

import contextlib
import datetime
import os
import shlex
import subprocess
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from math import nan
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import BUILD
from benchmarks.command import (
    BenchmarkError,
    Run,
    Skipped,
    Word,
    call_in_child,
    run,
    script,
    user_dir_flags,
)
from benchmarks.inputs import models
from benchmarks.inputs.cache import cached
from benchmarks.inputs.sample import languages_of, lines_of, sample_of
from benchmarks.machine import GpuMemoryWatch, probe, versions
from benchmarks.report import Figure, Results, medians

WORK = BUILD / "bench"
WHOLE = 10**9  # as a number of sentences

Row = Callable[["Bench"], Iterator[Figure]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Job:
    """What every system is asked to do."""

    sample: Path  # a data folder: see `sample_of`
    checkpoints: Sequence[Path]
    batch_size: int | None  # None leaves fairseq's default, of 12,000 tokens
    flags: tuple[Word, ...] = ()
    program: str = "fairseq-generate"

    def plus(self, *flags: Word) -> "Job":
        return replace(self, flags=self.flags + flags)

    @property
    def sources(self) -> list[str]:
        return lines_of(self.sample / "source.txt")

    @property
    def references(self) -> list[str]:
        return lines_of(self.sample / "target.txt")


class Bench:
    """A command that several rows need runs once in each turn."""

    def __init__(self, args: Namespace):
        self.args = args
        self.machine = call_in_child(probe, "cpu" if "--cpu" in args.fairseq_flags else args.device)
        self.on_gpu = self.machine.gpu_uuid is not None
        if args.device == "cuda" and not self.on_gpu:
            raise BenchmarkError("--device cuda, but torch finds no GPU")
        self.threads = args.threads or self.machine.threads
        if args.threads:
            os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)
        self.failures: list[str] = []
        self._row = ""
        self._inputs: dict[str, str] = {}
        self._runs: dict[tuple[Word, ...], Run] = {}
        self._best_layouts: dict[tuple[Word, ...], tuple[int, int]] = {}

    @property
    def method(self) -> str:
        runs = f"median of {self.args.repeats} runs" if self.args.repeats > 1 else "one run"
        inputs = "".join(f"\n- {row}: {each}" for row, each in self._inputs.items())
        return (
            f"`python -m benchmarks {shlex.join(sys.argv[1:])}`: {self.machine.description}; "
            f"{versions()}; {self.threads} threads; {runs}; {datetime.date.today()}\n{inputs}"
        )

    def measure(self, rows: dict[str, Row]) -> Results:
        """Run the rows in turns, so that a drift in the machine's speed falls on every system."""
        turns: dict[str, list[list[Figure]]] = {name: [] for name in rows}
        ended: Results = {}
        for _ in range(self.args.repeats):
            self._runs.clear()
            for self._row in [name for name in rows if name not in ended]:
                try:
                    turns[self._row].append(list(rows[self._row](self)))
                except Skipped as reason:
                    ended[self._row] = [Figure(f"skipped: {reason}", nan)]
                except Exception as error:  # the other rows are still worth having
                    if not isinstance(error, BenchmarkError):
                        traceback.print_exc()
                    self.failures.append(f"{self._row}: {error}")
                    ended[self._row] = [Figure("failed", nan)]
        return {name: ended.get(name) or medians(turns[name]) for name in rows}

    def job(
        self, model: str, sentences: int, batch_size: int | None = 32, subset: str = "test"
    ) -> Job:
        """Return a job on one of our models (see `own_model`), or on the user's in its place."""
        if self.args.path:
            chosen = models.users_model(self.args.data, self.args.path, self.args.shape)
        else:
            chosen = models.own_model(self.args.shape or model)
        self.note_inputs(chosen.description)
        subset, sentences = self.args.subset or subset, self.args.sentences or sentences
        sample = sample_of(chosen.data, subset, sentences)
        job = Job(sample, chosen.checkpoints, self.args.batch_size or batch_size)
        return job.plus("--post-process", "subword_nmt")

    def note_inputs(self, description: str) -> None:
        """Record the model and text of this row, which are printed above the table."""
        self._inputs.setdefault(self._row, description)

    def stock(self, job: Job) -> Run:
        return self.run("stock", self.command(job))

    def plugin(self, job: Job, *flags: Word) -> Run:
        own = [*user_dir_flags(), *flags, *shlex.split(self.args.plugin_flags)]
        return self.run(" ".join(map(str, ["plugin", *flags])), [*self.command(job), *own])

    def ctranslate2(self, job: Job, precision: str = "float32") -> Run:
        """Run it as one worker of all threads, and as a worker for each. Return the faster run.

        Later turns run only the layout that won the first.
        """
        with self._as_rival("CTranslate2"):
            if len(job.checkpoints) > 1:
                raise Skipped("it has no ensembles")
            model = models.for_ctranslate2(job.checkpoints[0], job.sample, precision)
            command: list[Word] = [sys.executable, "-m", "benchmarks.ctranslate2_driver", model]
            command += [job.sample, "--compute-type", precision, *self._flags(job)]
            command += ["--device", "cuda" if self.on_gpu else "cpu"]
            key = (self._row, *command)
            layouts = [(2, 1) if self.on_gpu else (self.threads, 1), (1, self.threads)]
            runs = {
                (workers, threads): self.run(
                    f"CTranslate2 {precision}, {workers} x {threads} threads",
                    [*command, "--workers", workers, "--threads", threads],
                )
                for workers, threads in (
                    [self._best_layouts[key]] if key in self._best_layouts else layouts
                )
            }
            self._best_layouts[key] = min(runs, key=lambda layout: runs[layout].seconds)
            return runs[self._best_layouts[key]]
        return Run()

    def stock_output(self, job: Job) -> Run:
        """Return what stock prints, for its text alone. It is kept on disk from run to run."""
        command = self.command(job)
        settings = command[1:], version("torch"), version("fairseq")
        folder = cached("stock", job.checkpoints, lambda out: run(command, out / "log"), settings)
        return Run((folder / "log").read_text(encoding="utf-8"))

    def command(self, job: Job) -> list[Word]:
        command: list[Word] = [script(job.program), job.sample]
        command += ["--path", ":".join(map(str, job.checkpoints))]
        if (job.sample / "languages").exists():
            source, target = languages_of(job.sample)
            command += ["--source-lang", source, "--target-lang", target]
        command += ["--required-batch-size-multiple", 1, *self._flags(job)]
        return command + ["--cpu"] * (not self.on_gpu)

    def run(self, label: str, command: Sequence[Word]) -> Run:
        """Measure any command. Its output is kept under build/bench."""
        self._stop_if_preparing()
        if (key := tuple(command)) not in self._runs:
            log = WORK / self.args.suite / f"{self._row}-{len(self._runs)}.log"
            with GpuMemoryWatch(self.machine.gpu_uuid) as gpu:
                finished = run(command, log)
            self._runs[key] = replace(finished, peak_gpu=gpu.peak)
            cost = f"{finished.command_seconds:.1f} s, {finished.peak_rss / 2**20:,.0f} MiB"
            print(f"{self._row}: {label}: {cost}", file=sys.stderr, flush=True)
        return self._runs[key]

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function that measures something itself, in a new process."""
        self._stop_if_preparing()
        return call_in_child(function, *arguments)

    @contextlib.contextmanager
    def with_a_busy_core(self) -> Iterator[None]:
        runs, self._runs = self._runs, {}
        with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as other:
            try:
                yield
            finally:
                other.kill()
                self._runs = runs

    def _flags(self, job: Job) -> list[Word]:
        batch: list[Word] = ["--batch-size", job.batch_size] if job.batch_size else []
        return [*batch, *job.flags, *(each for each in self.args.fairseq_flags if each != "--cpu")]

    def _stop_if_preparing(self) -> None:
        if self.args.prepare:
            raise _Prepared

    @contextlib.contextmanager
    def _as_rival(self, name: str) -> Iterator[None]:
        """A rival that does not run leaves its own figures unmeasured, and the row goes on."""
        try:
            yield
        except _Prepared:
            pass
        except Skipped as reason:
            print(f"{self._row}: {name} is left out, since {reason}", file=sys.stderr)
        except BenchmarkError as error:
            self.failures.append(f"{self._row}: {name}: {error}")


class _Prepared(Skipped):
    """Under --prepare, a row ends at the first timed run of ours. So its rivals come first."""
