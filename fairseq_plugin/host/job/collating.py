"""Token numbers into a sample, with whatever the task adds to them, such as language tags."""

import itertools
from typing import Any

import numpy as np
import torch
from fairseq.tasks.translation import TranslationTask


def collate(task: Any, sources: list[list[int]]) -> dict[str, Any]:
    """`sources` end with EOS. The sample's `id` says which of them each row is."""
    if type(task).build_dataset_for_inference is TranslationTask.build_dataset_for_inference:
        return _collate_plain(sources, task.source_dictionary.pad())
    lengths = list(map(len, sources))
    tensors = list(torch.from_numpy(_flat(sources)).split(lengths))
    dataset = task.build_dataset_for_inference(tensors, lengths)
    return dataset.collater([dataset[index] for index in dataset.ordered_indices()])


def _collate_plain(sources: list[list[int]], pad: int) -> dict[str, Any]:
    """The same sample as that task's own dataset gives, without a tensor for each sentence."""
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
