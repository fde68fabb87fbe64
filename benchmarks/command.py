"""Runs a fairseq command in its own process, and reads what it prints."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

Command = list[str | Path | int | float]

_SPEED_LINE = re.compile(r"Translated ([\d,]+) sentences .* in ([\d.]+)s \(([\d.]+) sentences/s")
_INTERACTIVE_LINE = re.compile(r"Total time: [\d.]+ seconds; translation time: ([\d.]+)")
_SENTENCE_LINE = re.compile(r"^([STH])-(\d+)\t(.*)$", re.MULTILINE)


class BenchmarkError(Exception):
    """A failure that its message explains without a traceback."""


@dataclass(frozen=True)
class Finished:
    stdout: str
    stderr: str
    seconds: float
    peak_rss_bytes: int

    @property
    def output(self) -> str:
        """Both streams: fairseq logs to either, depending on which packages are installed."""
        return f"{self.stdout}\n{self.stderr}"


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # in base 2, as printed


@dataclass(frozen=True)
class Transcript:
    """The output of `fairseq-generate` or `fairseq-interactive`, by sentence number."""

    sources: dict[int, str]
    references: dict[int, str]
    hypotheses: dict[int, list[Hypothesis]]  # best first
    decoding_seconds: float


def script(name: str) -> Path:
    """A command of this interpreter's environment, which need not be activated."""
    return Path(sysconfig.get_path("scripts")) / name


def user_dir_flags() -> Command:
    return ["--user-dir", run([script("fairseq-plugin"), "user-dir"]).stdout.strip()]


def run(command: Command, log: Path | None = None) -> Finished:
    """Run to the end and measure. `log` keeps the command line and all of its output.

    Linux starts a child's peak RSS at its parent's, so a caller must not import torch.
    """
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
    return Finished(stdout, stderr, seconds, usage.ru_maxrss * rss_unit)


def parse(output: str) -> Transcript:
    transcript = Transcript({}, {}, {}, decoding_seconds(output))
    for kind, number, rest in _SENTENCE_LINE.findall(output):
        if kind == "H":
            score, _, text = rest.partition("\t")
            transcript.hypotheses.setdefault(int(number), []).append(Hypothesis(text, float(score)))
        else:
            (transcript.sources if kind == "S" else transcript.references)[int(number)] = rest
    if not transcript.hypotheses:
        raise BenchmarkError("the command printed no translations (H- lines)")
    return transcript


def decoding_seconds(output: str) -> float:
    if line := _INTERACTIVE_LINE.search(output):
        return float(line[1])
    line = _SPEED_LINE.search(output)
    if line is None:
        raise BenchmarkError("the command printed no `Translated ...` line")
    sentences, seconds, rate = (float(figure.replace(",", "")) for figure in line.groups())
    # The time is rounded to 0.1 and the rate to 0.01: take the one with more digits.
    return sentences / rate if rate / 0.01 > seconds / 0.1 else seconds
