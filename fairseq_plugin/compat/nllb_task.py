"""NLLB's branch of fairseq has flags that add symbols after the language tags."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq import utils
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from fairseq_plugin.errors import UsageError

DATA_SOURCE_TAGS = ("<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>")
SWITCHES = {
    "--add-data-source-prefix-tags": "add NLLB's three tags for kinds of data to the dictionary",
    "--add-ssl-task-tokens": "add NLLB's tags for monolingual tasks to the dictionary",
    "--enable-m2m-validation": "no effect; NLLB's commands pass it",
    "--is-moe": "refused, since this fairseq has no mixture of experts",
}


def apply() -> bool:
    add_args, prepare = MultilingualDatasetManager.add_args, MultilingualDatasetManager.prepare
    if "add_data_source_prefix_tags" in MultilingualDatasetManager.__init__.__code__.co_names:
        return False

    def add_nllb_args(parser: ArgumentParser) -> None:
        add_args(parser)
        parser._option_string_actions["--langs"].type = _languages
        for flag, text in SWITCHES.items():
            parser.add_argument(flag, action="store_true", help=text)
        text = "the monolingual tasks that an NLLB model was trained on, as a dictionary's keys"
        parser.add_argument("--finetune-dict-specs", type=utils.eval_str_dict, help=text)

    def prepare_with_tags(cls: type, load_dictionary: Any, args: Any, **kwargs: Any) -> Any:
        if getattr(args, "is_moe", False):
            raise refusal_of_experts("a model that needs --is-moe")
        languages, dictionaries, training = prepare.__func__(cls, load_dictionary, args, **kwargs)
        for dictionary in dictionaries.values():
            missing = [each for each in _symbols(args) if each not in dictionary]
            # They are added only if the model has rows for exactly these. Some people fill those
            # rows already, with three made-up `--langs`.
            if getattr(args, "embedding_rows", None) in (None, len(dictionary) + len(missing)):
                for symbol in missing:
                    dictionary.add_symbol(symbol)
        return languages, dictionaries, training

    def build_hiding_tags(task: Any, *args: Any, **kwargs: Any) -> Any:
        generator, known = build_generator(task, *args, **kwargs), task.target_dictionary
        tags = {known.index(each) for each in _symbols(task.args) if each in DATA_SOURCE_TAGS}
        if tags := tags - {known.unk()}:
            generator.symbols_to_strip_from_output = generator.symbols_to_strip_from_output | tags
        return generator

    build_generator = TranslationMultiSimpleEpochTask.build_generator
    TranslationMultiSimpleEpochTask.build_generator = build_hiding_tags
    MultilingualDatasetManager.add_args = staticmethod(add_nllb_args)
    MultilingualDatasetManager.prepare = classmethod(prepare_with_tags)
    return True


def note_embedding_rows(state: dict[str, Any]) -> None:
    """Tell the stored task how many symbols its model has room for."""
    task = getattr(state["cfg"], "task", None)
    table = state.get("model", {}).get("decoder.embed_tokens.weight")
    if isinstance(task, Namespace) and table is not None and _symbols(task):
        task.embedding_rows = len(table)


def refusal_of_experts(subject: str) -> UsageError:
    return UsageError(
        f"{subject} is a mixture of experts, which only fairseq's nllb branch runs: "
        "use one of the dense models"
    )


def _languages(text: str) -> list[str]:
    """Parse `--langs`, which on that branch may also name a file with the list."""
    if os.path.isfile(text):
        return Path(text).read_text("utf-8-sig").replace(",", " ").split()
    return utils.csv_str_list(text)


def _symbols(args: Any) -> list[str]:
    """Return the symbols that NLLB's branch appends after the language tags, in its order."""
    kinds = {*(getattr(args, "extra_data", None) or ())}
    if "mono_mixed_task" in kinds:
        kinds |= {"mono_dae", "mono_lm"}
    kinds.update(getattr(args, "finetune_dict_specs", None) or ())
    has_mask = "mono_dae" in kinds or getattr(args, "lang_tok_style", None) == "mbart"
    names_tasks = bool(getattr(args, "add_ssl_task_tokens", False))
    return [
        *["<mask>"] * has_mask,
        *["__dae__"] * (has_mask and names_tasks),
        *DATA_SOURCE_TAGS * bool(getattr(args, "add_data_source_prefix_tags", False)),
        *["__lm__"] * ("mono_lm" in kinds and names_tasks),
    ]
