"""Imports a library that only an extra installs."""

import importlib
from typing import Any

from fairseq_plugin.errors import UsageError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f'this needs {module}: pip install "fairseq-plugin[{extra}]"') from error
