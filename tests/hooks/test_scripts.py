"""Existing scripts and projects, which get the plugin with no edit."""

import io
import logging
import os
import subprocess
import sys
from argparse import Namespace

import pytest
import torch
from fairseq.models import FairseqEncoder, FairseqEncoderDecoderModel, FairseqIncrementalDecoder
from zoo import assert_same, build, decode, texts

from fairseq_plugin import UsageError
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.hooks import commands

OWN_USER_DIR = """
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

@register_task("their_translation", dataclass=TranslationConfig)
class TheirTask(TranslationTask):
    def inference_step(self, generator, *args, **kwargs):
        print("their task runs a", type(generator).__name__)
        return super().inference_step(generator, *args, **kwargs)
"""


def test_the_variable_enables_the_plugin_beside_a_projects_own_user_dir(zoo, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "__init__.py").write_text(OWN_USER_DIR)
    command = [sys.executable, "-c", "from fairseq_cli.generate import cli_main; cli_main()"]
    command += [zoo.data, "--path", zoo.path("postnorm"), "--cpu", "--max-len-b", "4"]
    command += ["--user-dir", "theirs", "--task", "their_translation", "--output-file", "out.txt"]
    environment = {**os.environ, "FAIRSEQ_PLUGIN": "1", "OMP_NUM_THREADS": "1"}
    log = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "their task runs a BeamGenerator" in log
    assert len((tmp_path / "out.txt").read_text().splitlines()) == 20


def test_a_main_module_with_no_spec_is_left_alone(monkeypatch):
    """`python -m pdb` runs its script in such a module."""
    main = type(sys)("__main__")
    del main.__spec__
    monkeypatch.setitem(sys.modules, "__main__", main)
    commands.install()
    assert not hasattr(main, "main")


def test_a_script_may_replace_standard_input_and_the_config_is_only_a_debug_line(
    zoo, run, monkeypatch, caplog
):
    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\n"))
    caplog.set_level(logging.DEBUG, "fairseq_cli.interactive")
    assert "S-0\tw1 w2" in run("interactive", zoo.data, "--path", zoo.path("postnorm"))
    dumps = [each for each in caplog.records if "distributed_training" in each.getMessage()]
    assert [each.levelno for each in dumps] == [logging.DEBUG]


@pytest.mark.filterwarnings("ignore")  # torch deprecates scripting, and warns of fairseq's code
def test_scripting_our_generator_gives_fairseqs(zoo):
    task, models = zoo.load("prenorm")
    generator = build(task, models, beam=2)
    assert isinstance(generator, BeamGenerator)
    sample = {"net_input": zoo.sample()["net_input"]}
    assert_same(torch.jit.script(generator)(sample), generator(sample))
    with pytest.raises(UsageError, match="scriptable generator has no --ban-unk"):
        torch.jit.script(build(task, models, ban_unk=True))


class Echo(FairseqEncoder):
    def forward(self, src_tokens, src_lengths=None):
        return {"encoder_out": [src_tokens.T[:, :, None].float()], "encoder_padding_mask": []}

    def reorder_encoder_out(self, encoder_out, new_order):
        return self(encoder_out["encoder_out"][0][:, new_order, 0].T)


class Countdown(FairseqIncrementalDecoder):
    """Prefers the symbol before the last one, and so reaches EOS."""

    def forward(self, tokens, encoder_out=None, incremental_state=None):
        wanted = torch.where(tokens[:, -1:] == self.dictionary.eos(), 7, tokens[:, -1:] - 1)
        symbols = torch.arange(len(self.dictionary))
        return -(symbols - wanted[:, :, None] - 0.3).square() * 4, None

    def reorder_incremental_state(self, incremental_state, new_order):
        pass


def test_a_model_with_no_parameters_decodes(zoo):
    task, _ = zoo.load("postnorm")
    models = [FairseqEncoderDecoderModel(Echo(zoo.dictionary), Countdown(zoo.dictionary))]
    results = decode(task, models, zoo.sample(slice(2)), generator="beam", beam=2)
    assert [each[0] for each in texts(results)] == [[7, 6, 5, 4, 3, 2]] * 2


def test_espressos_for_validation_is_accepted_when_the_decoder_is_built(zoo):
    task, models = zoo.load("postnorm")
    sample = {**zoo.sample(slice(3)), "target": torch.full((3, 6), 5)}
    plain = task.build_generator(models, Namespace(generator="greedy", max_len_b=8))
    validating = task.build_generator(models, Namespace(generator="greedy", for_validation=True))
    tokens, log_probs, _ = validating.decode(models, sample)
    assert log_probs.shape == (3, 6, len(zoo.dictionary))
    torch.testing.assert_close(
        (tokens, log_probs), tuple(plain.decode(models, sample, for_validation=True)[:2])
    )
    assert plain.decode(models, sample).log_probs is None
    assert validating.decode(models, sample, for_validation=False).log_probs is None
