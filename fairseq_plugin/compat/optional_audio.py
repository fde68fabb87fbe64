"""The audio libraries, which may be absent. They load on first use: text needs none of them."""

from functools import cache
from importlib import import_module
from types import ModuleType

from fairseq_plugin.errors import UsageError


@cache
def torchaudio_has(submodule: str) -> bool:
    try:
        import_module(f"torchaudio.{submodule}")
    except (ImportError, OSError, RuntimeError):  # the last two: a build for another torch
        return False
    return True


def require(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"audio files need {module}, from the plugin's `speech` extra: "
            "pip install soundfile soxr kaldi-native-fbank"
        ) from error
