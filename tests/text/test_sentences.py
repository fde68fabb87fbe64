"""Splitting paragraphs, joining their translations, and reading language codes."""

import random

import pytest

from fairseq_plugin import UsageError
from fairseq_plugin.text.languages import check_language, language_of
from fairseq_plugin.text.sentences import join, split


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "a dog runs. |a man sings! |who is it?"),
        ("en", "Dr. Smith paid $3.50 on Jan. 5. |J. K. Rowling left at 5 p.m. on Monday."),
        ("en", "See e.g. www.example.com/a.b?x=1 or the U.S. army. |It is... fine."),
        ("en_XX", 'He said, "Stop. Go home." |"Why?" she asked.'),
        ("eng_Latn", "1. First item\n|2. Second item\r\n\r\n  |A title\n|It ends. ... :)"),
        ("deu_Latn", "Am 3. Oktober kam z. B. Dr. Meier. |Der 2. Platz ging 1990. |Gut."),
        ("zho_Hans", "今天天气很好。|他说：“走吧。我们去公园。”|你去吗？"),  # noqa: RUF001
        ("hin_Deva", "मैं घर जा रहा हूँ। |डॉ. शर्मा आए। |क्या तुम आओगे?"),
        ("en", "a dog runs . |a sign says &quot; stop . &quot;"),
        ("en", f'He said, "{"This is one of many. |" * 8}Why not?" and left. |It rained.'),
        ("zh", f"他说“{'今天天气很好。|' * 8}走吧。”|你去吗"),
        ("de", "ein hund rennt . |am 3. mai kam z. b. dr. meier. |über wen? |gut!"),
        ("cs", "pes běží. |muž zpívá."),
        ("source", "A name that is no language. |It gets English rules."),
    ],
)
def test_where_a_paragraph_is_split(language, marked):
    text = marked.replace("|", "")
    paragraph = split(text, language)
    assert paragraph.sentences == [each.strip() for each in marked.split("|")]
    assert join(*paragraph, language) == text


def test_no_character_is_lost():
    chance = random.Random(0)
    for _ in range(500):
        text = "".join(
            chance.choices([*'aB3.?"( \t\n\r。।é😀\x1c\xa0\u2028\udc80', "Dr. ", ". "], k=30)
        )
        sentences, gaps = split(text, chance.choice(["en", "de", "zh", "hi"]))
        assert all(sentences)
        assert not "".join(gaps).strip()
        assert "".join(map(str.__add__, sentences, [*gaps, ""])) == text.strip()
    assert split(" \n", "en") == ([], [])


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        *[(code, "AB\n\n  CD") for code in ("zh", "zh_CN", "jpn_Jpan", "yue_Hant")],
        *[(code, "A B\n\n  C D") for code in ("de", "kor_Hang", "tha_Thai", "target", None)],
    ],
)
def test_sentences_are_joined_as_the_target_script_does(language, expected):
    assert join("ABCD", ["", "\n\n  ", " "], language) == expected


def test_each_familys_codes_name_one_language():
    assert {*map(language_of, ["ar", "ar_AR", "arb_Arab"])} == {"ar"}
    assert {*map(language_of, ["source", "document", "xx", None])} == {None}


@pytest.mark.parametrize(
    ("code", "nearest"), [("zh", "zho_Hans, zho_Hant$"), ("deu_latn", "deu_Latn"), (3, "")]
)
def test_an_unknown_language_names_the_nearest(code, nearest):
    with pytest.raises(UsageError, match=f"no language {code!r}: try {nearest}"):
        check_language(code, ["deu_Latn", "eng_Latn", "zho_Hans", "zho_Hant"])
