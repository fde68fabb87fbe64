"""Which searches get the int8 output layer."""

import dataclasses

import pytest
import torch
from oracle import EOS, PAD, UNK

from fairseq_plugin.engine.fast.screened import HARMLESS, reads_only_the_best
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.finalizers import Ranking
from fairseq_plugin.search.settings import SearchSettings

PLAIN = SearchSettings(50, PAD, UNK, EOS, 5, 1, Ranking(1), 0, 1, 0, (1,), True, 0, False, True)
CAPACITY = Capacity(4, 5, 64, 64, 0, torch.device("cpu"))


@pytest.mark.parametrize(
    "change",
    [
        {"sampling": (5, 0)},
        {"temperature": 0.5},
        {"unk_penalty": -1},
        {"member_weights": (1, 1)},
        {"lm_weight": 0.1},
        {"rewards": ((7, 1.0),)},
    ],
)
def test_a_search_that_reads_other_logits_is_exact(change):
    assert not reads_only_the_best(dataclasses.replace(PLAIN, **change), CAPACITY)


def test_a_new_setting_is_exact_once_it_is_used():
    later = dataclasses.make_dataclass(
        "Later", [("novelty", float, 0)], bases=(SearchSettings,), frozen=True
    )
    assert reads_only_the_best(later(**vars(PLAIN)), CAPACITY)
    assert not reads_only_the_best(later(**vars(PLAIN), novelty=1), CAPACITY)
    assert not reads_only_the_best(PLAIN, dataclasses.replace(CAPACITY, required_width=4))


def test_every_harmless_name_is_a_field():
    assert vars(PLAIN).keys() | vars(CAPACITY).keys() >= HARMLESS
