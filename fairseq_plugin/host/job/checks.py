"""Refuses a job whose flags cannot work together, and names those that will have no effect."""

import os
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import shards
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.host.job.ranks import Ranks
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.fields import flag
from fairseq_plugin.options.job import READ

ONLY_IN_JSON = ("nbest", "print_alignment", "print_step", "retain_iter_history")


def check_job(cfg: Any, options: GenerationOptions, ranks: Ranks) -> None:
    if options.input_file is None:
        if options.replace_unk is not None and cfg.dataset.dataset_impl != "raw":
            raise UsageError(
                "--replace-unk needs the source's words: pass --input-file, or --dataset-impl raw"
            )
    elif options.reference_file is None:
        for needy in options.changed("score_reference", "prefix_size"):
            raise UsageError(f"{needy} needs --reference-file")
    for name in (*READ, "output_file", "report_file"):
        if os.path.isdir(path := getattr(options, name) or ""):
            raise UsageError(f"{flag(name)} {path} is a folder")
        if name in READ and is_stream(path) and (options.resume or ranks.size > 1):
            reader = "--resume" if options.resume else "torchrun"
            raise UsageError(f"{reader} needs {flag(name)} to be a file, and {path} is a stream")
    if options.resume and is_stream(options.output_file):
        raise UsageError(f"--resume needs a file, and {options.output_file} is a stream")
    if options.lattice_file and (options.resume or ranks.size > 1):
        raise UsageError("--lattice-file is written by one unbroken run, in one process")
    _warn_of_unused(cfg, options, ranks)


def prints_fairseqs_lines(cfg: Any, options: GenerationOptions) -> bool:
    return not (options.input_file or options.writes_to_stdout or cfg.common_eval.quiet)


def is_ordered(options: GenerationOptions, ranks: Ranks) -> bool:
    """Otherwise the sentences come in fairseq's own batches, and in its order."""
    return options.writes_lines or options.reference_file is not None or ranks.size > 1


def check_shard_is_free(path: str, shard: int, count: int) -> None:
    if os.path.exists(path) and os.path.exists(path + shards.SUFFIX):
        label = shards.read_label(path)
        if label.shards == count and label.shard != shard:
            raise UsageError(f"{path} holds shard {label.shard}: give each its own --output-file")


def _warn_of_unused(cfg: Any, options: GenerationOptions, ranks: Ranks) -> None:
    unused = {}
    if options.input_file is None:
        unused["without --input-file"] = options.changed("input_format", "truncate_input")
        if not options.writes_lines:
            windows = () if is_ordered(options, ranks) else ("window_lines",)
            unused["without --output-file"] = options.changed(
                "output_format", "token_scores", *windows
            )
    elif cfg.dataset.gen_subset != "test":
        unused["with --input-file"] = ["--gen-subset"]
    if options.writes_lines and not options.writes_json:
        names = ["token_scores"]
        if not prints_fairseqs_lines(cfg, options):
            names += ["score_reference", *ONLY_IN_JSON]
        unused["on text output: pass --output-format jsonl"] = options.changed(*names)
    for where, flags in unused.items():
        if flags:
            warn(f"{', '.join(flags)}: no effect {where}")
