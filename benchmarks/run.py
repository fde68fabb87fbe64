"""Measure stock fairseq, the plugin and CTranslate2 in one run, and print a Markdown table.

By default it is the table of targets, with a plot. Rows are saved, so those measured separately
are joined. With --data and --path, --shape, --batch-sizes, --models or --fp16, it is one model's
table over batch sizes instead.
"""

import contextlib
import datetime
import json
import sys
from argparse import Namespace

from benchmarks import bart, floor, report
from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError
from benchmarks.grid import measure_grid
from benchmarks.machine import versions
from benchmarks.measuring import Bench, describe_runs, settle_hardware
from benchmarks.models import model_of_shape, sample_of
from benchmarks.options import parse_arguments
from benchmarks.quality import best_agreement, bleu
from benchmarks.systems import SYSTEMS, Case, Unsupported
from benchmarks.table import Measurement, Table
from benchmarks.targets import ROWS, Result, Row


def settings_of(row: Row, args: Namespace) -> Namespace:
    """The row's own settings, under those that the command line changed."""
    own = {"subset": row.subset, "sentences": row.sentences, **row.search}
    settings = Namespace(**vars(args) | own | args.changed)
    settings.systems = [system for system in row.systems if system in (args.systems or SYSTEMS)]
    settings.device, settings.fp16 = "cuda" if row.on_gpu else "cpu", row.on_gpu
    return settings


def prepare(row: Row, settings: Namespace) -> Case:
    """Make all that the row needs and that is not timed. It is kept for later runs."""
    flags: tuple[str, ...] = ()
    if row.model == "bart":
        data = bart.convert()
        checkpoint, flags = data / "model.pt", bart.flags(data, settings.max_len_b)
    else:
        data, checkpoint = model_of_shape(settings.shared, row.model, row.stored_in_fp16)
    sample = sample_of(data, settings.subset, settings.sentences, row.batch_size)
    case = Case(data, [checkpoint] * row.members, sample, flags, row.int8)
    if "ctranslate2" in settings.systems:
        with contextlib.suppress(Unsupported):  # its line of the table will say why
            SYSTEMS["ctranslate2"](case, settings)
    return case


def figures(run: Measurement, stock: Measurement | None, has_references: bool) -> Result:
    return {
        "decoding_seconds": run.transcript.decoding_seconds,
        "command_seconds": run.command_seconds,
        "peak_rss_bytes": run.peak_rss_bytes,
        "peak_gpu_bytes": run.peak_gpu_bytes,
        "bleu": bleu(run.transcript) if has_references else None,
        "same_text": stock and best_agreement(stock.transcript, run.transcript),
    }


def measure_row(name: str, args: Namespace, bench: Bench) -> Result:
    row, settings = ROWS[name], settings_of(ROWS[name], args)
    case = prepare(row, settings)
    runs = bench.run_case(name, case, settings)
    result: Result = {"sentences": case.sample.sentences}
    for system, run in runs.items():
        result[system] = figures(run, runs.get("stock"), has_references=row.model != "bart")
    if row.has_floor and "plugin" in runs:
        products = floor.products_of(case, settings)
        result |= call_in_child(floor.replay, case.checkpoints[0], products, case.int8)
    return result


def measure_targets(args: Namespace) -> bool:
    only_gpu = args.device == "cuda"
    machine = settle_hardware(args)
    names = args.rows or [name for name, row in ROWS.items() if row.on_gpu or not only_gpu]
    method = f"{machine.description}; {versions()}; {args.threads} threads; {datetime.date.today()}"
    method += f"; {describe_runs(args.repeats)}"
    method += "".join(f"; {name} {value}" for name, value in args.changed.items())
    table = Table(on_gpu=args.device == "cuda", file=sys.stderr)
    bench = Bench(machine, table)
    for name in names:
        row = ROWS[name]
        if row.on_gpu and args.device != "cuda":
            continue
        print(f"\n{name}: {row.title}", file=sys.stderr)
        try:
            if args.prepare:
                settings = settings_of(row, args)
                case = prepare(row, settings)
                if row.has_floor:
                    floor.products_of(case, settings)
                continue
            table.print_header()
            saved = args.results / f"{name}.json"
            saved.unlink(missing_ok=True)  # a failure must not leave an older figure in the table
            result = {"version": report.VERSION, "method": method, **measure_row(name, args, bench)}
            args.results.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps(result, indent=2), encoding="utf-8")
        except BenchmarkError as error:
            print(f"error: {error}", file=sys.stderr)
            bench.failed = True
    return not bench.failed


def main() -> None:
    args = parse_arguments(__doc__)
    try:
        succeeded = args.report or (measure_grid if args.is_grid else measure_targets)(args)
        if not args.is_grid and not args.prepare:
            report.write(args.results)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if succeeded else "error: a command failed; see its row")


if __name__ == "__main__":
    main()
