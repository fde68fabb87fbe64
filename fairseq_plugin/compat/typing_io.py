"""The parser of hydra 1.0 imports `typing.io`, which Python 3.13 removed."""

import sys
import typing


def apply() -> bool:
    return sys.modules.setdefault("typing.io", typing) is typing
