"""Runs a command in a process of its own, measures it, and reads what fairseq prints."""

import functools
import logging
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from math import nan
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple, TypeVar

Word = str | Path | int | float
Result = TypeVar("Result")

_RATE_LINE = re.compile(r"(?:Translated|Evaluated) ([\d,]+) .* in ([\d.]+)s \(([\d.]+) \w+/s")
_INTERACTIVE_LINE = re.compile(r"Total time: [\d.]+ seconds; translation time: ([\d.]+)")


class BenchmarkError(Exception):
    """A failure that its message explains without a traceback."""


class Skipped(Exception):
    """Says why a row or a system does not apply here."""


class Hypothesis(NamedTuple):
    text: str
    score: float  # in base 2, as printed


@dataclass(frozen=True)
class Run:
    """A finished command. The defaults stand for a rival that did not run."""

    output: str = ""  # both streams, since fairseq logs to either
    command_seconds: float = nan
    peak_rss: float = nan  # in bytes
    peak_gpu: float = nan
    cpu_seconds: float = nan  # of all its threads and child processes

    @property
    def seconds(self) -> float:
        """The time of decoding, as the command reports it."""
        if not self.output:
            return nan
        if line := _INTERACTIVE_LINE.search(self.output):
            return float(line[1])
        if not (line := _RATE_LINE.search(self.output)):
            raise BenchmarkError("the command printed no `Translated ...` line")
        count, seconds, rate = (float(figure.replace(",", "")) for figure in line.groups())
        # The time is rounded to 0.1 and the rate to 0.01: take the one with more digits.
        return count / rate if rate / 0.01 > seconds / 0.1 else seconds

    def lines(self, kind: str) -> list[tuple[int, str]]:
        """Return the sentence number and the rest of each S-, T-, H- or P- line."""
        found = re.findall(rf"^{kind}-(\d+)\t(.*)$", self.output, re.MULTILINE)
        return [(int(number), rest) for number, rest in found]

    @functools.cached_property
    def hypotheses(self) -> dict[int, list[Hypothesis]]:
        """Each sentence's, best first."""
        lists: dict[int, list[Hypothesis]] = {}
        for number, rest in self.lines("H"):
            score, _, text = rest.partition("\t")
            lists.setdefault(number, []).append(Hypothesis(text, float(score)))
        if self.output and not lists:
            raise BenchmarkError("the command printed no translations (H- lines)")
        return lists

    @property
    def texts(self) -> dict[int, str]:
        return {number: nbest[0].text for number, nbest in sorted(self.hypotheses.items())}


def script(name: str) -> Path:
    """Return a command of this interpreter's environment, which need not be activated."""
    return Path(sysconfig.get_path("scripts")) / name


@functools.cache
def user_dir_flags() -> tuple[str, str]:
    return "--user-dir", subprocess.check_output(
        [script("fairseq-plugin"), "user-dir"], text=True
    ).strip()


def run(command: Sequence[Word], log: Path | None = None) -> Run:
    """Run a command to its end. `log` keeps the command line and all of its output."""
    words = [str(word) for word in command]
    with TemporaryFile("w+", encoding="utf-8") as out, TemporaryFile("w+", encoding="utf-8") as err:
        start = time.perf_counter()
        process = subprocess.Popen(words, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        stdout, stderr = out.read(), err.read()
    if log is not None:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(f"$ {shlex.join(words)}\n{stdout}{stderr}", encoding="utf-8")
    if process.returncode != 0:
        cause = (stderr.strip() or stdout.strip()).rpartition("\n")[2]
        where = f" (see {log})" if log else ""
        name = Path(words[0]).name
        raise BenchmarkError(f"{name} exited with {process.returncode}: {cause}{where}")
    rss_unit = 1 if sys.platform == "darwin" else 1024
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Run(f"{stdout}\n{stderr}", seconds, usage.ru_maxrss * rss_unit, cpu_seconds=cpu_seconds)


def call_in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    """Keep torch out of this process, since Linux starts a child's peak RSS at its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn"), logging.disable, (logging.INFO,)) as pool:
        return pool.submit(function, *arguments).result()
