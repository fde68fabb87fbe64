"""Python 3.11 refuses fairseq's and hydra's configs as defaults, unless they have a hash."""

import dataclasses
import sys
from typing import Any


def apply() -> bool:
    if sys.version_info < (3, 11):  # the language changed, so the version is the feature
        return False
    get_field = dataclasses._get_field  # type: ignore[attr-defined]

    def hash_default_and_get_field(owner: type, name: str, *args: Any, **kwargs: Any) -> Any:
        default = getattr(owner, name, None)
        kind = type(default.default if isinstance(default, dataclasses.Field) else default)
        if kind.__hash__ is None and dataclasses.is_dataclass(kind):
            # The bases count too: the configs in people's own user-dirs have the same fault.
            packages = {base.__module__.partition(".")[0] for base in owner.__mro__ + kind.__mro__}
            if packages & {"fairseq", "hydra"}:
                kind.__hash__ = object.__hash__
        return get_field(owner, name, *args, **kwargs)

    dataclasses._get_field = hash_default_and_get_field  # type: ignore[attr-defined]
    return True
