"""`--path FOLDER`: completes a config from the files that come with a model.

Only what the config leaves open is chosen. Each choice is written to the config, so that the
description of a job has it.
"""

import glob
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fairseq import registry, utils
from fairseq.data import data_utils
from omegaconf import OmegaConf

from fairseq_plugin.compat import bpe_codes, unknown_choices
from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading import checkpoints, speech_checkpoints
from fairseq_plugin.loading.checkpoints import Preview
from fairseq_plugin.loading.stored_task import (
    PUBLISHED_DICTIONARIES,
    as_flags,
    find_file,
    task_name,
)
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options.fields import flag
from fairseq_plugin.speech import task as speech_task

CODES = ("bpecodes", "code", "*codes*", "*.code")
# For each `--bpe`, the names that its files may have. The first name that matches counts.
SUBWORD_FILES: dict[str, dict[str, Sequence[str]]] = {
    "subword_nmt": {"bpe_codes": CODES},
    "fastbpe": {"bpe_codes": CODES},
    "sentencepiece": {"sentencepiece_model": ("sentencepiece.bpe.model", "*.model")},
    "gpt2": {"gpt2_vocab_bpe": ("vocab.bpe",), "gpt2_encoder_json": ("encoder.json",)},
    "hf_byte_bpe": {"bpe_merges": ("merges.txt",), "bpe_vocab": ("vocab.json",)},
}
# Of the other settings that a checkpoint stores, only these describe its text.
STORED_KEYS = ("bpe_separator", "bpe_add_prefix_space", "moses_no_dash_splits", "moses_no_escape")
ESCAPES = ("&quot;", "&apos;", "&apos;s", "&amp;")


def open_path(cfg: Any) -> str | None:
    """Put checkpoints in place of each folder in `--path`. Return the first part, if it is one."""
    if cfg.common_eval.path is None:
        raise UsageError("--path is required: it names the checkpoint, or its folder")
    parts = utils.split_paths(cfg.common_eval.path)
    if any(map(os.path.isdir, parts)):
        cfg.common_eval.path = os.pathsep.join(checkpoints.files_of(cfg.common_eval.path))
    return parts[0] if os.path.isdir(parts[0]) else None


def complete_task(cfg: Any, folder: str, checkpoint: Preview) -> None:
    """Choose the data folder, the languages of a bilingual model, or a speech model's outputs."""
    task, trained, chosen = cfg.task, getattr(checkpoint.cfg, "task", None), {}
    if task_name(task) == speech_task.NAME:
        if not (task.dictionary or task.num_targets or checkpoint.has_dictionary):
            names = (f"dict.{getattr(trained, 'labels', None)}.txt", "dict*.txt", "spm*.txt")
            chosen["dictionary"] = _only(_matches(names, [folder]), "dictionary")
    elif hasattr(task, "data"):
        if not task.data or os.path.realpath(task.data) == os.path.realpath(folder):
            # A folder that training wrote has only checkpoints, which know where the data was.
            places = [folder, *utils.split_paths(str(getattr(trained, "data", folder)))[:1]]
            data = next((each for each in places if _matches(["*dict*.txt"], [each])), folder)
            task.data = data if data != folder else task.data or folder
            if data != folder:
                notice(f"from the checkpoint: the dictionaries are in {data}")
        if hasattr(task, "source_lang"):
            chosen = _languages(task, trained, checkpoint)
    _apply(task, chosen, folder)


def complete_text_processing(cfg: Any, folder: str, checkpoint: Preview, task: Any) -> None:
    """Choose the subword model and the tokenizer of a model that reads text."""
    has_encoder = any("encoder." in name for name in checkpoint.shapes)
    if has_encoder and not speech_checkpoints.reads_text(checkpoint.shapes):
        return
    if cfg.common_eval.post_process and not cfg.bpe:
        notice("the text is taken to be in subwords, since --remove-bpe comes without --bpe")
        return
    folders, known = [folder, *utils.split_paths(cfg.task.data)[:1]], task.source_dictionary
    stored = getattr(checkpoint.cfg, "bpe", None)
    kind = _name(cfg.bpe) or _subword_kind(_name(stored), folders)
    # BART's symbols are GPT-2's numbers. fairseq downloads the two files that spell them.
    if not kind and is_bart(checkpoint) and known[known.nspecial].isdigit():
        kind = "gpt2"
    if not kind:
        notice(f"{folder} has no subword model, so the text must be in the model's own tokens")
    elif kind in SUBWORD_FILES:
        _complete_bpe(cfg, kind, stored, folders)
    if cfg.tokenizer is None:
        _choose_tokenizer(cfg, getattr(checkpoint.cfg, "tokenizer", None), known, folder)


def is_bart(checkpoint: Preview) -> bool:
    return str(unknown_choices.architecture(checkpoint.cfg)).startswith("bart")


