"""Sweeps and presets, through the real command."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import hydra.experimental
import pytest
import torch
import yaml
from job_runs import Jobs, in_order, lines_of
from omegaconf import OmegaConf
from speech_zoo import KEYS, read_archive, speech_zoo

from fairseq_plugin import UsageError
from fairseq_plugin.cli import hydra as hydra_entry
from fairseq_plugin.cli import sweep
from fairseq_plugin.options import GenerationOptions

PRESETS = Path(__file__).parents[2] / "configs/decoder"
ON_TEXT = sorted({path.stem for path in PRESETS.glob("*.yaml")} - {"logprobs"})


@pytest.fixture
def jobs(zoo, tmp_path, capsys):
    return Jobs(zoo, tmp_path, capsys)


def command(folder, *words, **how):
    script = Path(sys.executable).with_name("fairseq-hydra-generate")
    return subprocess.run([script, *words], capture_output=True, cwd=folder, **how)


def test_a_config_of_ones_own_needs_only_its_changes_and_every_option_is_a_key(tmp_path):
    (tmp_path / "conf").mkdir()
    mine = {"defaults": [{"decoder": "greedy"}], "task": {"data": "it's, here"}}
    mine |= {"bpe": {"_name": "subword_nmt", "bpe_codes": "codes"}, "scoring": "sacrebleu"}
    mine["generation"] = {"beam": 2, "lenpen": 3, "shortlist": {"a": "x"}, "reference_file": ["r"]}
    (tmp_path / "conf/mine.yaml").write_text(yaml.safe_dump(mine), encoding="utf-8-sig")
    words = ("--config-dir", "conf", "--config-name", "mine", "generation.beam=7", "--cfg", "job")
    cfg = yaml.safe_load(command(tmp_path, *words, check=True).stdout)
    assert set(cfg["generation"]) == {each.name for each in dataclasses.fields(GenerationOptions)}
    changed = {"beam": 7, "shortlist": ["a=x"]}
    assert cfg["generation"] | mine["generation"] | changed == cfg["generation"]
    assert (cfg["task"]["data"], cfg["generation"]["generator"]) == ("it's, here", "greedy")
    assert (cfg["bpe"]["bpe_codes"], cfg["scoring"]["_name"]) == ("codes", "sacrebleu")
    assert cfg["scoring"]["sacrebleu_tokenizer"] is None  # so the target language chooses


def test_a_config_means_what_it_says_and_is_never_an_output(zoo, jobs):
    """Norwegian is `no`, a group may be empty, and the name may end in .yml."""
    data = zoo.copy_of_data(jobs.folder)
    shutil.copy(data / "dict.yy.txt", data / "dict.no.txt")
    text = f"""defaults: [config, base, task: translation, _self_]
