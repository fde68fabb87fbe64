"""A script's own flag wins over one of ours, and does not reach our options."""

from argparse import ArgumentError

import pytest
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_plugin.hooks.config import config_of
from fairseq_plugin.hooks.flags import OURS
from fairseq_plugin.options import GenerationOptions, flag


@pytest.mark.parametrize("when", ["before", "after", "in a group", "under another name"])
def test_a_scripts_flag_wins_over_each_of_ours(when):
    parser = options.get_parser("a script")
    if when != "before":
        options.add_generation_args(parser)
    owner = parser.add_argument_group("its own") if when == "in a group" else parser
    names = {name: flag(f"my_{name}" if when == "under another name" else name) for name in OURS}
    for name, own in names.items():
        owner.add_argument(own, dest=name, default="its default")
    if when == "before":
        options.add_generation_args(parser)
    options.add_dataset_args(parser, gen=True)
    args = options.parse_args_and_arch(parser, ["data", names["lexicon"], "words", "--beam", "3"])

    assert (args.lexicon, args.engine) == ("words", "its default")
    configs = [
        config_of(args),
        *([convert_namespace_to_omegaconf(args)] if when == "after" else []),
    ]
    for given in (args, *(cfg.generation for cfg in configs)):
        assert GenerationOptions.read(given).changed("beam", *OURS) == ["--beam"]


def test_our_other_flags_stay_and_fairseqs_still_conflict():
    parser = options.get_generation_parser()
    parser.add_argument("--lexicon")
    with pytest.raises(ArgumentError, match="conflicting option"):
        parser.add_argument("--beam")
    args = options.parse_args_and_arch(parser, ["data", "--lexicon", "x", "--engine", "generic"])
    assert GenerationOptions.read(args).changed(*OURS) == ["--engine"]
