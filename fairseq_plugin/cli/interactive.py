"""The driver behind `fairseq-interactive`."""

import logging
import sys
import time
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.hooks.decoder import Decoder
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.choice import side_writers
from fairseq_plugin.pipeline.run import refuse_failures, run
from fairseq_plugin.pipeline.sources import subwords_of
from fairseq_plugin.pipeline.sources.text import TypedForTask, TypedText
from fairseq_plugin.pipeline.writers.log_lines import InteractiveWriter

logger = logging.getLogger("fairseq_cli.interactive")  # scripts look for this name


def main(cfg: Any) -> None:
    started, cfg = time.perf_counter(), as_config(cfg)
    cfg.interactive.buffer_size = max(1, cfg.interactive.buffer_size)
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        cfg.dataset.batch_size = 1
    options = GenerationOptions.read(cfg.generation)
    _check_flags(cfg, options)
    loaded = LoadedModels(cfg, logger)
    subwords = subwords_of(loaded)
    decoder = Decoder(loaded, cfg.generation, subwords)
    kind = TypedForTask if TypedForTask.suits(loaded.task) else TypedText
    source = kind(decoder, subwords, Shard())
    writers = [*side_writers(cfg, options), InteractiveWriter(options, sys.stdout)]
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info("Type the input sentence and press return:")
    totals = run(source, decoder, writers)
    seconds = time.perf_counter() - started
    logger.info(f"Total time: {seconds:.3f} seconds; translation time: {decoder.seconds:.3f}")
    refuse_failures(totals, source.unit)


def _check_flags(cfg: Any, options: GenerationOptions) -> None:
    if (cfg.dataset.batch_size or 0) > cfg.interactive.buffer_size:
        raise UsageError("--batch-size cannot be larger than --buffer-size")
    if options.prefix_size and options.constraints:
        raise UsageError("--prefix-size and --constraints both read what follows a tab: choose one")
    if options.score_reference:
        raise UsageError("--score-reference needs references, which only fairseq-generate reads")
    if flags := [flag for flag in options.job_flags() if flag != "--truncate-input"]:
        raise UsageError(f"{flags[0]} is for fairseq-generate")
    unused = {
        "--num-shards": cfg.dataset.num_shards > 1,
        "--quiet": cfg.common_eval.quiet,
        "--results-path": cfg.common_eval.results_path,
    }
    for flag in filter(unused.get, unused):
        warn(f"{flag}: no effect in fairseq-interactive")
