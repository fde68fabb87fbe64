"""`fairseq-plugin export`."""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from fairseq.dataclass.configs import CheckpointConfig, CommonEvalConfig

import fairseq_plugin
from fairseq_plugin import compat
from fairseq_plugin.errors import UsageError
from fairseq_plugin.export import member, programs
from fairseq_plugin.export.ensemble import EnsembleEncoder, StatelessStep
from fairseq_plugin.formats.atomic import atomic_write
from fairseq_plugin.loading import checkpoints

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DICT_DIR", help="the folder with the models' dictionaries")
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
    if not os.path.isdir(arguments.data):
        raise UsageError(f"there is no folder {arguments.data}")
    settings = {key: vars(arguments)[key] for key in ("data", "source_lang", "target_lang")}
    overrides = {key: value for key, value in settings.items() if value}
    overrides["eval_bleu"] = False  # or the task would build its tokeniser and its generator
    models = [_load(path, overrides) for path in checkpoints.files_of(arguments.path)]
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


def _load(path: str, overrides: dict[str, Any]) -> Any:
    if not path:
        raise UsageError("a checkpoint's name is empty: look for a stray colon in --path")
    cfg = argparse.Namespace(checkpoint=CheckpointConfig(), common_eval=CommonEvalConfig(path=path))
    # With the task that it was trained with, which may add symbols to the dictionaries.
    try:
        (model,), _ = checkpoints.load_models(cfg, None, overrides)
    except UsageError as error:
        if "infer language pair" in str(error):
            raise UsageError(f"{path} does not name its languages: pass -s and -t") from error
        raise
    model.eval()
    if reason := member.unsupported_reason(model):
        raise UsageError(f"{path} cannot be exported: {reason}")
    return model
