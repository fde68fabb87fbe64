"""Loads speech models, and finds how their tokens join into words."""

import dataclasses
import logging
import os
from typing import Any

from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import notice
from fairseq_plugin.speech import task as speech_task
from fairseq_plugin.text.subwords import Subwords

# oneDNN and torch each keep 1,024 kernels, and every new length of audio makes some.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}


def load(cfg: Any, logger: logging.Logger) -> tuple[LoadedModels, Subwords]:
    for name, capacity in KERNEL_CACHES.items():
        os.environ.setdefault(name, capacity)
    max_tokens = cfg.dataset.max_tokens
    loaded = LoadedModels(cfg, logger)
    cfg.dataset.max_tokens = max_tokens  # The default for text is under a second of audio.
    dictionary = loaded.task.target_dictionary
    # Any other task has its own way to join tokens.
    is_ours = speech_task.name_of(cfg) in (speech_task.NAME, *speech_task.MANIFEST_TASKS)
    if is_ours and loaded.options.generator != "logprobs":
        _choose_post_process(cfg, dictionary)
    subwords = loaded.subwords()
    if EspressoLetters.SPACE in dictionary and not (subwords.post_process or subwords.bpe):
        subwords = dataclasses.replace(subwords, bpe=EspressoLetters())
    return loaded, subwords


class EspressoLetters:
    """Stands for `--bpe` when the dictionary has letters and `<space>`."""

    SPACE = "<space>"

    def encode(self, line: str) -> str:
        return line  # A phrase to avoid is given in tokens, as for any other dictionary.

    def decode(self, line: str) -> str:
        return line.replace(" ", "").replace(self.SPACE, " ").strip()


def _choose_post_process(cfg: Any, dictionary: Any) -> None:
    """Choose how tokens join into words from the dictionary's markers, unless a flag says."""
    if cfg.common_eval.post_process is not None or cfg.bpe is not None:
        return
    symbols = dictionary.symbols
    if any(symbol.startswith("\u2581") for symbol in symbols):
        kind = "sentencepiece"
    elif any(symbol.endswith("@@") for symbol in symbols):
        kind = "subword_nmt"
    elif "|" in symbols:
        kind = "letter"
    else:
        return
    notice(f"tokens are joined into words as by --post-process {kind}")
    cfg.common_eval.post_process = kind
