"""Completes a command's task from what its checkpoint stores: languages, tags and positions."""

import os
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq import tasks, utils
from fairseq.data import data_utils
from fairseq.dataclass.utils import omegaconf_no_object_check
from omegaconf import OmegaConf

from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading.checkpoints import Preview
from fairseq_plugin.loading.nllb_languages import FLORES_200, as_flores
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options.fields import flag
from fairseq_plugin.text.languages import check_language

MBART = "translation_from_pretrained_bart"
TAGGED = "translation_multi_simple_epoch"
TAGS = ("encoder_langtok", "decoder_langtok")
NLLB = ("add_data_source_prefix_tags", "add_ssl_task_tokens", "finetune_dict_specs")
# Of each multilingual task, the settings that must be as in training.
SETTINGS = {
    TAGGED: ("lang_pairs", *TAGS, "lang_tok_style", "lang_tok_replacing_bos_eos", *NLLB),
    MBART: ("langs", "prepend_bos"),
    "multilingual_translation": ("lang_pairs", *TAGS),
}
PUBLISHED_DICTIONARIES = ("dictionary.txt", "model_dict.128k.txt", "model_dict.txt")
NEEDS_LANGUAGES = "the checkpoint is multilingual: name the languages with -s and -t"
MBART_50_LANGUAGES = "ML50_langs.txt"


def complete(cfg: Any, checkpoint: Preview) -> list[str]:
    """Change `cfg.task` where it has a default and the checkpoint knows better.

    Return the keys of the languages that a multilingual task leaves to each line.
    """
    trained = _trained_task(cfg, checkpoint)
    name, taken = task_name(trained), {}
    if name in SETTINGS and task_name(cfg.task) == "translation":
        with omegaconf_no_object_check():
            cfg.task = _as_task(name, cfg)
        taken["task"] = name
    task = cfg.task
    stored: dict[str, Any] = _stored_positions(task, checkpoint.cfg)
    if name == task_name(task) and name in SETTINGS:
        stored |= {key: getattr(trained, key, None) for key in SETTINGS[name]}
    if name == task_name(task) == TAGGED:
        folders = [utils.split_paths(task.data)[0], os.path.dirname(checkpoint.path)]
        stored |= _stored_dictionary(task, trained, folders) | _stored_tags(task, trained)
        stored |= _stored_languages(task, trained, folders, stored.get("fixed_dictionary"))
        if languages := stored.get("langs") or task.langs:  # fairseq wants pairs, and ignores them.
            stored["lang_pairs"] = stored["lang_pairs"] or f"{languages[0]}-{languages[-1]}"
    if taken := taken | _replace_defaults(task, stored):
        notice(f"from the checkpoint: {as_flags(taken)}")
    if task_name(task) == TAGGED and (rows := checkpoint.shapes.get("decoder.embed_tokens.weight")):
        # NLLB's symbols are added only if they are exactly what the dictionary lacks. If the
        # checkpoint does not say whether it has them, that is the only sign.
        task.embedding_rows = rows[0]
        task.add_data_source_prefix_tags |= name != TAGGED
    return _settle_languages(task, trained)


def task_name(task: Any) -> Any:
    """Return a task's name, as `setup_task` finds it."""
    name = getattr(task, "task", None)
    return name if isinstance(name, str) else getattr(task, "_name", None)


def find_file(path: Any, folders: list[str]) -> str | None:
    """Find a file that training used: by its name in one of `folders`, or where it was."""
    if not path:
        return None
    places = [*(os.path.join(folder, os.path.basename(path)) for folder in folders), path]
    return next(filter(os.path.isfile, places), None)


def as_flags(settings: dict[str, Any]) -> str:
    return " ".join(map(_as_flag, settings, settings.values()))


