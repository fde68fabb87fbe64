"""Options for guided search."""

from dataclasses import dataclass


@dataclass
class GuidedOptions:
    def check_guided(self) -> None:
        pass