dataset:
task: {{data: {data}, source_lang: xx, target_lang: no}}
common_eval: {{path: {zoo.path("postnorm")}}}
generation: {{max_len_b: 8, lenpen: 1e0, input_file: {zoo.input}, output_file: 1.10}}
"""
    config = jobs.file("mine.yml", text)
    jobs.file("base.yaml", "common: {cpu: yes}\ngeneration: {max_len_b: 1, beam: 1}\n")
    reports = f"generation.report_file='{config}${{checkpoint.checkpoint_suffix}}',null"
    words = ["--config-dir", jobs.folder, "--config-name", "mine", "--multirun", reports]
    finished = command(jobs.folder, *words, text=True)
    assert "error: --report-file would overwrite the config" in finished.stderr
    assert config.read_text() == text
    assert lines_of(jobs.folder / "1.1.10") == jobs.run(input_file=zoo.input, beam=1)


@pytest.mark.parametrize(
    ("again", "who"), [("generation: {lenpen: 2}", "line 3"), ("generation.beam: 3", "it")]
)
def test_a_key_that_a_config_repeats_is_refused(jobs, monkeypatch, again, who):
    jobs.file("mine.yaml", f"generation: {{beam: 2}}\ntask: {{data: a}}\n{again}\n")
    monkeypatch.setattr("sys.argv", ["hydra", "-cd", str(jobs.folder), "-cn", "mine"])
    monkeypatch.setattr(hydra_entry.commands, "prepare_process", lambda: None)
    with pytest.raises(SystemExit, match=rf"mine\.yaml: {who} repeats the key generation"):
        hydra_entry.main()


@pytest.mark.parametrize("name", ON_TEXT)
def test_a_preset_equals_its_flags(zoo, jobs, name):
    """In this process, since a sweep composes every config twice, which is most of its time."""
    model = "cmlm" if name == "refine" else "postnorm"
    keys = [f"task.data={zoo.data}", f"common_eval.path={zoo.path(model)}", "common.cpu=true"]
    keys += ["generation.max_len_b=8", f"generation.input_file={zoo.input}", f"decoder={name}"]
    keys += [f"generation.output_file={jobs.output}", "generation.output_format=jsonl"]
    keys += ["distributed_training.distributed_world_size=1"]
    api = hydra if hasattr(hydra, "compose") else hydra.experimental
    with api.initialize_config_dir(str(PRESETS.parent)):
        hydra_entry.run_job(api.compose("generate", keys))
    preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())["generation"]
    expected = jobs.run(model, input_file=zoo.input, output_format="jsonl", **preset)
    assert lines_of(jobs.output) == expected


def test_the_logprobs_preset_prints_an_archive(tmp_path, tmp_path_factory, monkeypatch):
    speech = speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)
    keys = ["task=kaldi_speech", f"task.data={speech.data(tmp_path)}", "common.cpu=true"]
    keys += [f"common_eval.path={speech.path('wav2vec')}", "decoder=logprobs"]
    finished = command(tmp_path, *keys, f"task.dictionary={speech.dictionary_path}")
    assert finished.returncode == 0, finished.stderr
    (tmp_path / "scores.ark").write_bytes(finished.stdout)
    found = read_archive(tmp_path / "scores.ark")
    for key in KEYS:
        expected = speech.logits("wav2vec", key).log_softmax(1)
        torch.testing.assert_close(found[key], expected, atol=2e-4, rtol=1e-4)


def test_no_run_of_a_sweep_replaces_anothers_output(monkeypatch):
    monkeypatch.setattr(sweep, "_taken", set())

    def numbered(number, **keys):
        groups = {"generation": keys, "common_eval": {}, "dataset": {"num_shards": 1}}
        sweep.number_outputs(cfg := OmegaConf.create(groups), number)
        return cfg.generation

    assert numbered(3, wspecifier="ark,scp:a.ark,a.scp").wspecifier == "ark,scp:a.3.ark,a.3.scp"
    assert numbered(3, wspecifier="ark:| cat").wspecifier == "ark:| cat"
    named = {"output_file": "beam${generation.beam}"}
    assert [numbered(n, beam=n, **named).output_file for n in (1, 2)] == ["beam1", "beam2"]
    with pytest.raises(UsageError, match="an earlier run wrote beam2"):
        numbered(3, beam=2, lenpen=2, **named)


def test_a_sweep_equals_the_flags_and_ends_with_a_table(zoo, jobs):
    keys = [f"task.data={zoo.data}", f"common_eval.path={zoo.path('postnorm')}", "common.cpu=true"]
    keys += ["generation.max_len_b=8", "generation.output_file=out.txt", "scoring=sacrebleu"]
    finished = command(jobs.folder, "--multirun", *keys, "generation.beam=0,1,3", text=True)
    assert finished.stderr.splitlines()[-1] == "error: 1 of 3 runs failed"
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")] for line in finished.stdout.splitlines()[-5:]
    )
    failed, _, last = (dict(zip(header, row, strict=True)) for row in rows)
    assert failed["error"] == "--beam must be greater than 0"
    assert (last["generation.beam"], last["output"]) == ("3", "out.2.txt")
    assert float(last["sentences/s"]) > 0
    log = jobs.run("postnorm", "--scoring sacrebleu", beam=3)
    assert f"BLEU = {last['BLEU']} " in log[-1]
    assert log[-1] in finished.stdout
    assert lines_of(jobs.folder / "out.2.txt") == in_order(log, "D")
    assert lines_of(jobs.folder / "out.1.txt") != in_order(log, "D")
