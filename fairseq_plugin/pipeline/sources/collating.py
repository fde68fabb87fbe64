"""Tokens into a sample, with whatever the task adds to them, such as language tags."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.data import data_utils
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.search.request import Request


class Frame(NamedTuple):
    """The tokens that a task puts around a line, such as language tags."""

    before_source: list[int]
    after_source: list[int]
    start_token: int  # the decoder's first input in a search
    prefix: tuple[int, ...]  # what a search is made to begin with
    # These are as in the task's training data.
    target_start: int
    before_target: list[int]
    after_target: list[int]


def frame_of(inference: Inference, start: list[int]) -> Frame:
    """Ask the task, by showing it a line of one word that begins with `start`."""
    task, request = inference.loaded.task, Request()
    word, eos = task.source_dictionary.unk(), task.source_dictionary.eos()
    sample = collate(task, [[*start, word, eos]])
    if inference.takes_tokens:
        inference.add_task_arguments([request], sample)
    tokens = sample["net_input"]["src_tokens"][0].tolist()
    place = tokens.index(word) if word in tokens else 0
    around = tokens[:place], tokens[place + 1 :], request.start_token, request.prefix
    return Frame(*around, *_around_target(task, inference.generator, start))


def collate(task: Any, sources: list[list[int]]) -> dict[str, Any]:
    """Collate sources that end with EOS. The sample's `id` says which of them each row is."""
    if type(task).build_dataset_for_inference is TranslationTask.build_dataset_for_inference:
        return _collate_plain(sources, task.source_dictionary.pad())
    lengths = list(map(len, sources))
    return collate_by_task(task, list(torch.from_numpy(_flat(sources)).split(lengths)), lengths)


def collate_by_task(task: Any, sources: list[Any], lengths: list[int]) -> dict[str, Any]:
    dataset = task.build_dataset_for_inference(sources, lengths)
    return dataset.collater([dataset[index] for index in dataset.ordered_indices()])


def _around_target(
    task: Any, generator: Any, before: list[int]
) -> tuple[int, list[int], list[int]]:
    eos = task.target_dictionary.eos()
    if isinstance(task, MultilingualTranslationTask):
        return task.get_decoder_langtok(task.args.target_lang), before, [eos]
    if isinstance(task, TranslationMultiSimpleEpochTask) and (
        spec := task.args.langtoks["main"][1]
    ):
        tag = task.data_manager.get_decoder_langtok(task.args.target_lang, spec)
        replaces = task.args.lang_tok_replacing_bos_eos
        return (tag, before, [eos]) if replaces else (eos, [tag, *before], [eos])
    end = generator.eos  # mBART's is the language's tag
    return end, before, [eos] if end == eos else [eos, end]


def add_targets(
    sample: dict[str, Any], references: list[list[int]], frame: Frame, pad: int
) -> None:
    """Add references to a sample. From text, fairseq builds only the sources."""
    targets = [frame.before_target + tokens + frame.after_target for tokens in references]
    sample["target"] = padded(targets, pad)
    shifted = [[frame.target_start, *tokens[:-1]] for tokens in targets]
    sample["net_input"]["prev_output_tokens"] = padded(shifted, pad)


def padded(rows: list[list[int]], pad: int) -> torch.Tensor:
    return data_utils.collate_tokens([torch.LongTensor(tokens) for tokens in rows], pad)


def _collate_plain(sources: list[list[int]], pad: int) -> dict[str, Any]:
    """Give the same sample as that task's own dataset, without a tensor for each sentence."""
    lengths, order = torch.tensor(list(map(len, sources))).sort(descending=True)
    width = int(lengths[0])
    tokens = np.full((len(sources), width), pad, np.int64)
    is_token = np.arange(width) >= width - lengths.numpy()[:, None]
    tokens[is_token] = _flat([sources[index] for index in order.tolist()])
    return {
        "id": order,
        "nsentences": len(sources),
        "ntokens": int(lengths.sum()),
        "net_input": {"src_tokens": torch.from_numpy(tokens), "src_lengths": lengths},
        "target": None,
    }


def _flat(sources: list[list[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(sources), np.int64)
