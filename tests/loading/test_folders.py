"""What `--path FOLDER` chooses, what it leaves to the flags, and what a failure to load says."""

import logging
import pickle
import sys
from argparse import Namespace
from pathlib import Path

import published
import pytest
import torch
from fairseq import options
from fairseq.data import encoders
from fairseq_cli import eval_lm
from published import write, write_dictionary

from fairseq_plugin import UsageError
from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.loading import checkpoints
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.text.subwords import Subwords

WORDS = [letter + mark for letter in "abcdefghi" for mark in ("", "@@")]
MERGES = ["a b", "ab c</w>"]


@pytest.fixture(autouse=True)
def folder(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("model/bpecodes", ["#version: 0.2", *MERGES])
    with_words("y", "z")
    save(zoo)


def with_words(*words):
    for language in ("en", "de"):
        write_dictionary(f"model/dict.{language}.txt", [*WORDS, *words])


def save(zoo, path="model/model.pt", **groups):
    state = published.text_model(zoo, "postnorm", source_lang="en", target_lang="de")
    torch.save(state | {"cfg": {**state["cfg"], **groups}}, path)


def opened(flags=""):
    words = ["--path", "model", *flags.split()]
    cfg = as_config(options.parse_args_and_arch(options.get_generation_parser(), words))
    return Subwords.of(cfg, LoadedModels(cfg, logging.getLogger()).task), cfg


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("any.pt notes.txt", "any.pt"),
        ("model2.pt model1.pt", "model1.pt model2.pt"),
        ("wmt18.model1.pt wmt18.model2.pt", "wmt18.model1.pt wmt18.model2.pt"),
        ("checkpoint1.pt checkpoint_best.pt checkpoint_last.pt", "checkpoint_best.pt"),
        ("checkpoint1.pt checkpoint2.pt", None),
        ("model.pt model1.pt", None),
    ],
)
def test_checkpoints_are_chosen_or_listed(names, chosen):
    for name in names.split():
        write(f"[x]/{name}", [])
    if chosen:
        assert checkpoints.files_of("[x]") == [f"[x]/{name}" for name in chosen.split()]
    else:
        with pytest.raises(UsageError, match=rf"several checkpoints \({names.replace(' ', ', ')}"):
            checkpoints.files_of("[x]")


def test_each_choice_is_in_the_config_and_the_log(caplog):
    _, cfg = opened()
    assert (cfg.common_eval.path, cfg.task.data) == ("model/model.pt", "model")
    assert cfg.bpe.bpe_codes == "model/bpecodes"
    assert "for model: --source-lang en --target-lang de" in caplog.messages
    assert "for model: --bpe subword_nmt --bpe-codes model/bpecodes" in caplog.messages


@pytest.mark.parametrize(
    ("words", "expected"), [(("@-@", "&quot;"), "&quot; a @-@ b &quot;"), (("y", "z"), '" a-b "')]
)
def test_the_dictionary_shows_how_moses_was_run(words, expected):
    with_words(*words)
    assert opened()[0].tokenizer.encode('"a-b"') == expected


def test_a_flag_wins_and_a_file_gets_no_text_processing():
    write("other", ["#version: 0.2", "b c</w>"])
    assert opened()[0].encode("abc.") == "abc ."
    assert opened("--bpe subword_nmt")[0].encode("abc.") == "abc ."
    assert opened("--bpe subword_nmt --bpe-codes other")[0].encode("abc.") == "a@@ bc ."
    assert opened("--tokenizer space")[0].encode("abc.") == "ab@@ c@@ ."
    assert opened("--remove-bpe")[0].encode("abc.") == "abc."
    assert opened("model -s en -t de --path model/model.pt")[0].encode("abc.") == "abc."


def test_several_subword_models_are_listed_unless_the_checkpoint_names_one(zoo):
    for name in ("one", "two"):
        published.write_sentencepiece(f"model/{name}.model")
    with pytest.raises(UsageError, match="--bpe subword_nmt for model/bpecodes, or --bpe sentence"):
        opened()
    with pytest.raises(UsageError, match=r"one of model/one\.model, model/two\.model with --bpe"):
        opened("--bpe sentencepiece")
    stored = {"sentencepiece_model": "/gone/two.model", "sentencepiece_enable_sampling": True}
    save(zoo, bpe={"_name": "sentencepiece", **stored})
    subwords, cfg = opened()
    assert (cfg.bpe.sentencepiece_model, subwords.tokenizer) == ("model/two.model", None)
    assert not subwords.bpe.enable_sampling


