"""Options for files in and out, scoring and resuming."""

from dataclasses import dataclass


@dataclass
class JobOptions:
    def check_job(self) -> None:
        pass
