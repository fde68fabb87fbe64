"""Measure stock fairseq, the plugin and CTranslate2 in one run, and print a Markdown table."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks import BUILD
from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError, Command, parse, run
from benchmarks.gpu_memory import GpuMemoryWatch
from benchmarks.machine import Machine, probe, versions
from benchmarks.models import model_of_shape
from benchmarks.options import parse_arguments
from benchmarks.sample import write_samples
from benchmarks.systems import SYSTEMS, Case, Unsupported
from benchmarks.table import Measurement, Table, median_of

WORK = BUILD / "bench"


def default_sentences(batch_size: int, decodes_quickly: bool) -> int:
    """Two batches or more. With the base shape, a whole run takes about 15 minutes on two cores."""
    count = max(2 * batch_size, 32 if batch_size < 8 else 128)
    return 8 * count if decodes_quickly else count


def choose_model(args: Namespace) -> tuple[Path, list[Path]]:
    if args.shape:
        data, checkpoint = model_of_shape(args.shared, args.shape)
        return data, [checkpoint]
    checkpoints = [Path(name) for name in args.path.split(":")]
    for path in [args.data, *checkpoints]:
        if not path.exists():
            raise BenchmarkError(f"{path} does not exist")
    return args.data, checkpoints


def settle_hardware(args: Namespace) -> Machine:
    """Resolve the device and the thread count, once, for every system."""
    machine = call_in_child(probe, args.device)
    if args.device == "cuda" and machine.gpu_uuid is None:
        raise BenchmarkError("--device cuda, but torch finds no GPU")
    args.device = "cuda" if machine.gpu_uuid else "cpu"
    args.threads = args.threads or machine.threads
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)
    return machine


def print_method(args: Namespace, machine: Machine, checkpoints: list[Path]) -> None:
    model = f"{args.shape} shape" if args.shape else args.path
    if "ensemble" in args.models and len(checkpoints) == 1:
        model += "; the ensemble is three copies of it"
    plugin_flags = f"; the plugin also has `{args.plugin_flags}`" if args.plugin_flags else ""
    print(
        f"- Hardware: {machine.description}\n"
        f"- Versions: {versions()}\n"
        f"- Model: {model}\n"
        f"- Settings: {args.device}, {'fp16' if args.fp16 else 'fp32'}, threads {args.threads}, "
        f"beam {args.beam}, length penalty {args.lenpen:g}, at most {args.max_len_b} tokens"
        f"{plugin_flags}\n"
        f"- Method: each system decodes the same batches of `{args.subset}`, sampled evenly over "
        "its lengths, in a new process with no warm-up. Decoding is the time of the `Translated` "
        "line, command runs from start to exit, and memory is the peak. Runs per row: "
        f"{args.repeats} (median). Ratios are to stock in the same run.\n"
    )


def measure(command: Command, machine: Machine, log: Path) -> Measurement:
    with GpuMemoryWatch(machine.gpu_uuid) as gpu:
        finished = run(command, log)
    transcript = parse(finished.output)
    return Measurement(transcript, finished.seconds, finished.peak_rss_bytes, gpu.peak_bytes)


def run_case(case: Case, args: Namespace, machine: Machine, table: Table) -> bool:
    """Print the case's rows, and return whether no command failed."""
    counts = [str(len(case.checkpoints)), str(case.sample.batch_size), str(case.sample.sentences)]
    repeats: dict[str, list[Measurement]] = {name: [] for name in SYSTEMS if name in args.systems}
    succeeded = True
    for repeat in range(1, args.repeats + 1):
        # The systems take turns, so that a drift in the machine's speed falls on all of them.
        for name in list(repeats):
            log = WORK / f"{name}-models-{counts[0]}-batch-{counts[1]}.log"
            try:
                repeats[name].append(measure(SYSTEMS[name](case, args), machine, log))
            except (Unsupported, BenchmarkError) as error:
                table.print_note([*counts, name], str(error))
                succeeded &= isinstance(error, Unsupported)
                del repeats[name]
                continue
            if repeat == args.repeats:
                stock = median_of(repeats["stock"]) if "stock" in repeats else None
                table.print_row([*counts, name], median_of(repeats[name]), stock)
    return succeeded


def benchmark(args: Namespace) -> bool:
    data, checkpoints = choose_model(args)
    machine = settle_hardware(args)
    quickly = args.device == "cuda" or args.shape == "small"
    counts = {size: args.sentences or default_sentences(size, quickly) for size in args.batch_sizes}
    samples = call_in_child(write_samples, data, args.subset, counts, WORK)
    members = {
        "single": checkpoints[:1],
        "ensemble": checkpoints if len(checkpoints) > 1 else checkpoints * 3,
    }
    cases = [Case(data, members[kind], sample) for kind in args.models for sample in samples]

    print_method(args, machine, checkpoints)
    table = Table(on_gpu=args.device == "cuda")
    table.print_header()
    outcomes = [run_case(case, args, machine, table) for case in cases]
    return all(outcomes)


def main() -> None:
    try:
        succeeded = benchmark(parse_arguments(__doc__))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if succeeded else "error: a command failed; see its row")


if __name__ == "__main__":
    main()
