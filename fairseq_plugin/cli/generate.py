"""The driver behind `fairseq-generate`."""

from typing import Any

from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.pipeline.job import Job


def main(cfg: Any) -> Any:
    """Run the job, and return its scorer, as fairseq's `main` does."""
    job = Job(as_config(cfg))
    job.run()
    return job.metrics.scorer
