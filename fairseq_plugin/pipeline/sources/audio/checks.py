"""Checks the flags of a run on utterances, before any model is loaded."""

import os
from typing import Any

from torch import distributed

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.loading import speech_choice
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.pipeline.metrics import scoring_name
from fairseq_plugin.speech import task as speech_task
from fairseq_plugin.speech.kaldi.tables import Wspecifier


def check_flags(cfg: Any, options: GenerationOptions) -> None:
    speech_choice.refuse_audio(cfg)
    if speech_task.name_of(cfg) == speech_task.NAME:
        _check_data(str(cfg.task.data), options)
    if flags := options.unused(Where.AUDIO):
        raise UsageError(f"{flags[0]} is for text: it does not work on utterances")
    table = None if options.wspecifier is None else Wspecifier.parse(options.wspecifier)
    if table and table.uses_standard_output and options.writes_to_stdout:
        raise UsageError("--wspecifier and the transcripts cannot share standard output")
    if cfg.dataset.num_workers > 1:
        warn("--num-workers: no effect on utterances, which this process reads")
    if options.generator == "logprobs":
        if table is None:
            raise UsageError("--generator logprobs needs --wspecifier, such as ark:scores.ark")
        if options.output_file is not None:
            raise UsageError("--output-file is for text: frame scores go to --wspecifier")
        if options.compress and table.is_text:
            raise UsageError("--compress needs a binary archive, and ark,t: is text")
        if cfg.common_eval.post_process or cfg.bpe or cfg.tokenizer or asks_for_metric(cfg):
            warn("--post-process, --bpe, --tokenizer, --scoring: no effect on frame scores")


def writes_for_kaldi(options: GenerationOptions) -> bool:
    """Say whether the keys must be sorted, and free of spaces."""
    return options.wspecifier is not None or options.writes_ctm


def _check_data(path: str, options: GenerationOptions) -> None:
    if path != "-" and not os.path.exists(path):
        raise UsageError(f"there is no audio file or data folder at {path}")
    if is_stream(path) and (options.resume or distributed.is_initialized()):
        reader = "--resume" if options.resume else "torchrun"
        raise UsageError(f"{reader} needs the audio to be in files, and {path} is a stream")


def asks_for_metric(cfg: Any) -> bool:
    """Say whether `--scoring` was given. BLEU is fairseq's default, so it does not count."""
    return scoring_name(cfg) != "bleu"