def test_a_folder_that_training_wrote_finds_its_data(zoo):
    Path("saved").mkdir()
    state = published.text_model(zoo, "postnorm", source_lang="en", target_lang="de")
    state["cfg"]["task"]["data"] = "model"
    torch.save(state, "saved/checkpoint_best.pt")
    _, cfg = opened("--path saved")
    assert (cfg.task.data, cfg.bpe.bpe_codes) == ("model", "model/bpecodes")


def test_languages_that_are_not_stored_are_asked_for(zoo):
    state = published.text_model(zoo, "postnorm", source_lang=None, target_lang=None)
    torch.save(state, "model/model.pt")
    with pytest.raises(UsageError, match=r"-s and -t: model has dict\.de\.txt, dict\.en\.txt"):
        opened()


def test_the_wrong_direction_gets_a_warning(caplog):
    opened("-s de -t en")
    assert "model/model.pt was trained to translate from en to de" in caplog.messages


def test_no_output_replaces_a_file_of_the_folder(run):
    write("input.txt", ["abc", "a b"])
    command = ["generate", "--path", "model", "--input-file", "input.txt"]
    with pytest.raises(UsageError, match="--bpe-codes"):
        run(*command, "--output-file", "model/bpecodes")
    assert Path("model/bpecodes").read_text().startswith("#version")


@pytest.mark.parametrize("header", ["#version: 0.2", None])
def test_codes_read_alike_from_either_tool_and_any_editor(header):
    lines = [header, *MERGES] if header else [f"{merge} 9" for merge in MERGES]
    Path("model/bpecodes").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    subwords, cfg = opened()
    assert cfg.bpe._name == ("subword_nmt" if header else "fastbpe")
    assert subwords.encode("abc abca c") == "abc ab@@ c@@ a c"
    assert subwords.decode("ab@@ c") == "abc"


def test_subwords_can_be_sent_to_another_process():
    published.write_sentencepiece("pieces")
    write("encoder.json", ['{"a": 0, "b": 1, "ab": 2}'])
    write("vocab.bpe", ["#version: 0.2", "a b"])
    gpt2 = Namespace(bpe="gpt2", gpt2_encoder_json="encoder.json", gpt2_vocab_bpe="vocab.bpe")
    pieces = Namespace(bpe="sentencepiece", sentencepiece_model="pieces")
    for subwords in (opened()[0], *(Subwords(bpe=encoders.build_bpe(b)) for b in (gpt2, pieces))):
        assert pickle.loads(pickle.dumps(subwords)).encode("aba") == subwords.encode("aba") != "aba"


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    with pytest.raises(UsageError, match=r"needs sacremoses: .*fairseq-plugin\[text\]"):
        opened()


@pytest.mark.parametrize("is_old", [False, True])
def test_an_unregistered_architecture_is_named(zoo, is_old):
    state = published.text_model(zoo, "postnorm", model={"_name": "mine", "arch": "mine"})
    old = {"args": state["cfg"]["model"], "cfg": None}
    torch.save(state | old if is_old else state, "model/model.pt")
    with pytest.raises(UsageError, match=r"architecture mine, which is not registered.*--user-dir"):
        opened()


def test_no_cause_is_guessed_for_a_failure_to_load(zoo, monkeypatch):
    state = published.text_model(zoo, "postnorm", source_lang="en", target_lang="de")
    del state["model"]["decoder.layers.0.fc1.bias"]
    torch.save(state, "model/model.pt")
    with pytest.raises(UsageError, match=r"^cannot load model/model\.pt: .*Missing key"):
        opened()
    monkeypatch.setattr(torch, "load", lambda *_, **__: bytearray(2**62))
    with pytest.raises(UsageError, match="not enough memory"):
        opened()


def test_eval_lm_points_a_translation_model_to_score_reference(monkeypatch):
    monkeypatch.setattr("sys.argv", ["eval_lm", "model", "--path", "model", "--cpu"])
    with pytest.raises(UsageError, match=r"model/model\.pt has an encoder.*--score-reference"):
        eval_lm.cli_main()
