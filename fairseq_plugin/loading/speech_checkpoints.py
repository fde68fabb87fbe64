"""Loads a fine-tuned checkpoint with its own dictionary, and without its pretraining's files."""

import os
from collections.abc import Iterable
from typing import Any

from fairseq.data import Dictionary

from fairseq_plugin.compat import mms_adapters
from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading import checkpoints
from fairseq_plugin.speech import task as speech_task

OUTPUT_LAYERS = (
    "w2v_encoder.proj.weight",
    "encoder.ctc_proj.weight",
    "decoder.embed_tokens.weight",
)


def has_decoder(cfg: Any) -> bool:
    try:
        return any(key.startswith("decoder.") for key in checkpoints.peek(cfg).shapes)
    except Exception:  # loading explains what is wrong, once the flags have been checked
        return True


def reads_text(weight_names: Iterable[str]) -> bool:
    return any("encoder.embed_tokens." in name for name in weight_names)


def mender(cfg: Any) -> checkpoints.Mend:
    """Return a function that readies a speech checkpoint for fairseq, and leaves others alone."""
    name = speech_task.name_of(cfg)
    chosen = speech_task.given_dictionary(cfg.task) if name == speech_task.NAME else None
    # git main names MMS's language before the subset, as in `--gen-subset eng:dev`.
    prefix, _, subset = cfg.dataset.gen_subset.rpartition(":")
    language = getattr(cfg.task, "target_lang", None) or prefix or None

    def mend(state: checkpoints.State, path: str) -> None:
        nonlocal chosen
        if name == speech_task.NAME and reads_text(state["model"]):
            raise UsageError(f"{path} is a model of text, so it cannot decode speech")
        if mms_adapters.choose_language(state, path, language):
            cfg.dataset.gen_subset = subset
        state["task_state"] = state.get("task_state") or {}
        _detach_from_pretraining(state, path)
        if name in (speech_task.NAME, *speech_task.MANIFEST_TASKS):
            chosen = _dictionary(state, path, chosen, cfg)
            state["task_state"]["target_dictionary"] = chosen

    return mend


def _detach_from_pretraining(state: dict[str, Any], path: str) -> None:
    model = state["cfg"].model
    if "w2v_encoder.proj.weight" not in state["model"] and not hasattr(model, "w2v_path"):
        return
    if getattr(model, "w2v_args", None) is None:
        if not os.path.exists(needed := getattr(model, "w2v_path", None) or "."):
            raise UsageError(
                f"{path} does not store its architecture, which it left in {needed}: name that "
                "pretrained checkpoint with --model-overrides \"{'w2v_path': 'FILE'}\""
            )
        return
    # HuBERT would read its clusters' dictionaries, to size a table that only pretraining uses.
    if state["model"].pop("w2v_encoder.w2v_model.label_embs_concat", None) is not None:
        state["task_state"]["dictionaries"] = [None]


def _dictionary(state: dict[str, Any], path: str, chosen: Any, cfg: Any) -> Dictionary:
    stored = state["task_state"].get("target_dictionary")
    if chosen is None:
        chosen = stored or _beside_manifest(cfg, state["cfg"].task)
    if stored and not isinstance(chosen, speech_task.Numbered) and stored.symbols != chosen.symbols:
        raise UsageError(f"{path} stores another dictionary than --dictionary or the first model")
    sizes = [len(state["model"][key]) for key in OUTPUT_LAYERS if key in state["model"]]
    if chosen is None:
        raise UsageError(
            f"{path} stores no dictionary: name its outputs with --dictionary FILE, "
            f"or count them with --num-targets {sizes[0] if sizes else 'N'}"
        )
    if sizes and sizes[0] != len(chosen):
        given = f"the dictionary has {len(chosen)}, with the 4 symbols that fairseq puts first"
        if isinstance(chosen, speech_task.Numbered):
            given = f"--num-targets is {len(chosen)}"
        raise UsageError(f"{path} has {sizes[0]} outputs, but {given}")
    return chosen


def _beside_manifest(cfg: Any, trained: Any) -> Dictionary | None:
    if speech_task.name_of(cfg) == speech_task.NAME:
        return None
    path = label_file(cfg, trained, "dict.{}.txt")
    if not os.path.isfile(path):
        raise UsageError(f"there is no dictionary at {path}")
    return Dictionary.load(path)


def label_file(cfg: Any, trained: Any, pattern: str) -> str:
    """Return the path of a manifest task's labels. `pattern` has a place for their kind."""
    labels = cfg.task.labels or getattr(trained, "labels", None) or "ltr"
    folder = getattr(cfg.task, "label_dir", None) or cfg.task.data
    kind = labels if isinstance(labels, str) else labels[0]
    return os.path.join(folder, pattern.replace("{}", kind))
