"""Our conversion of flags, which the other tests use too, gives what fairseq's gives."""

import pytest
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from job_runs import TASKS
from omegaconf import OmegaConf
from zoo import ARCHITECTURES

from fairseq_plugin.hooks.config import config_of

MANY = "--bpe subword_nmt --bpe-codes it's --tokenizer moses -s en -t de --scoring sacrebleu"
MANY += " --print-alignment --constraints --remove-bpe --lenpen 2 --batch-size 3 --fp16"
MANY += " --reference-file a --results-path ${task.data}/x --dataset-impl raw"


@pytest.mark.parametrize(
    ("parser", "flags"),
    [
        (options.get_generation_parser, MANY),
        (options.get_interactive_generation_parser, TASKS["multilingual"]),
        (options.get_training_parser, ARCHITECTURES["lm"] + " --optimizer adam --lr 1,2"),
    ],
)
def test_it_equals_fairseqs(parser, flags):
    given = options.parse_args_and_arch(parser(), ["data", *flags.split()])
    given.sentence_avg = False  # without it, fairseq takes the default's text for True
    ours, theirs = (
        OmegaConf.to_container(convert(given), resolve=True)
        for convert in (config_of, convert_namespace_to_omegaconf)
    )
    assert ours.keys() == theirs.keys()
    for group in theirs:
        assert repr(ours[group]) == repr(theirs[group])
