"""The benchmark's command line."""

import argparse
from pathlib import Path

from benchmarks import BUILD
from benchmarks.models import DEFAULT_SHARED
from benchmarks.systems import SYSTEMS
from benchmarks.targets import ROWS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.run",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument_group("the table of targets").add_argument
    add("--rows", nargs="+", choices=ROWS, metavar="ROW", help=f"only these: {', '.join(ROWS)}")
    add("--results", type=Path, default=BUILD / "bench" / "results", help="rows are saved here")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--prepare", action="store_true", help="only make the models and samples of the rows")
    only("--report", action="store_true", help="only join the saved rows")

    add = parser.add_argument_group("model").add_argument
    add("--data", type=Path, help="your own binarised data folder, with --path")
    add("--path", help="your own checkpoint, or a:b:c for an ensemble, whose first also runs alone")
    add("--shape", choices=["small", "base", "big"], help="of the reference model; base if unset")
    add("--shared", type=Path, default=DEFAULT_SHARED, help="the reference model's folder")

    add = parser.add_argument_group("cases").add_argument
    add("--subset", help="the split to sample; if unset, test or the row's own")
    add("--sentences", type=positive, help="in every row; if unset, two batches or more")
    add("--batch-sizes", type=positive, nargs="+", help="in sentences; 1, 32 and 128 if unset")
    add("--systems", nargs="+", choices=SYSTEMS, help="only these; ratios need stock")
    kinds = ["single", "ensemble"]
    add("--models", nargs="+", choices=kinds, help="one model or an ensemble; both if unset")
    add("--repeats", type=positive, default=1, help="the systems take turns; rows give the median")

    add = parser.add_argument_group("settings").add_argument
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto prefers a GPU")
    add("--threads", type=positive, help="for every system; torch's default if unset")
    add("--fp16", action="store_true", help="decode in half precision")
    add("--beam", type=positive, default=5, help="as in fairseq")
    add("--lenpen", type=float, default=1.0, help="as in fairseq")
    add("--max-len-b", type=positive, default=200, help="as in fairseq")
    subwords = ["subword_nmt", "sentencepiece", "none"]
    add("--post-process", choices=subwords, default="subword_nmt", help="as in fairseq")
    add("--plugin-flags", default="", help="for the plugin only: --plugin-flags='--engine generic'")

    args = parser.parse_args()
    if (args.data is None) != (args.path is None):
        parser.error("--data and --path go together")
    if args.path and args.shape:
        parser.error("--shape is for the reference model, and --path names another")
    args.is_grid = any([args.path, args.shape, args.batch_sizes, args.models, args.fp16])
    if args.is_grid:
        if args.rows or args.prepare or args.report:
            parser.error(
                "--rows, --prepare and --report are for the targets, whose cases are fixed"
            )
        args.shape = None if args.path else args.shape or "base"
        args.subset = args.subset or "test"
        args.batch_sizes = args.batch_sizes or [1, 32, 128]
        args.models = args.models or kinds
        args.systems = args.systems or ["stock", "plugin", "ctranslate2"]
    settings = ["sentences", "subset", "systems", "beam", "lenpen", "max_len_b", "plugin_flags"]
    args.changed = {
        name: value
        for name in [*settings, "post_process"]
        if (value := getattr(args, name)) != parser.get_default(name)
    }
    return args
