"""The command that each system runs for one case."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.command import BenchmarkError, Command, script, user_dir_flags
from benchmarks.models import convert_for_ctranslate2
from benchmarks.sample import Sample


class Unsupported(Exception):
    """A case that a system cannot decode. Its row gives the reason."""


@dataclass(frozen=True)
class Case:
    data: Path
    checkpoints: list[Path]
    sample: Sample
    flags: tuple[str, ...] = ()  # for fairseq, with and without the plugin
    int8: bool = False  # for the systems that have it


def stock(case: Case, args: Namespace) -> Command:
    if "--no-repeat-ngram-size" in case.flags:
        # Left alone, fairseq blocks nothing without a CUDA extension, and writes other text.
        return [*generate(case, args), *user_dir_flags(), "--generator", "stock"]
    return generate(case, args)


def generate(case: Case, args: Namespace) -> Command:
    command: Command = [script("fairseq-generate"), *case.sample.fairseq_flags]
    command += ["--path", ":".join(map(str, case.checkpoints)), *_search_flags(args)]
    command += case.flags
    return command + ["--cpu"] * (args.device == "cpu") + ["--fp16"] * args.fp16


def plugin(case: Case, args: Namespace) -> Command:
    command = [*generate(case, args), *user_dir_flags(), *shlex.split(args.plugin_flags)]
    return command + ["--quantize", "int8"] * case.int8


def baseline(case: Case, args: Namespace) -> Command:
    """The plugin with one model, not quantised."""
    return plugin(replace(case, checkpoints=case.checkpoints[:1], int8=False), args)


def ctranslate2(case: Case, args: Namespace) -> Command:
    if len(case.checkpoints) > 1:
        raise Unsupported("has no ensembles")
    if args.fp16 and args.device == "cpu":
        raise Unsupported("has no fp16 on a CPU")
    if not script("ct2-fairseq-converter").exists():
        raise Unsupported("not installed")
    precision = "int8" if case.int8 else "float16" if args.fp16 else "float32"
    try:
        model = convert_for_ctranslate2(case.checkpoints[0], case.data, case.sample, precision)
    except BenchmarkError as error:
        raise Unsupported(f"cannot convert this model: {error}") from error
    return [
        *(sys.executable, "-m", "benchmarks.ctranslate2_generate", model, case.sample.batches_file),
        *("--device", args.device, "--compute-type", precision, "--threads", args.threads),
        *_search_flags(args),
    ]


def _search_flags(args: Namespace) -> Command:
    return [
        *("--beam", args.beam, "--lenpen", args.lenpen, "--max-len-b", args.max_len_b),
        *("--post-process", args.post_process),
    ]


SYSTEMS: dict[str, Callable[[Case, Namespace], Command]] = {
    "stock": stock,
    "plugin": plugin,
    "baseline": baseline,
    "ctranslate2": ctranslate2,
}
