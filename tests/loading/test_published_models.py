"""The commands of docs/models.md, and what published checkpoints need of the loader."""

import contextlib
import json
import math
import os
import re
import shutil
from pathlib import Path

import published
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel
from published import INPUT, NLLB_LANGUAGES
from speech_zoo import KEYS, SpeechZoo, lines_of
from torch.nn import functional

import fairseq_plugin
from fairseq_plugin import UsageError, cli
from fairseq_plugin.compat.nllb_task import DATA_SOURCE_TAGS
from fairseq_plugin.export import programs
from fairseq_plugin.loading.nllb_languages import FLORES_200, as_flores
from fairseq_plugin.text.guides import LANGUAGE_KEYS

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
EXAMPLES = dict(re.findall(r"^\| (.+?) \| `([^`]*--path [^`]*)`", PAGE, re.MULTILINE))
TAGGED = "--task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok"
SHORT = ("--max-len-b", 8)
AS_JSON = ("--output-format", "jsonl")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return SpeechZoo(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="module", autouse=True)
def stand_ins(zoo, speech, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(tmp_path_factory.mktemp("published"))
        published.write_all(zoo, speech)
        yield


def words_of(family):
    return EXAMPLES[family].split()


def assert_same(json_lines, expected):
    assert len(expected) == len(INPUT)
    for record, (score, text) in zip(map(json.loads, json_lines), expected, strict=True):
        assert (record["score"], record["translation"]) == (pytest.approx(float(score), 1e-4), text)


@pytest.fixture
def fairseqs_own(run):
    """The score and the text of each line, from fairseq's own command and the flags it needs."""

    def translate(flags):
        lines = run("interactive", *flags.split(), "--input", "input.txt", *SHORT, stock=True)
        return [line.split("\t")[1:] for line in lines if line.startswith("D-")]

    return translate


PIECES = "--bpe sentencepiece --sentencepiece-model"
FAIRSEQS_FLAGS = {
    "WMT": "wmt19 --path wmt19/model1.pt:wmt19/model2.pt -s en -t de --tokenizer moses "
    "--bpe fastbpe --bpe-codes wmt19/bpecodes",
    "M2M-100": f"m2m --path m2m/418M_last_checkpoint.pt -s en -t de {TAGGED} --lang-pairs en-de "
    f"--fixed-dictionary m2m/model_dict.128k.txt {PIECES} m2m/spm.128k.model",
    "mBART": "mbart50 --path mbart/model.pt -s en_XX -t ro_RO --langs en_XX,ro_RO "
    f"--task translation_from_pretrained_bart {PIECES} mbart/sentence.bpe.model",
    "mBART-50": f"mbart50 --path mbart50/model.pt -s en_XX -t ro_RO {TAGGED} "
    "--lang-dict mbart50/ML50_langs.txt --lang-pairs en_XX-ro_RO --lang-tok-style mbart "
    f"{PIECES} mbart50/sentence.bpe.model",
}


@pytest.mark.parametrize("family", FAIRSEQS_FLAGS)
def test_a_text_example_gives_what_fairseq_gives(run, fairseqs_own, family):
    ours = run("generate", *words_of(family), *SHORT, *AS_JSON)
    assert_same(ours, fairseqs_own(FAIRSEQS_FLAGS[family]))


@pytest.mark.parametrize("family", [*FAIRSEQS_FLAGS, "NLLB"])
def test_a_text_example_runs_with_exactly_its_flags(run, family):
    assert len(run("generate", *words_of(family))) == len(INPUT)


@pytest.mark.parametrize("family", [*FAIRSEQS_FLAGS, "NLLB", "BART"])
def test_a_folder_is_enough_to_export(family, tmp_path, monkeypatch):
    flags = words_of(family)[: words_of(family).index("--input-file")]
    monkeypatch.setattr(programs, "write", lambda *_: None)
    monkeypatch.setattr(
        "sys.argv", ["fairseq-plugin", "export", *flags, f"--output-dir={tmp_path}"]
    )
    cli.main()
    model = fairseq_plugin.load(flags[1], **dict(zip(LANGUAGE_KEYS, flags[3::2], strict=False)))
    exported = json.loads((tmp_path / "dictionaries.json").read_text())
    assert exported["target"] == model._open.loaded.task.target_dictionary.symbols


def test_a_missing_dictionary_is_named_with_those_that_there_are(run):
    with pytest.raises(UsageError, match=r"needs dict\.fr\.txt, but wmt19 has dict\.de\.txt, dict"):
        run("generate", *words_of("WMT"), "-t", "fr")


def test_a_list_of_languages_may_be_as_an_editor_saves_it(run, tmp_path):
    (tmp_path / "langs.txt").write_bytes("en_XX \r\n\r\nro_RO".encode("utf-8-sig"))
    flags = [*words_of("mBART-50"), *SHORT, *AS_JSON]
    assert run("generate", *flags, "--lang-dict", tmp_path / "langs.txt") == run("generate", *flags)


def test_the_python_examples_give_what_the_commands_give(run):
    wmt = fairseq_plugin.load("wmt19", source_lang="en", target_lang="de")
    assert wmt.translate(INPUT[:1]) == run("generate", *words_of("WMT"))[:1]
    names = {"fairseq_plugin": fairseq_plugin}
    exec(re.search(r"-->\n```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    assert names["translations"][0] == run("generate", *words_of("NLLB"))[0]


def test_nllb_needs_only_its_languages(run, fairseqs_own, tmp_path):
    ours = run("generate", *words_of("NLLB"), *SHORT, *AS_JSON, "--engine", "fast")

    # fairseq 0.12.2 needs the three tags in the dictionary's file, and it prints them.
    symbols = Path("nllb/dictionary.txt").read_text().split()[::2]
    symbols += [f"__{language}__" for language in NLLB_LANGUAGES]
    published.write_dictionary(tmp_path / "whole.txt", [*symbols, *DATA_SOURCE_TAGS])
    flags = f"nllb --path nllb/checkpoint.pt -s eng_Latn -t deu_Latn {TAGGED} --lang-pairs a-b "
    flags += f"--langs {','.join(NLLB_LANGUAGES)} --fixed-dictionary {tmp_path}/whole.txt "
    own = fairseqs_own(f"{flags} {PIECES} nllb/flores200_sacrebleu_tokenizer_spm.model")
    assert_same(ours, [(score, re.sub(r"<\w+_DATA>", "", text)) for score, text in own])


def test_nllbs_tags_for_kinds_of_data_are_not_printed():
    model = fairseq_plugin.load(
        "nllb/checkpoint.pt", source_lang="eng_Latn", target_lang="fra_Latn"
    )
    line = {"text": "a b c", "target_prefix": "a <MINED_DATA> b"}
    (result,) = model.generate([line], max_len_b=8, token_scores=True)
    assert "<MINED_DATA>" in result.tokens
    assert result.translation.startswith("a b")


def test_flores_codes_work_where_a_checkpoint_stores_older_ones(zoo, run, tmp_path):
    old = shutil.copytree("nllb", tmp_path / "old")
    state = published.nllb(zoo)
    state["cfg"]["task"].langs = ["ace_Arab", "deu", "eng", "fra"]
    torch.save(state, old / "checkpoint.pt")
    expected = run("generate", *words_of("NLLB"), *SHORT, *AS_JSON)
    for languages in (["-s", "eng_Latn", "-t", "deu_Latn"], ["-s", "eng", "-t", "deu"]):
        flags = ["--path", old, *languages, "--input-file", "input.txt", *SHORT, *AS_JSON]
        assert run("generate", *flags) == expected

    # In the whole list, some codes changed their letters too.
    older = [{"pes_Arab": "fas", "eng_Latn": "eng"}.get(code, code) for code in FLORES_200]
    assert as_flores(older) == FLORES_200
    assert len({*FLORES_200}) == 202


def test_m2ms_files_count_for_more_than_its_stored_task(zoo, run, tmp_path):
    other = shutil.copytree("m2m", tmp_path / "other")
    path = other / "418M_last_checkpoint.pt"
    state = torch.load(path, weights_only=False)
    state["cfg"]["task"] = published.text_model(zoo, "postnorm")["cfg"]["task"]
    torch.save(state, path)
    flags = [*words_of("M2M-100"), *SHORT, *AS_JSON]
    assert run("generate", *flags, "--path", other) == run("generate", *flags)


@pytest.mark.parametrize(
    ("family", "code", "nearest"), [("NLLB", "de", "deu_Latn"), ("mBART", "ro", "ro_RO")]
)
def test_an_unknown_language_is_refused_with_the_nearest(run, family, code, nearest):
    with pytest.raises(UsageError, match=f"no language '{code}': try {nearest}$"):
        run("generate", *words_of(family), "-t", code)


def test_a_multilingual_checkpoint_that_lacks_nllbs_switches_loads(zoo, run, tmp_path):
    state = published.text_model(zoo, "multilingual")
    del state["cfg"]["task"].add_data_source_prefix_tags
    torch.save(state, tmp_path / "model.pt")
    flags = ["--path", tmp_path / "model.pt", "-s", "xx", "-t", "yy", "--input-file", "input.txt"]
    assert len(run("generate", zoo.data, *flags, *SHORT)) == len(INPUT)


def test_nllb_takes_its_branchs_flags_and_the_usual_workaround(tmp_path):
    options = {"source_lang": "eng_Latn", "target_lang": "deu_Latn", "max_len_b": 8}
    explicit = {"task": "translation_multi_simple_epoch", "lang_pairs": "eng_Latn-deu_Latn"}
    explicit |= {"encoder_langtok": "src", "decoder_langtok": True, **options}
    (tmp_path / "langs.txt").write_bytes((",".join(NLLB_LANGUAGES) + "\r\n").encode("utf-8-sig"))
    branch = {"add_data_source_prefix_tags": True, "enable_m2m_validation": True}
    scores = {
        fairseq_plugin.load("nllb/checkpoint.pt", **each).generate(["a b c"])[0].score
        for each in [
            options,
            {**options, "task": explicit["task"]},
            {**explicit, **branch, "langs": tmp_path / "langs.txt"},
            {**explicit, "langs": [*NLLB_LANGUAGES, "x", "y", "z"]},
        ]
    }
    assert len(scores) == 1


def test_an_nllb_checkpoint_that_stores_another_task_still_gets_its_tags(zoo, run, tmp_path):
    torch.save(published.text_model(zoo, "postnorm", 2 + 3), tmp_path / "model.pt")
    flags = f"{TAGGED} -s en -t de --lang-pairs en-de --input input.txt".split()
    flags += ["--path", tmp_path / "model.pt", "--fixed-dictionary", "nllb/dictionary.txt", *SHORT]
    expected = run("interactive", ".", *flags, "--langs", "de,en,x,y,z")
    found = run("interactive", ".", *flags, "--langs", "de,en")
    assert lines_of("P", found) == lines_of("P", expected) != {}


def test_a_mixture_of_experts_is_refused(zoo, tmp_path):
    torch.save(published.nllb(zoo, moe_freq=4, moe_expert_count=128), tmp_path / "moe.pt")
    with pytest.raises(UsageError, match=r"moe\.pt is a mixture of experts"):
        checkpoint_utils.load_model_ensemble([str(tmp_path / "moe.pt")])
    (tmp_path / "split-shared.pt").touch()  # as the published one is, beside a file for each expert
    with pytest.raises(UsageError, match=r"split\.pt is a mixture of experts"):
        fairseq_plugin.load(tmp_path / "split.pt")


def test_a_multilingual_model_asks_for_its_languages(run):
    with pytest.raises(UsageError, match="multilingual: name the languages with -s and -t"):
        run("generate", "--path", "nllb", "--input-file", "input.txt")


def test_a_fixed_dictionary_works_in_load_and_the_hub():
    path, line = "m2m/418M_last_checkpoint.pt", "▁ a b c"
    options = {"source_lang": "en", "target_lang": "de", "lang_pairs": "en-de"}
    options |= {"fixed_dictionary": "m2m/model_dict.128k.txt"}
    hub = TransformerModel.from_pretrained(".", path, lang_dict=None, **options).eval()
    (best, *_) = hub.generate(hub.encode(line), max_len_b=8, generator="stock")
    (ours,) = fairseq_plugin.load(path, max_len_b=8, **options).generate([line])
    assert ours.score * math.log(2) == pytest.approx(float(best["score"]), abs=1e-4)


def test_the_bart_example_gives_what_fairseqs_hub_gives(run):
    files = {"gpt2_encoder_json": "encoder.json", "gpt2_vocab_bpe": "vocab.bpe"}
    files = {key: f"bart.large.cnn/{name}" for key, name in files.items()}
    bart = BARTModel.from_pretrained("./bart.large.cnn", **files).eval()
    flags = {"beam": 4, "lenpen": 2.0, "max_len_b": 140, "min_len": 55, "no_repeat_ngram_size": 3}
    summaries = bart.sample(INPUT, generator="stock", **flags)
    assert run("generate", *words_of("BART")) == summaries == bart.sample(INPUT, **flags)
    assert min(map(len, summaries)) > 40


def test_a_checkpoints_own_positions_apply(zoo, tmp_path, caplog):
    limits = {"max_source_positions": 3000, "max_target_positions": 3000}
    torch.save(published.text_model(zoo, "postnorm", model=limits, **limits), tmp_path / "long.pt")
    model = fairseq_plugin.load(tmp_path / "long.pt", zoo.data, max_len_b=3)
    assert model.translate(["w1 " * 1110]) != [""]
    with pytest.raises(UsageError, match="the model takes 2,999"):
        model.translate(["w1 " * 3000])


@pytest.mark.parametrize(("family", "name"), [("wav2vec 2.0", "wav2vec"), ("HuBERT", "hubert")])
def test_a_ctc_example_gives_the_models_best_path(run, speech, family, name):
    found = lines_of("H", run("generate", *words_of(family)))
    assert [" ".join(found[key].split()) for key in KEYS] == [speech.words(name, k) for k in KEYS]


def test_the_speech_to_text_example_finds_its_dictionary(run, speech):
    named = ["--path", "s2t/checkpoint.pt", "--dictionary", speech.dictionary_path]
    expected = lines_of("D", run("generate", "audio", *named))
    assert lines_of("D", run("generate", *words_of("speech-to-text"))) == expected != {}


def test_a_speech_to_text_manifest_gives_what_fairseq_gives(run):
    flags = "s2t --task speech_to_text --config-yaml config.yaml --path s2t/checkpoint.pt"
    command = ("generate", *flags.split(), "--max-tokens", 50000, *SHORT)
    assert lines_of("D", run(*command)) == lines_of("D", run(*command, stock=True)) != {}


@torch.no_grad()
def adapted_logits(speech, weights, audio, row=0):
    """Run the plain model, and add each layer's adapter by hand."""
    trunk = speech.model("large").w2v_encoder.w2v_model

    def adapt(layer, _, output):
        prefix = f"w2v_encoder.w2v_model.encoder.layers.{[*trunk.encoder.layers].index(layer)}"
        names = ("ln_W", "ln_b", "W_a", "b_a", "W_b", "b_b")
        gain, shift, down, down_bias, up, up_bias = (
            weights[f"{prefix}.adapter_layer.{name}"][row] for name in names
        )
        normalised = functional.layer_norm(output[0], [16]) * gain + shift
        return output[0] + (normalised @ down.T + down_bias).relu() @ up.T + up_bias, output[1]

    with contextlib.ExitStack() as hooks:
        for layer in trunk.encoder.layers:
            hooks.enter_context(layer.register_forward_hook(adapt))
        hidden = trunk.extract_features(audio[None], None)["x"][0]
    return hidden @ weights["w2v_encoder.proj.weight"].T + weights["w2v_encoder.proj.bias"]


def test_mms_takes_the_chosen_languages_adapter_and_dictionary(run, speech):
    found = lines_of("H", run("generate", *words_of("MMS")))
    french = published.mms(speech)["adapter"]["fra"]
    for key, audio in speech.audio.items():
        logits = adapted_logits(speech, french["model"], functional.layer_norm(audio, audio.shape))
        logits[:, 0] += 0.5  # the model's blank_weight
        path = logits.argmax(1).unique_consecutive()
        expected = french["task_state"]["target_dictionary"].string(path[path != 0], "letter")
        assert found[key].split() == expected.split()
    assert all(found.values())


@pytest.mark.parametrize(
    ("flags", "fault"),
    [([], "needs a language"), (["--target-lang", "fre"], "has no adapter for fre")],
)
def test_mms_names_its_languages(run, flags, fault):
    with pytest.raises(UsageError, match=f"{fault}: choose one of its 2 .* such as .*fra"):
        run("generate", *words_of("MMS")[:-2], *flags)


@torch.no_grad()
def test_stacked_adapters_are_chosen_in_a_script(speech, tmp_path):
    state = published.mms(speech, adapters=2)
    del state["adapter"]
    state["cfg"]["task"]["multi_corpus_keys"] = "eng, fra"
    torch.save(state, tmp_path / "stacked.pt")
    paths, audio = [str(tmp_path / "stacked.pt")], speech.audio["b-2"]
    with pytest.raises(UsageError, match="several adapters"):
        checkpoint_utils.load_model_ensemble(paths)
    (model,), _ = checkpoint_utils.load_model_ensemble(paths, {"target_lang": "fra"})
    logits = model.eval()(source=audio[None], padding_mask=None)["encoder_out"][:, 0]
    expected = adapted_logits(speech, state["model"], audio, row=1)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
