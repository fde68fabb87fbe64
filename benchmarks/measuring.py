"""Runs the systems on one case, in turns."""

import os
from argparse import Namespace

from benchmarks import BUILD
from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError, Command, parse, run
from benchmarks.gpu_memory import GpuMemoryWatch
from benchmarks.machine import Machine, probe
from benchmarks.systems import SYSTEMS, Case, Unsupported
from benchmarks.table import Measurement, Table, median_of

WORK = BUILD / "bench"


def settle_hardware(args: Namespace) -> Machine:
    """Resolve the device and the thread count, once, for every system."""
    machine = call_in_child(probe, args.device)
    if args.device == "cuda" and machine.gpu_uuid is None:
        raise BenchmarkError("--device cuda, but torch finds no GPU")
    args.device = "cuda" if machine.gpu_uuid else "cpu"
    args.threads = args.threads or machine.threads
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)
    return machine


def describe_runs(repeats: int) -> str:
    return f"median of {repeats} runs" if repeats > 1 else "one run"


class Bench:
    """A command that several cases share, such as stock's for fp32 and int8, runs once."""

    def __init__(self, machine: Machine, table: Table) -> None:
        self.failed = False
        self._machine = machine
        self._table = table
        self._measured: dict[tuple[object, ...], Measurement] = {}

    def run_case(self, name: str, case: Case, args: Namespace) -> dict[str, Measurement]:
        """Print a line for each system, and return the medians of those that ran."""
        counts = [len(case.checkpoints), case.sample.batch_size, case.sample.sentences]
        repeats: dict[str, list[Measurement]] = {s: [] for s in SYSTEMS if s in args.systems}
        medians = {}
        for repeat in range(1, args.repeats + 1):
            # The systems take turns, so that a drift in the machine's speed falls on all of them.
            for system in list(repeats):
                labels = [*map(str, counts), system]
                try:
                    command = SYSTEMS[system](case, args)
                    repeats[system].append(self._measure(command, repeat, f"{system}-{name}", args))
                except (Unsupported, BenchmarkError) as error:
                    self._table.print_note(labels, str(error))
                    self.failed |= isinstance(error, BenchmarkError)
                    del repeats[system]
                    continue
                if repeat == args.repeats:
                    medians[system] = median_of(repeats[system])
                    self._table.print_row(labels, medians[system], medians.get("stock"))
        return medians

    def _measure(self, command: Command, repeat: int, name: str, args: Namespace) -> Measurement:
        key = (repeat, *command)
        if key not in self._measured:
            with GpuMemoryWatch(self._machine.gpu_uuid if args.device == "cuda" else None) as gpu:
                finished = run(command, WORK / f"{name}.log")
            self._measured[key] = Measurement(
                parse(finished.output), finished.seconds, finished.peak_rss_bytes, gpu.peak_bytes
            )
        return self._measured[key]
