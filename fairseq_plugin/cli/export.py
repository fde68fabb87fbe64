"""`fairseq-plugin export`."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from fairseq import tasks, utils
from fairseq.dataclass.configs import CheckpointConfig, CommonEvalConfig

import fairseq_plugin
from fairseq_plugin import compat
from fairseq_plugin.api.keywords import config_of_load
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.export import member, programs
from fairseq_plugin.export.ensemble import EnsembleEncoder, StatelessStep
from fairseq_plugin.formats.atomic import atomic_write
from fairseq_plugin.loading import checkpoints, folders, stored_task

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DICT_DIR", help="the dictionaries, unless --path is a folder")
    add("--path", required=True, help="checkpoints, joined by colons, or their folder")
    add("-s", "--source-lang", help="if neither the checkpoints nor binarised data name it")
    add("-t", "--target-lang", help="likewise")
    add("--output-dir", required=True, type=Path, help="a new or empty folder")
    add("--beam", type=int, default=5, help="the rows that each step returns (default: 5)")
    add("--format", choices=("pt2", "ts"), default="pt2", help="torch.export's, or TorchScript")
    add("--record-attention", action="store_true", help="return attention instead of zeros")


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.output_dir
    if folder.exists() and not (folder.is_dir() and not os.listdir(folder)):
        raise UsageError(f"--output-dir {folder} exists, and is not an empty folder")
    compat.require_on()
    fairseq_plugin.enable()
    models = _models(arguments)
    encoder = EnsembleEncoder(models)
    step = StatelessStep(models, arguments.beam, arguments.record_attention)
    source, target = models[0].encoder.dictionary, models[0].decoder.dictionary
    description = {
        "format_version": FORMAT_VERSION,
        "torch_version": torch.__version__,
        "models": len(models),
        "beam": arguments.beam,
        "record_attention": arguments.record_attention,
        "max_source_positions": None if encoder.limit == math.inf else encoder.limit,
        "max_steps": None if step.limit == math.inf else step.limit,
        **{name: getattr(target, name)() for name in ("bos", "pad", "eos", "unk")},
    }
    symbols = {"source": source.symbols, "target": target.symbols, "factors": encoder.factors}
    with atomic_write(folder) as draft:
        draft.mkdir()
        for name, content in [("export.json", description), ("dictionaries.json", symbols)]:
            (draft / name).write_text(json.dumps(content, indent=1) + "\n")
        try:
            programs.write(encoder, step, draft, arguments.format)
        except OSError:
            raise
        # torch has no one class for a failed trace.
        except Exception as error:
            raise UsageError(f"torch could not export {arguments.path}: {error!r:.300}") from error


def _models(arguments: argparse.Namespace) -> list[Any]:
    if arguments.data and not os.path.isdir(arguments.data):
        raise UsageError(f"there is no folder {arguments.data}")
    settings, task = arguments, None
    if os.path.isdir(folder := utils.split_paths(arguments.path)[0]):
        languages = {"source_lang": arguments.source_lang, "target_lang": arguments.target_lang}
        cfg = config_of_load(arguments.path, arguments.data, languages)
        checkpoint = checkpoints.peek(cfg)
        checkpoints.forget_preview()
        folders.complete_task(cfg, folder, checkpoint)
        stored_task.complete(cfg, checkpoint)
        settings = cfg.task
        if stored_task.task_name(settings) in stored_task.SETTINGS:
            with as_usage_error("cannot set up the task"):
                task = tasks.setup_task(settings)
    elif not arguments.data:
        raise UsageError("name the folder with the dictionaries, or give --path the model's folder")
    given = {key: getattr(settings, key) for key in ("data", "source_lang", "target_lang")}
    overrides = {key: value for key, value in given.items() if value}
    overrides["eval_bleu"] = False  # or the task would build its tokeniser and its generator
    return [_load(path, overrides, task) for path in checkpoints.files_of(arguments.path)]


def _load(path: str, overrides: dict[str, Any], task: Any) -> Any:
    if not path:
        raise UsageError("a checkpoint's name is empty: look for a stray colon in --path")
    cfg = argparse.Namespace(checkpoint=CheckpointConfig(), common_eval=CommonEvalConfig(path=path))
    # With no task, fairseq sets up the stored one, which may add symbols to the dictionaries.
    try:
        (model,), _ = checkpoints.load_models(cfg, task, overrides)
    except UsageError as error:
        if "infer language pair" in str(error):
            raise UsageError(f"{path} does not name its languages: pass -s and -t") from error
        raise
    model.eval()
    if reason := member.unsupported_reason(model):
        raise UsageError(f"{path} cannot be exported: {reason}")
    return model
