"""What unmodified fairseq needs on today's Python, torch and numpy.

`import fairseq` itself fails on Python 3.11, long before `--user-dir` is read, so a `.pth` file
calls `install` at start-up. That only adds an import hook: no repair is loaded until fairseq is,
or a hydra that could not be imported without one. Each repair is a file with an `apply` function
that returns whether it was needed.

With FAIRSEQ_PLUGIN=1 the hook also enables the whole plugin. With 0 there is no hook.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every process's start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BEFORE_IMPORT = ["dataclass_defaults", "typing_io"]
AFTER_IMPORT = [
    "hydra_plugin_scan",
    "hydra_error_printer",
    "numpy_aliases",
    "safe_checkpoints",
    "refused_checkpoints",
    "config_eval",
    "stored_configs",
    "fasta_paths",
    "other_versions",
    "unknown_choices",
    "position_buffers",
    "nllb_task",
    "mms_adapters",
    "encoder_fastpath",
    "torch_prerelease",
    "mbart_task",
    "bart_beam_size",
    "bpe_codes",
    "audio_reading",
    "audio_conversion",
    "audio_filterbank",
    "label_lists",
]

tried: dict[str, bool] = {}  # repair -> whether it is in force
failed: dict[str, str] = {}  # repair -> the error that it raised


def is_off() -> bool:
    return _switch() in ("0", "false", "no", "off")


def require_on() -> None:
    """Stop a feature that exists only in the plugin, if the plugin is turned off."""
    if is_off():
        from fairseq_plugin.errors import UsageError

        raise UsageError(f"FAIRSEQ_PLUGIN={_switch()} turns the plugin off: unset it")


def _is_on() -> bool:
    return _switch() in ("1", "true", "yes", "on")


def _switch() -> str:
    return os.environ.get("FAIRSEQ_PLUGIN", "").strip().lower()


def install() -> None:
    """Arrange the repairs, or apply them now if fairseq is imported already."""
    if is_off() or any(isinstance(finder, _ImportHook) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _ImportHook())
    if "fairseq" in sys.modules:
        _apply(BEFORE_IMPORT + AFTER_IMPORT)


def _apply(repairs: list[str]) -> None:
    import warnings
    from importlib import import_module

    for name in repairs:
        if name in tried:
            continue
        tried[name] = False
        try:
            tried[name] = import_module(f"{__name__}.{name}").apply()
        except Exception as error:  # a fork of fairseq may lack what a repair expects
            failed[name] = f"{type(error).__name__}: {error}"
            warnings.warn(f"fairseq-plugin skips its repair {name}: {failed[name]}", stacklevel=1)


def _is_plugin_loading() -> bool:
    """Return whether one of our modules is importing fairseq, and so is not yet ready."""
    ours = [sys.modules[name] for name in list(sys.modules) if name.startswith("fairseq_plugin.")]
    return any(getattr(module.__spec__, "_initializing", False) for module in ours)


def _is_old_hydra_loading() -> bool:
    """Return whether a hydra older than 1.3 is being imported.

    hydra sets `__version__` before it imports the configs that Python 3.11 refuses.
    """
    version = getattr(sys.modules.get("hydra"), "__version__", "")
    return str(version).startswith(("1.0.", "1.1.", "1.2."))


class _ImportHook:
    """Finds fairseq through the other finders, and wraps the loader that they give."""

    def __init__(self) -> None:
        self._searching = False  # another hook may ask all finders in its turn

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        # fairseq-hydra-train imports hydra first. So does pytest, whose own finder comes before
        # this one and takes all of hydra's modules: then only omegaconf gives it away.
        if name in ("hydra.utils", "omegaconf") and _is_old_hydra_loading():
            _apply(BEFORE_IMPORT)
        if name != "fairseq" or self._searching:
            return None
        self._searching = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._searching = False
        # A script or a bare folder of the same name is not the package.
        if spec and spec.submodule_search_locations and hasattr(spec.loader, "exec_module"):
            spec.loader = _RepairingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RepairingLoader:
    """Applies the repairs around fairseq's import.

    It wraps the real loader instead of changing it, since other modules may share that one.
    """

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        _apply(BEFORE_IMPORT)
        self._loader.exec_module(module)
        _apply(AFTER_IMPORT)
        if _is_on() and not _is_plugin_loading():
            sys.modules["fairseq_plugin"].enable()
