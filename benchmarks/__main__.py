"""Run a suite of benchmarks, and print its figures as a Markdown table.

Any flag that is not listed here goes to every fairseq command, such as `--lenpen 0.6`.
"""

import argparse
import importlib
import json
import pkgutil
import sys
from pathlib import Path

from benchmarks import report, suites
from benchmarks.command import BenchmarkError
from benchmarks.harness import WORK, Bench
from benchmarks.inputs.shapes import SHAPES

SUITES = {
    name: importlib.import_module(f"{suites.__name__}.{name}")
    for _, name, _ in pkgutil.iter_modules(suites.__path__)
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    listing = (
        f"  {name}: {str(suite.__doc__).splitlines()[0]}\n    rows: {' '.join(suite.ROWS)}"
        for name, suite in SUITES.items()
    )
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["suites:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("suite", choices=SUITES, metavar="SUITE")
    add("--rows", nargs="+", metavar="ROW", help="only these")
    add("--repeats", type=positive, default=1, help="the systems take turns; figures are medians")
    add("--prepare", action="store_true", help="only make and cache what is not timed")
    add("--json", type=Path, help="also write the figures to this file")
    add("--data", type=Path, help="your own binarised data, with --path")
    add("--path", help="your own checkpoint, in place of each row's own")
    add("--shape", choices=SHAPES, help="grow the model, a small pre-norm transformer, to this")
    add("--subset", help="in place of each row's own")
    add("--sentences", type=positive, help="in place of each row's own")
    add("--batch-size", type=positive, help="in place of each row's own")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto prefers a GPU")
    add("--threads", type=positive, help="for every system (default: torch's)")
    add("--plugin-flags", default="", help="for the plugin only: --plugin-flags='--engine generic'")
    args, others = parser.parse_known_args(words)
    args.fairseq_flags = others
    if (args.data is None) != (args.path is None):
        parser.error("--data and --path go together")
    rows = SUITES[args.suite].ROWS
    if unknown := [name for name in args.rows or () if name not in rows]:
        parser.error(f"{args.suite} has no row {unknown[0]}: choose from {', '.join(rows)}")
    return args


def main() -> None:
    args = parse_arguments()
    suite = SUITES[args.suite]
    args.device = getattr(suite, "DEVICE", args.device)
    try:
        bench = Bench(args)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    results = bench.measure({name: suite.ROWS[name] for name in args.rows or suite.ROWS})
    if not args.prepare:
        print(f"{bench.method}\n\n{report.markdown(results)}")
        if args.json:
            args.json.write_text(json.dumps(report.by_key(results), indent=2) + "\n")
        if len(results.keys() & getattr(suite, "PLOTTED", ())) > 1 and not bench.failures:
            suite.plot(results, picture := WORK / f"{args.suite}.png")
            print(f"The plot is {picture}", file=sys.stderr)
    missed = [row for row, figures in results.items() if any(each.is_missed for each in figures)]
    if getattr(suite, "GOALS_ARE_REQUIRED", False):
        bench.failures += [f"{row}: a goal is missed" for row in missed]
    sys.exit("\n".join(f"error: {each}" for each in bench.failures) or None)


if __name__ == "__main__":
    main()
