"""A language for each line gives what a model that was loaded for that pair gives."""

import json

import published
import pytest
import torch
from published import write

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.engine.scheduler import Scheduler

SHORT = {"max_len_b": 6}
TEXT = "a bad cab"
PAIRS = {
    "nllb": [("eng_Latn", "deu_Latn"), ("deu_Latn", "fra_Latn"), ("fra_Latn", "eng_Latn")],
    "mbart": [("en_XX", "ro_RO"), ("ro_RO", "en_XX")],
}


@pytest.fixture(scope="module")
def folders(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("languages")
    for name, dictionary, state in [
        ("nllb", "dictionary.txt", published.nllb(zoo)),
        ("mbart", "dict.txt", published.text_model(zoo, "mbart", langs="en_XX,ro_RO")),
    ]:
        (root / name).mkdir()
        pieces = published.write_sentencepiece(root / name / "pieces.model")
        published.write_dictionary(root / name / dictionary, pieces)
        torch.save(state, root / name / "model.pt")
    return root


@pytest.fixture(scope="module")
def nllb(folders):
    with fairseq_plugin.load(folders / "nllb", **SHORT) as model:
        yield model


def keys(pair):
    return dict(zip(("source_lang", "target_lang"), pair, strict=True))


def described(results):
    return [
        (each.translation, each.tokens, pytest.approx(each.score, abs=1e-4)) for each in results
    ]


@pytest.mark.parametrize("family", PAIRS)
def test_each_line_gets_the_result_of_its_pair(folders, family, run, tmp_path):
    options = {**SHORT, "token_scores": True}
    pairs = list(map(keys, PAIRS[family]))
    models = [fairseq_plugin.load(folders / family, **options, **pair) for pair in pairs]
    one = fairseq_plugin.load(folders / family, **options, **pairs[0])
    for line, how in [
        ({"text": TEXT}, {}),
        ({"text": TEXT}, {"engine": "generic"}),
        ({"text": TEXT}, {"generator": "stock"}),
        ({"text": f"{TEXT}. {TEXT}"}, {}),
        ({"text": TEXT, "avoid": ["a"], "constraints": ["b"]}, {}),
    ]:
        expected = described(model.generate([line], **how)[0] for model in models)
        lines = [line | pair for pair in pairs]
        assert described(one.generate(lines, **how)) == expected
        assert described(one.submit(line, **pair, **how).result(60) for pair in pairs) == expected
    lines = [{"text": TEXT} | pair for pair in pairs]
    scored = [model.score([TEXT], ["a b"])[0] for model in models]
    assert described(one.score(lines, ["a b"] * len(lines))) == described(scored)

    write(tmp_path / "in.jsonl", map(json.dumps, lines))
    flags = ["--path", folders / family, "--input-file", tmp_path / "in.jsonl", "--max-len-b", 6]
    assert run("generate", *flags) == [model.translate([TEXT])[0] for model in models]


def test_the_directions_share_a_batch(nllb, monkeypatch):
    add, sizes = Scheduler.add, []
    monkeypatch.setattr(Scheduler, "add", lambda s, own: add(s, own) or sizes.append(own.requests))
    nllb.translate([{"text": TEXT} | keys(pair) for pair in PAIRS["nllb"]])
    assert [len({request.prefix for request in each}) for each in sizes] == [3]


def test_a_key_wins_over_a_keyword_and_a_bad_language_fails_only_its_line(nllb):
    lines = [TEXT, {"text": TEXT, "target_lang": "fra_Latn"}, {"text": TEXT, "target_lang": "fr"}]
    usual, french, failed = nllb.stream(lines, token_scores=True, **keys(PAIRS["nllb"][0]))
    assert (usual.tokens[0], french.tokens[0]) == ("__deu_Latn__", "__fra_Latn__")
    assert failed.error == "the model has no language 'fr': try fra_Latn"
    with pytest.raises(UsageError, match="multilingual, so it needs a target_lang"):
        nllb.translate([TEXT], source_lang="eng_Latn")


def test_a_bilingual_model_takes_only_its_own_pair(zoo):
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, **SHORT)
    own, other = model.generate([{"text": "w1", "target_lang": code} for code in ("yy", "fr")])
    assert (own.error, other.error) == (None, "target_lang is 'fr', and the model has only yy")


def test_moses_follows_each_lines_language(folders):
    model = fairseq_plugin.load(folders / "nllb", tokenizer="moses", **keys(PAIRS["nllb"][0]))
    subwords = model._open.subwords.for_languages("fr", "en", model._open.loaded.task)
    assert subwords.tokenizer.encode("l'eau") == "l&apos; eau"
    assert subwords.target_tokenizer.encode("it's") == "it &apos;s"
