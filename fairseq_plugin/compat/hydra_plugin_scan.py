"""hydra 1.0 loads its own plugins with `find_module`, which Python 3.12 removed."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import FileFinder
from types import SimpleNamespace
from typing import Any

from hydra.core import plugins


def apply() -> bool:
    calls = plugins.Plugins._scan_all_plugins.__code__.co_names
    if hasattr(FileFinder, "find_module") or "find_spec" in calls:
        return False
    finder = SimpleNamespace(find_module=lambda _: SimpleNamespace(load_module=import_module))

    def walk_packages(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, str, bool]]:
        for module in pkgutil.walk_packages(*args, **kwargs):
            yield finder, module.name, module.ispkg

    vars(plugins)["pkgutil"] = SimpleNamespace(walk_packages=walk_packages)
    return True
