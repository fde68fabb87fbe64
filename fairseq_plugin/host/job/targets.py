"""References as a task's training data has them. fairseq builds only sources from text."""

from typing import Any, NamedTuple

import torch
from fairseq.data import data_utils
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask


class Frame(NamedTuple):
    start: int  # the decoder's first input
    before: list[int]
    after: list[int]


def target_frame(task: Any, generator: Any, before: list[int]) -> Frame:
    eos = task.target_dictionary.eos()
    if isinstance(task, MultilingualTranslationTask):
        return Frame(task.get_decoder_langtok(task.args.target_lang), before, [eos])
    if isinstance(task, TranslationMultiSimpleEpochTask) and (
        spec := task.args.langtoks["main"][1]
    ):
        tag = task.data_manager.get_decoder_langtok(task.args.target_lang, spec)
        replaces = task.args.lang_tok_replacing_bos_eos
        return Frame(tag, before, [eos]) if replaces else Frame(eos, [tag, *before], [eos])
    end = generator.eos  # mBART's is the language's tag
    return Frame(end, before, [eos] if end == eos else [eos, end])


def add_targets(
    sample: dict[str, Any], references: list[list[int]], frame: Frame, pad: int
) -> None:
    targets = [frame.before + tokens + frame.after for tokens in references]
    sample["target"] = _padded(targets, pad)
    shifted = [[frame.start, *tokens[:-1]] for tokens in targets]
    sample["net_input"]["prev_output_tokens"] = _padded(shifted, pad)


def _padded(rows: list[list[int]], pad: int) -> torch.Tensor:
    return data_utils.collate_tokens([torch.tensor(tokens) for tokens in rows], pad)
