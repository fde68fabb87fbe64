"""One model of any kind, alone and as an ensemble, at several batch sizes."""

from argparse import Namespace
from pathlib import Path

from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError
from benchmarks.machine import Machine, versions
from benchmarks.measuring import WORK, Bench, settle_hardware
from benchmarks.models import model_of_shape
from benchmarks.sample import write_samples
from benchmarks.systems import Case
from benchmarks.table import Table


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


def measure_grid(args: Namespace) -> bool:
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
    bench = Bench(machine, table)
    for case in cases:
        bench.run_case(f"models-{len(case.checkpoints)}-batch-{case.sample.batch_size}", case, args)
    return not bench.failed
