"""The driver behind `fairseq-generate`."""

from argparse import Namespace
from typing import Any

from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.pipeline.job import Job


def main(cfg: Any) -> Any:
    """Run the job, and return its scorer, as fairseq's `main` does."""
    config = as_config(cfg)
    by_language = isinstance(cfg, Namespace) and getattr(cfg, "sacrebleu_by_language", False)
    if by_language and cfg.sacrebleu_tokenizer == "13a":  # a script may have changed it since
        config.scoring.sacrebleu_tokenizer = None
    job = Job(config)
    job.run()
    return job.metrics.scorer