def _languages(task: Any, trained: Any, checkpoint: Preview) -> dict[str, str | None]:
    """Return the languages that the flags leave open, where the model has only one pair."""
    keys, data = ("source_lang", "target_lang"), utils.split_paths(task.data)[0]
    given = [getattr(task, key) for key in keys]
    stored = [getattr(trained, key, None) for key in keys]
    if all(stored) and given == stored[::-1] != stored:
        warn(f"{checkpoint.path} was trained to translate from {stored[0]} to {stored[1]}")
    if not any(given) and _matches(["*.idx"], [data]):
        stored = data_utils.infer_language_pair(data)
    elif is_bart(checkpoint) and not _matches([f"dict.{stored[0]}.txt"], [data]):
        stored = ["source", "target"]
    elif task_name(task) == task_name(trained) == "translation":
        _check_dictionaries(data, [own or usual for own, usual in zip(given, stored, strict=True)])
    return {key: new for key, old, new in zip(keys, given, stored, strict=True) if not old}


def _check_dictionaries(data: str, languages: list[str | None]) -> None:
    names = [os.path.basename(path) for path in _matches(["*dict*.txt"], [data])]
    listed = f"{data} has {', '.join(names) or 'no dictionary'}"
    if not {*names}.isdisjoint(PUBLISHED_DICTIONARIES):
        return  # The model may be multilingual after all.
    if not all(languages):
        raise UsageError(f"name the languages with -s and -t: {listed}")
    if missing := [name for code in languages if (name := f"dict.{code}.txt") not in names]:
        raise UsageError(f"the model needs {' and '.join(missing)}, but {listed}")


def _subword_kind(stored: str | None, folders: list[str]) -> str | None:
    found = {}
    for kind, files in SUBWORD_FILES.items():
        if paths := _matches(next(iter(files.values())), folders):
            found[kind] = paths
    if "fastbpe" in found:
        del found["subword_nmt" if bpe_codes.has_counts(found["fastbpe"][0]) else "fastbpe"]
    if stored in found or (stored in SUBWORD_FILES and not found):
        return stored
    if len(found) > 1:
        choices = ", or ".join(f"--bpe {kind} for {paths[0]}" for kind, paths in found.items())
        raise UsageError(f"there are several subword models: pass {choices}")
    return next(iter(found), None)


def _complete_bpe(cfg: Any, kind: str, stored: Any, folders: list[str]) -> None:
    defaults, chosen = _defaults("bpe", kind), {}
    if not cfg.bpe:
        cfg.bpe = OmegaConf.create(defaults)
        chosen = {"bpe": kind} | _stored_settings(stored, kind)
    given: Any = OmegaConf.to_container(cfg.bpe)
    for key, names in SUBWORD_FILES[kind].items():
        if given[key] == defaults[key]:
            file = find_file(getattr(stored, key, None), folders)
            chosen[key] = file or _only(_matches(names, folders), key, f"--bpe {kind} ")
            if not chosen[key] and defaults[key] == "???":
                raise UsageError(f"{folders[0]} has no file for --bpe {kind}: pass {flag(key)}")
    _apply(cfg.bpe, chosen, folders[0])


def _choose_tokenizer(cfg: Any, stored: Any, known: Any, folder: str) -> None:
    """Choose Moses for BPE codes, as the hub does. The dictionary shows how Moses was run."""
    if _name(stored) == "moses":
        chosen = _stored_settings(stored, "moses")
    elif _name(stored) is None and _name(cfg.bpe) in ("subword_nmt", "fastbpe"):
        chosen = {
            "moses_no_dash_splits": "@-@" not in known,
            "moses_no_escape": not any(each in known for each in ESCAPES),
        }
    else:
        return
    languages = {key: getattr(cfg.task, key, None) for key in ("source_lang", "target_lang")}
    languages = {key: code for key, code in languages.items() if code}
    cfg.tokenizer = OmegaConf.create(_defaults("tokenizer", "moses") | languages)
    _apply(cfg.tokenizer, {"tokenizer": "moses"} | chosen, folder)


def _name(settings: Any) -> str | None:
    return settings if isinstance(settings, str) else getattr(settings, "_name", None)


def _defaults(group: str, name: str) -> dict[str, Any]:
    return asdict(registry.REGISTRIES[group]["dataclass_registry"][name]()) | {"_name": name}


def _stored_settings(stored: Any, name: str) -> dict[str, Any]:
    is_same = OmegaConf.is_dict(stored) and _name(stored) == name
    return {key: stored[key] for key in STORED_KEYS if is_same and key in stored}


def _apply(settings: Any, chosen: dict[str, Any], folder: str) -> None:
    chosen = {key: value for key, value in chosen.items() if value}
    for key in chosen.keys() - {"bpe", "tokenizer"}:
        setattr(settings, key, chosen[key])
    if chosen:
        notice(f"for {folder}: {as_flags(chosen)}")


def _matches(names: Sequence[str], folders: list[str]) -> list[str]:
    """Return the files that have the first name to match, in the first folder that has any."""
    for folder in folders:
        for name in names:
            paths = [os.path.join(folder, each) for each in glob.glob(name, root_dir=folder)]
            if files := sorted(filter(os.path.isfile, paths)):
                return files
    return []


def _only(paths: list[str], key: str, other_flags: str = "") -> str | None:
    if len(paths) > 1:
        raise UsageError(f"choose one of {', '.join(paths)} with {other_flags}{flag(key)}")
    return paths[0] if paths else None
