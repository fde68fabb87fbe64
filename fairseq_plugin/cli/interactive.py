"""The driver behind `fairseq-interactive`."""

import functools
import logging
import sys
import time
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.pipeline.choice import side_writers, start_empty
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.progress import Progress
from fairseq_plugin.pipeline.run import run, summarise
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
    inference = Inference(loaded, cfg.generation, loaded.subwords())
    source = (TypedForTask if TypedForTask.suits(loaded.task) else TypedText)(inference)
    writers = [*side_writers(cfg, options, starts=False), InteractiveWriter(options, sys.stdout)]
    begin = functools.cache(lambda: start_empty(writers))  # so a refused input empties no file
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info("Type the input sentence and press return:")
    totals = run(source, writers, progress=Progress(begin))
    begin()
    seconds = time.perf_counter() - started
    logger.info(f"Total time: {seconds:.3f} seconds; translation time: {totals.seconds:.3f}")
    summarise(totals, source.unit)


def _check_flags(cfg: Any, options: GenerationOptions) -> None:
    if (cfg.dataset.batch_size or 0) > cfg.interactive.buffer_size:
        raise UsageError("--batch-size cannot be larger than --buffer-size")
    if options.prefix_size and options.constraints:
        raise UsageError("--prefix-size and --constraints both read what follows a tab: choose one")
    if options.score_reference:
        raise UsageError("--score-reference needs references, which only fairseq-generate reads")
    if flags := [each for each in options.unused(Where.INTERACTIVE) if each != "--sacrebleu"]:
        raise UsageError(f"{flags[0]} is for fairseq-generate")
    unused = {
        "--sacrebleu": options.sacrebleu,
        "--num-shards": cfg.dataset.num_shards > 1,
        "--quiet": cfg.common_eval.quiet,
        "--results-path": cfg.common_eval.results_path,
    }
    for flag in filter(unused.get, unused):
        warn(f"{flag}: no effect in fairseq-interactive")
