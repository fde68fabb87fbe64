"""Run the GPU tests and the GPU benchmark within a time limit, and write one report.

Any flag that is not listed here goes to the benchmark, such as `--data DATA --path model.pt`.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from benchmarks import BUILD
from benchmarks.command import script
from benchmarks.suites import gpu

KEPT_LINES = 80  # of each step's output


class Step(NamedTuple):
    name: str
    command: list[str]
    share: float  # of the time limit, so that a step that hangs leaves time for the others
    environment: Mapping[str, str] | None = None


class Outcome(NamedTuple):
    verdict: str
    seconds: float = 0.0
    output: str = ""


def steps(flags: list[str], environment: Mapping[str, str] | None) -> Iterator[Step]:
    """Correctness comes first, and then the rows in the order of their importance."""
    yield Step("doctor", [str(script("fairseq-plugin")), "doctor"], 0.15, environment)
    tests = ["pytest", "-m", "gpu", "-n", str(min(4, os.cpu_count() or 1)), "-q", "--tb=short"]
    yield Step("tests", [sys.executable, "-m", *tests], 0.45)
    benchmark = [sys.executable, "-m", "benchmarks", "gpu", "--device", "cuda", *flags]
    yield Step("inputs", [*benchmark, "--rows", "first-run", "--prepare"], 0.3, environment)
    for row in gpu.ROWS:
        yield Step(f"benchmark: {row}", [*benchmark, "--rows", row], 0.25, environment)


def run(step: Step, seconds: float) -> Outcome:
    if seconds <= 0:
        return Outcome("not run, for lack of time")
    start = time.monotonic()
    with TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            step.command, stdout=log, stderr=log, env=step.environment, start_new_session=True
        )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "stopped at its time limit"
        finally:
            with contextlib.suppress(ProcessLookupError):  # its children would keep the GPU busy
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Outcome(verdict, time.monotonic() - start, "".join(log.readlines()[-KEPT_LINES:]))


def report(outcomes: Mapping[str, Outcome], is_rehearsal: bool) -> str:
    lines = ["# GPU check", ""]
    if is_rehearsal:
        lines += ["This is a rehearsal on the imitated device. Its times mean nothing.", ""]
    lines += ["| step | result | seconds |", "| --- | --- | ---: |"]
    lines += [
        f"| {name} | {each.verdict} | {each.seconds:.0f} |" for name, each in outcomes.items()
    ]
    for name, each in outcomes.items():
        if each.output:
            lines += ["", f"## {name}", "", *(f"    {line}" for line in each.output.splitlines())]
    return "\n".join([*lines, ""])


def check(plan: Iterator[Step], seconds: float, path: Path, is_rehearsal: bool) -> bool:
    """Return whether every step passed. The report is written again after each."""
    end, outcomes = time.monotonic() + seconds, dict[str, Outcome]()
    for step in plan:
        outcomes[step.name] = run(step, min(step.share * seconds, end - time.monotonic()))
        print(f"{step.name}: {outcomes[step.name].verdict}", flush=True)
        path.write_text(report(outcomes, is_rehearsal), encoding="utf-8")
    return all(each.verdict == "passed" for each in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--minutes", type=float, default=7.5, help="the time limit (default: 7.5)")
    add("--report", type=Path, default=BUILD / "gpu-report.md")
    add("--rehearse", action="store_true", help="use the imitated device")
    args, flags = parser.parse_known_args()
    for folder in (BUILD, args.report.parent):
        folder.mkdir(parents=True, exist_ok=True)
    import torch

    import imitated_cuda

    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("error: torch sees no GPU. To use the imitated one, pass ARGS=--rehearse")
    environment = imitated_cuda.child_environment(BUILD) if args.rehearse else None
    has_passed = check(steps(flags, environment), 60 * args.minutes, args.report, args.rehearse)
    print(f"The report is {args.report}")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
