"""Lets a speech checkpoint choose the task, when a command names none."""

import glob
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from fairseq.dataclass.configs import CheckpointConfig, CommonEvalConfig

from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading import checkpoints, speech_checkpoints
from fairseq_plugin.speech import task as speech_task
from fairseq_plugin.speech.audio import folders as audio_folders
from fairseq_plugin.speech.kaldi.data_folders import is_data_folder

SPEECH_FLAGS = ("--dictionary", "--num-targets")
SPEECH_WEIGHTS = ("w2v_model.", "encoder.subsample.")


def is_speech_run(path: str | None, overrides: str, words: Sequence[str]) -> bool:
    """Say whether `--path` is a speech model. `words` are the data and the task's own flags.

    This comes before the flags are parsed. A folder of text data settles it without the checkpoint.
    """
    if any(word.partition("=")[0] in SPEECH_FLAGS for word in words):
        return True
    if any(map(_is_text_data, words)) and not os.path.isdir(path or ""):
        return False
    names = _weight_names(path, overrides)
    if any(mark in name for name in names for mark in SPEECH_WEIGHTS):
        return True
    return not speech_checkpoints.reads_text(names) and any(map(_is_speech_data, words))


def refuse_audio(cfg: Any) -> None:
    """Refuse audio under the default task, which would only say that it finds no languages."""
    if speech_task.name_of(cfg) == "translation" and not cfg.generation.input_file:
        path = str(cfg.task.data)
        if not _is_text_data(path) and _is_speech_data(path):
            raise UsageError(f"{path} is speech: it needs a speech model, and --task kaldi_speech")


def _is_speech_data(path: str) -> bool:
    return is_data_folder(path) or audio_folders.holds_audio(path)


def _is_text_data(path: str) -> bool:
    return len(glob.glob(os.path.join(glob.escape(path.partition(":")[0]), "dict.*.txt"))) > 1


def _weight_names(path: str | None, overrides: str) -> list[str]:
    """Return the first checkpoint's, or none if it is bad, which loading it will explain."""
    given = CommonEvalConfig(path=path, model_overrides=overrides)
    cfg = SimpleNamespace(common_eval=given, checkpoint=CheckpointConfig())
    try:
        return list(checkpoints.peek(cfg).shapes) if path else []
    except UsageError:
        return []