def _trained_task(cfg: Any, checkpoint: Preview) -> Any:
    """Return the stored task, unless the files of NLLB or M2M-100 show that it is not the real one.

    Meta's own loaders do not rely on what those checkpoints store.
    """
    trained = getattr(checkpoint.cfg, "task", None)
    if task_name(trained) in SETTINGS or task_name(cfg.task) != "translation":
        return trained
    folders = [utils.split_paths(cfg.task.data or "")[0], os.path.dirname(checkpoint.path)]
    if any(Path(folders[0]).glob("dict.*")) or not (dictionary := _published_dictionary(folders)):
        return trained
    return Namespace(
        task=TAGGED,
        encoder_langtok="src",
        decoder_langtok=True,
        add_data_source_prefix_tags=True,
        langs=_tagged_languages(dictionary) or FLORES_200,
    )


def _replace_defaults(task: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Set the stored values for which `task` has its default, and return those."""
    defaults, taken = _defaults(task_name(task)) if stored else {}, {}
    for key, value in stored.items():
        default = defaults.get(key)
        unset = (default, [default], False)  # argparse splits a default such as "main" into a list
        if value and value not in unset and getattr(task, key, None) in unset:
            taken[key] = list(value) if OmegaConf.is_list(value) else value
            setattr(task, key, taken[key])
    return taken


def _defaults(name: str) -> dict[str, Any]:
    """Return the defaults of a task's flags. fairseq's own way to get them misses the switches."""
    parser = ArgumentParser(add_help=False)
    tasks.TASK_REGISTRY[name].add_args(parser)
    return {action.dest: action.default for action in parser._actions}


def _as_task(name: str, cfg: Any) -> Namespace:
    """Return the arguments that `--task NAME` would have given to a task with no dataclass."""
    task = Namespace(**_defaults(name))
    if name == TAGGED:
        task.langtoks_specs = _as_list(task.langtoks_specs)
    for group in (cfg.common, cfg.dataset, cfg.generation, cfg.task):
        for key, value in group.items():
            is_text = isinstance(value, bool) and isinstance(getattr(task, key, None), str)
            setattr(task, key, str(value) if is_text else value)  # as in --left-pad-source True
    task.task = task._name = name
    folder = utils.split_paths(task.data)[0]
    if not all(_pair(task)) and any(Path(folder).glob("*.idx")):
        task.source_lang, task.target_lang = data_utils.infer_language_pair(folder)
    if name not in (TAGGED, MBART) and not all(_pair(task)):
        raise UsageError(NEEDS_LANGUAGES)
    return task


def _settle_languages(task: Any, trained: Any) -> list[str]:
    """Refuse a language that has no tag, and fill in a missing one, since a task needs a pair."""
    if task_name(task) == TAGGED and (task.langs or os.path.isfile(task.lang_dict or "")):
        known = task.langs or Path(task.lang_dict).read_text("utf-8-sig", "replace").split()
    elif task_name(task) == TAGGED and task.lang_pairs and not task.lang_dict:
        known = sorted({code for pair in _as_list(task.lang_pairs) for code in pair.split("-")})
    elif task_name(task) == MBART and task.langs:  # Its task would take any other for `<unk>`.
        known = [*task.langs.split(","), *filter(None, _pair(trained))]
    else:
        return []
    for code in filter(None, _pair(task)):
        check_language(code, known)
    folder = Path(utils.split_paths(task.data)[0])
    missing = [key for key in ("source_lang", "target_lang") if not getattr(task, key)]
    if task_name(task) == MBART and any(folder.glob("*.idx")):
        return []  # That task reads the pair from the names of the files.
    for key in missing:
        with_dictionary = (code for code in known if (folder / f"dict.{code}.txt").exists())
        setattr(task, key, next(with_dictionary, known[0]))
    return missing


def _pair(task: Any) -> tuple[str | None, str | None]:
    return getattr(task, "source_lang", None), getattr(task, "target_lang", None)


def _stored_positions(task: Any, trained: Any) -> dict[str, int]:
    positions, groups = {}, [getattr(trained, name, None) for name in ("model", "task")]
    # Whoever truncates means the limit that the command has.
    keys = ["max_source_positions"] * (not getattr(task, "truncate_source", False))
    for key in (*keys, "max_target_positions"):
        limit = next(filter(None, (getattr(group, key, None) for group in groups)), None)
        if isinstance(limit, int) and limit > (getattr(task, key, None) or limit):
            positions[key] = limit
    return positions


def _stored_dictionary(task: Any, trained: Any, folders: list[str]) -> dict[str, Any]:
    if task.fixed_dictionary or task.source_dict or task.target_dict:
        return {}
    keys = ("fixed_dictionary", "source_dict", "target_dict")
    files = {key: find_file(getattr(trained, key, None), folders) for key in keys}
    has_own = any(Path(folders[0]).glob(f"dict.{task.source_lang or '*'}.txt"))
    if has_own and not getattr(trained, "fixed_dictionary", None):
        return files | {"langtoks_specs": getattr(trained, "langtoks_specs", None)}
    if has_own or any(files.values()):
        return files
    return {"fixed_dictionary": _published_dictionary(folders)}


def _published_dictionary(folders: list[str]) -> str | None:
    places = (os.path.join(folder, name) for name in PUBLISHED_DICTIONARIES for folder in folders)
    return next(filter(os.path.isfile, places), None)


def _tagged_languages(dictionary: str | None) -> list[str]:
    """Return the languages whose tags a dictionary lists itself, as M2M-100's does."""
    text = Path(dictionary).read_text("utf-8-sig", "replace") if dictionary else ""
    return re.findall(r"^__([a-z]{2,3}(?:_\w+)?)__\s", text, re.MULTILINE)


def _stored_languages(
    task: Any, trained: Any, folders: list[str], dictionary: str | None
) -> dict[str, Any]:
    """Return the list of languages, whose order numbers their tags."""
    languages, file = _as_list(getattr(trained, "langs", None)), getattr(trained, "lang_dict", None)
    if task.langs and languages and not _starts_with(task.langs, languages):
        warn("--langs differs from the checkpoint's list, so the tags may name other languages")
    if task.langs or task.lang_dict:
        return {}
    if languages:
        is_known = {*filter(None, _pair(task))} <= {*languages}
        return {"langs": languages if is_known else as_flores(languages)}
    if file:
        # M2M-100's command names only pairs, since its dictionary has the tags in order.
        if (
            found := find_file(file, folders) or find_file(MBART_50_LANGUAGES, folders)
        ) or task.lang_pairs:
            return {"lang_dict": found}
        if tagged := _tagged_languages(dictionary):
            return {"langs": tagged}
        name = os.path.basename(file)
        raise UsageError(
            f"the checkpoint's languages were listed in {name}: pass it as --lang-dict"
        )
    pairs = _as_list(getattr(trained, "lang_pairs", None)) or []
    if not task.lang_pairs or task.fixed_dictionary:
        return {}
    # fairseq would take them from the command's pairs, which may be fewer.
    return {"langs": sorted({language for pair in pairs for language in pair.split("-")})}


def _starts_with(given: list[str], stored: list[str]) -> bool:
    return given[: len(stored)] in (stored, as_flores(stored))


def _stored_tags(task: Any, trained: Any) -> dict[str, Any]:
    """Return what `--langtoks` and `--extra-data` said in training, beyond the plain flags."""
    stored: dict[str, Any] = {}
    main = tuple((getattr(trained, "langtoks", None) or {}).get("main") or ())
    source, target = (getattr(trained, key, None) for key in TAGS)
    is_plain = main in ((), (source, "tgt" if target else None))
    if not (is_plain or task.encoder_langtok or task.decoder_langtok):
        stored["langtoks"] = {"main": main}
    # Monolingual data adds symbols. This flag of NLLB's adds them without asking for that data.
    kinds = {*(getattr(trained, "extra_data", None) or ())}
    if kinds := {"mono_dae", "mono_lm"} if "mono_mixed_task" in kinds else kinds:
        stored["finetune_dict_specs"] = dict.fromkeys(sorted(kinds), "")
    return stored


def _as_list(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value and list(value)


def _as_flag(key: str, value: Any) -> str:
    text = ",".join(value) if isinstance(value, list) else str(value)
    if key in ("langs", "lang_pairs") and len(text) > 60:
        text = f"{text[:60].rpartition(',')[0]},... ({text.count(',') + 1:,} in all)"
    return flag(key) if value is True else f"{flag(key)} {text}"
