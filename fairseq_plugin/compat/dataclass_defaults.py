"""Python 3.11 refuses fairseq's and hydra's configs as defaults, unless they have a hash."""

import dataclasses
import sys
from typing import Any


def apply() -> bool:
    if sys.version_info < (3, 11):
        return False
    process_class = dataclasses._process_class  # type: ignore[attr-defined]

    def process_and_hash(cls: type, *args: Any, **kwargs: Any) -> type:
        cls = process_class(cls, *args, **kwargs)
        packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
        if cls.__hash__ is None and packages & {"fairseq", "hydra"}:
            cls.__hash__ = object.__hash__
        return cls

    dataclasses._process_class = process_and_hash  # type: ignore[attr-defined]
    return True
