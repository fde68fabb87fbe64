"""Seeded damage to each kind of file that we parse ourselves gives a result or a one-line error."""

import contextlib
import random
import zlib

import numpy as np
import pytest

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import shards
from fairseq_plugin.formats.journal import Counts, Journal, Window
from fairseq_plugin.formats.lexicons import read_lexicon
from fairseq_plugin.formats.settings import Settings
from fairseq_plugin.speech.ctc import lexicon, ngram_models
from fairseq_plugin.speech.ctc.paths import Alphabet
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices
from fairseq_plugin.speech.kaldi.tables import Wspecifier

ROUNDS = 400
PIECES = [b"\0", b"\xff" * 4, b"\n", b"\r", b" ", b",", b":", b"[", b"]", b"-1", b"nan", b"1e999"]
PIECES += [b"9" * 30, b"null", b'""', b"{}", b"[]", b"~", b"\x7f\xff\xff\x7f"]
VALUES = np.random.default_rng(0).normal(size=(9, 3))
pytestmark = pytest.mark.filterwarnings("error")


def damaged(content):
    chance = random.Random(content)
    for _ in range(ROUNDS):
        edited = bytearray(content)
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(edited) + 1)
            piece = chance.choice([b"", chance.randbytes(1), chance.choice(PIECES)])
            edited[start : start + chance.choice([0, 1, 1, len(piece), 9])] = piece
        yield bytes(edited)


def fuzz(content, parse):
    """The sound content must parse, and the damage must be enough to cause some errors."""
    parse(content)
    errors = []
    for each in damaged(content):
        try:
            parse(each)
        except UsageError as error:
            errors.append(str(error))
    assert errors
    assert max(map(len, errors)) < 1000


@pytest.fixture
def file(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("form", ["binary", "text", "compressed"])
@pytest.mark.parametrize("rows", [2, 9])
def test_kaldi_matrices(file, form, rows):
    content = getattr(kaldi_matrices, f"as_{form}")(VALUES[:rows])
    fuzz(content, lambda each: kaldi_matrices.read(file(each), "key"))


def test_kaldi_specifiers(file):
    path = file(b"key " + kaldi_matrices.as_binary(VALUES))
    fuzz(b":4[0:3,1:2]", lambda each: kaldi_matrices.read(path + each.decode("latin-1"), "key"))
    fuzz(b"ark,t,scp:a.ark,a.scp", lambda each: Wspecifier.parse(each.decode("latin-1")))


def test_lexicons_and_language_models(file):
    fuzz(b"a\tx\t-0.5\nb\ty\t-1e-3\n<eps>\tz\t-2\n", lambda each: read_lexicon(file(each), 1))
    alphabet = Alphabet(["_", "|", "A", "B"], 0)
    fuzz(b"AB A B |\nB B |\n", lambda each: lexicon.read(file(each), alphabet, None))
    arpa = b"\\data\\\nngram 1=2\n\n\\1-grams:\n-1\tA\n-1\t</s>\n\n\\end\\\n"
    fuzz(arpa, lambda each: ngram_models.vocabulary(file(each)))


def test_a_shards_label(file):
    label = shards.Label(shards.Shard(1, 2), "strided", 5, 2, Settings({"--beam": 5}))
    shards.write_label(output := file(b""), label)
    with open(output + shards.SUFFIX, "rb") as written:
        content = written.read()
    fuzz(content, lambda each: file(each, "file.shard") and shards.read_label(output))


def test_the_journal(tmp_path):
    """The windows' checksums are made to fit, or the damage would never reach the parser."""
    path = tmp_path / "out.resume"
    with contextlib.closing(Journal(path)) as journal:
        journal.start(Settings({"--beam": 5}, ["--beam"]))
        journal.append(Window(Counts(2, 2), {"output": ["a", "b"], "table": [["key", b"\0B"]]}))
    header, window = path.read_bytes().splitlines()

    def parse(content):
        first, *others = content.split(b"\n")
        signed = (b"%08x %s\n" % (zlib.crc32(each), each) for each in others)
        path.write_bytes(first + b"\n" + b"".join(signed))
        with contextlib.closing(Journal(path)) as journal:
            journal.job()[1].differences(Settings({"--beam": 4}))
            for each in journal.windows():
                Counts().add(each.counts)
                assert all(isinstance(parts, list) for parts in each.parts.values())

    fuzz(header + b"\n" + window.partition(b" ")[2], parse)
