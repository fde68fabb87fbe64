"""The CTC beam search, against flashlight-text driven by hand on our frame scores."""

import itertools
import json
import math
import random

import numpy as np
import pytest
from speech_zoo import KEYS, read_archive, speech_zoo

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.speech.ctc import sentences
from fairseq_plugin.speech.ctc.beam import BeamSettings, Language, LexiconSearch
from fairseq_plugin.speech.ctc.paths import Alphabet, Tokens, Transcript

library = pytest.importorskip("flashlight.lib.text.decoder")
WORDS = ["".join(each) for size in (1, 2) for each in itertools.product("ABCDE", repeat=size)]
SEARCH = {"beam": 20, "lm_weight": 0.5, "word_score": 2.0, "nbest": 3}


@pytest.fixture
def speech(tmp_path_factory, monkeypatch):
    return speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)


def write_arpa(path, words):
    chance = random.Random(0)
    unigrams = [f"{-chance.uniform(1, 3):.3f}\t{word}\t-0.2" for word in ["<unk>", "<s>", *words]]
    bigrams = [f"{-chance.uniform(0, 1):.3f}\t{a} {b}" for a, b in itertools.pairwise(words)]
    counts = f"ngram 1={len(unigrams) + 1}\nngram 2={len(bigrams)}"
    parts = ["\\data\\", counts, "\n\\1-grams:", *unigrams, "-1\t</s>", "\n\\2-grams:", *bigrams]
    path.write_text("\n".join([*parts, "\n\\end\\\n"]))
    return path


@pytest.fixture
def generate(speech, run, tmp_path):
    def run_with(*flags, **options):
        words = [
            word for key, each in options.items() for word in (f"--{key}".replace("_", "-"), each)
        ]
        return run("generate", speech.data(tmp_path), *speech.flags("large"), *flags, *words)

    return run_with


def by_hand(scores, known, arpa, spellings):
    """Set the library up as fairseq's wav2vec recipe does, and return each (text, score)."""
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    words, silence = [*spellings, "<unk>"], known.index("|")
    lm, trie = KenLM(str(arpa), Dictionary(words)), library.Trie(len(known), silence)
    for number, tokens in enumerate(spellings.values()):
        trie.insert(list(map(known.index, tokens)), number, lm.score(lm.start(False), number)[1])
    trie.smear(library.SmearingMode.MAX)
    weights = SEARCH["lm_weight"], SEARCH["word_score"], -math.inf, 0
    options = library.LexiconDecoderOptions(
        SEARCH["beam"], len(known), 25, *weights, False, library.CriterionType.CTC
    )
    decoder = library.LexiconDecoder(options, trie, lm, silence, 0, len(words) - 1, [], False)
    best = {}
    for result in decoder.decode(scores.data_ptr(), *scores.shape):
        best.setdefault(" ".join(words[n] for n in result.words if n >= 0), result.score)
    return [(text, pytest.approx(score / math.log(2), abs=1e-3)) for text, score in best.items()]


@pytest.mark.parametrize("has_lexicon", [False, True])
def test_it_equals_its_library(speech, generate, tmp_path, has_lexicon):
    spellings = {word.lower() if has_lexicon else word: [*word, "|"] for word in WORDS}
    options = SEARCH | {"lm_path": write_arpa(tmp_path / "lm.arpa", [*spellings])}
    if has_lexicon:
        options["lexicon"] = tmp_path / "lexicon"
        options["lexicon"].write_text(
            "".join(f"{w}\t{' '.join(s)}\n" for w, s in spellings.items())
        )
    generate("--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/scores")
    scores = read_archive(tmp_path / "scores")
    found = list(map(json.loads, generate("--output-format", "jsonl", **options)))
    assert [record["id"] for record in found] == KEYS
    assert sum(len(record["words"]) for record in found) > 5
    for record in found:
        expected = by_hand(scores[record["id"]], speech.dictionary, options["lm_path"], spellings)
        assert [(each["text"], each["score"]) for each in record["nbest"]] == expected[:3]
        assert [word["word"] for word in record["words"]] == record["text"].split()
        times = [word[edge] for word in record["words"] for edge in ("start", "end")]
        assert times == sorted(times)
        assert max(times, default=0) <= 0.02 * len(scores[record["id"]]) + 1e-6

    model = fairseq_plugin.load(
        speech.path("large"), dictionary=speech.dictionary_path, cpu=True, **options
    )
    assert model.transcribe(speech.files[KEYS[-1]])[0].text == found[-1]["text"]


def test_a_language_model_as_users_save_it(generate, tmp_path):
    clean = write_arpa(tmp_path / "clean.arpa", WORDS)
    untidy = tmp_path / "untidy.arpa"
    untidy.write_text("\ufeff" + clean.read_text().replace("\t", " "), newline="\r\n")
    assert generate(lm_path=untidy, **SEARCH) == generate(lm_path=clean, **SEARCH)


@pytest.mark.parametrize(
    ("words", "cause"),
    [([word.lower() for word in WORDS], "the case differs"), (["XY", "Z"], "shares no words")],
)
def test_a_language_model_of_other_words_is_refused(generate, tmp_path, words, cause):
    with pytest.raises(UsageError, match=cause):
        generate(lm_path=write_arpa(tmp_path / "lm.arpa", words), lm_weight=1)


def test_accents_apart_from_their_letters_are_spelt_as_the_model_does(tmp_path):
    alphabet, scores = Alphabet("_|\xc4B", 0), np.log(np.eye(4)[[2, 3, 1]] * 0.96 + 0.01)
    for in_lm, in_lexicon in itertools.product(["\xc4", "A\u0308"], ["\xc4", "A\u0308", None]):
        arpa = write_arpa(tmp_path / "lm.arpa", [f"{in_lm}B", "B"])
        (path := tmp_path / "lexicon").write_text(f"{in_lexicon}B {in_lexicon} B |\nB B |\n")
        search = LexiconSearch(Language(alphabet.symbols, 0, str(arpa), in_lexicon and str(path)))
        (best,) = search.search(scores, BeamSettings(5, 25, 1, 0, 1), 0)
        assert ([word.text for word in best.words], search.warnings) == (["\xc4B"], [])


def test_long_scores_are_cut_between_words_and_joined_by_score(monkeypatch):
    monkeypatch.setattr(sentences, "LONGEST", 40)
    alphabet = Alphabet("_|AB", 0)
    path = np.array([2, 3, 1, 0, 3, 3, 2, 1, 0, 0, 0] * 12)
    scores = np.log(np.eye(4, dtype=np.float32)[path] * 0.96 + 0.01)
    pieces = list(sentences.cut(np.array_split(scores, 7), alphabet))
    assert np.array_equal(np.concatenate([piece for _, piece in pieces]), scores)
    assert len(pieces) > 3
    assert {offset % 11 for offset, _ in pieces[1:]} <= {8, 9, 10}

    tokens = Tokens.of(path[:1], np.zeros(1), 0)
    lists = [[Transcript(score, tokens, [score]) for score in own] for own in [(0, -5), (-1, -2)]]
    assert [each.words for each in sentences.join(lists, 3)] == [[0, -1], [0, -2], [-5, -1]]
