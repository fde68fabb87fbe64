"""Refuses a job whose flags cannot work together, and names those that will have no effect."""

import os
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.pipeline.sharding import Ranks


def check_job(cfg: Any, options: GenerationOptions, ranks: Ranks, is_ordered: bool) -> None:
    read = [("--reference-file", path) for path in options.reference_files]
    for flag, path in [("--input-file", options.input_file or ""), *read]:
        if os.path.isdir(path):
            raise UsageError(f"{flag} {path} is a folder")
        if is_stream(path) and (options.resume or ranks.size > 1):
            reader = "--resume" if options.resume else "torchrun"
            raise UsageError(f"{reader} needs {flag} to be a file, and {path} is a stream")
    own = Where.JSON if options.writes_json else Where.PLAIN if options.writes_lines else Where.LOG
    unused = options.unused(own, Where.LOG if prints_fairseqs_lines(cfg, options) else own)
    if options.sampling:  # It requires --nbest, and a reranker chooses among the samples.
        unused = [each for each in unused if each != "--nbest"]
    if not is_ordered:
        unused += options.changed("window_lines")
    if unused:
        advice = ": pass --output-format jsonl" if own is Where.PLAIN else ""
        warn(f"{', '.join(unused)}: no effect {own.words}{advice}")


def prints_fairseqs_lines(cfg: Any, options: GenerationOptions) -> bool:
    is_elsewhere = options.input_file or options.writes_to_stdout or options.generator == "logprobs"
    return not (is_elsewhere or cfg.common_eval.quiet)
