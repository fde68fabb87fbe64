"""What unmodified fairseq needs on today's Python, torch and numpy.

`import fairseq` itself fails on Python 3.11, long before `--user-dir` is read, so a `.pth` file
calls `install` at start-up. That only adds an import hook: no repair is loaded until fairseq or
hydra is. Each repair is a file with an `apply` function that returns whether it was needed.
"""

import sys

TYPE_CHECKING = False  # importing typing would slow every process's start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

BEFORE_IMPORT = {
    "fairseq": ["dataclass_defaults"],
    "hydra": ["dataclass_defaults"],
}
AFTER_IMPORT = {
    "fairseq": ["safe_checkpoints", "encoder_fastpath", "mbart_task"],
    "hydra": [],
}

tried: dict[str, bool] = {}  # repair -> whether it is in force


def install() -> None:
    """Arrange the repairs, and apply those whose package is imported already."""
    if _ImportHook in sys.meta_path:
        return
    sys.meta_path.insert(0, _ImportHook)
    for package in BEFORE_IMPORT:
        if package in sys.modules:
            _apply(BEFORE_IMPORT[package] + AFTER_IMPORT[package])


def _apply(repairs: list[str]) -> None:
    from importlib import import_module

    for name in repairs:
        if not tried.get(name):
            tried[name] = import_module(f"{__name__}.{name}").apply()


class _ImportHook:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in BEFORE_IMPORT:
            return None
        finders = (finder for finder in sys.meta_path if finder is not _ImportHook)
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_with_repairs(module: "ModuleType") -> None:
            _apply(BEFORE_IMPORT[name])
            execute(module)
            _apply(AFTER_IMPORT[name])

        spec.loader.exec_module = execute_with_repairs  # type: ignore[method-assign]
        return spec
