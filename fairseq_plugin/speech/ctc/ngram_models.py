"""Reads the words of an n-gram language model, as ARPA text or in KenLM's binary format."""

import itertools
import mmap
from collections.abc import Iterator
from typing import TextIO

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lines import numbered_lines

BINARY_MARK = b"mmap lm http://kheafield.com/code"
MARKERS = ("<s>", "</s>", "<unk>", "<UNK>")
LONGEST_PREAMBLE = 1000  # lines before an ARPA file's unigrams


def is_binary(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            head = file.read(len(BINARY_MARK))
    except OSError as error:
        raise UsageError(f"--lm-path: cannot read {path}: {error.strerror}") from None
    if head.startswith((b"PK", b"\x80")):
        raise UsageError(f"--lm-path {path} is a checkpoint: a CTC model needs ARPA or KenLM")
    return head == BINARY_MARK


def vocabulary(path: str) -> list[str]:
    """Return the words, in the file's order and without the markers of a sentence."""
    words = _binary_words(path) if is_binary(path) else _arpa_words(path)
    return [word for word in dict.fromkeys(words) if word not in MARKERS]


def _binary_words(path: str) -> list[str]:
    """Read the words of a binary model.

    KenLM ends the file with its words, each followed by a zero byte, and <unk> first.
    """
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.rfind(b"<unk>\0")
        if start < 0 or data[-1]:
            raise UsageError(f"--lm-path {path} is cut short, or was built without its words (-v)")
        return data[start:-1].decode(errors="replace").split("\0")


def _arpa_words(path: str) -> Iterator[str]:
    rows = _rows(path)
    if ["\\1-grams:"] not in itertools.islice(rows, LONGEST_PREAMBLE):
        raise UsageError(f"--lm-path {path} is neither an ARPA model nor KenLM's binary")
    for row in itertools.takewhile(lambda row: not row[0].startswith("\\"), rows):
        yield from row[1:2]


def _rows(path: str) -> Iterator[list[str]]:
    """Yield the fields of each line that is not blank.

    Only spaces and tabs separate fields, since a word may hold any other character.
    """
    for _, line in numbered_lines(path):
        if row := [field for field in line.replace("\t", " ").split(" ") if field]:
            yield row


def write_for_kenlm(path: str, output: TextIO) -> None:
    """Copy an ARPA model in the one form that KenLM reads.

    That is uncompressed, with no BOM or preamble, with tabs between fields, and with bigrams.
    """
    order = highest = 0
    for row in itertools.dropwhile(lambda row: row != ["\\data\\"], _rows(path)):
        if row[0].endswith("-grams:") and row[0][1:-7].isdecimal():
            order = int(row[0][1:-7])
            output.write("ngram 2=0\n" * (highest == 1) + f"\n{row[0]}\n")
        elif row == ["\\end\\"]:
            output.write("\n\\2-grams:\n" * (highest == 1) + "\n\\end\\\n")
        elif order:
            fields = [row[0], " ".join(row[1 : order + 1]), *row[order + 1 :]]
            output.write("\t".join(fields) + "\n")
        else:
            highest += row[0] == "ngram"
            output.write(f"ngram {''.join(row[1:])}\n" if row[0] == "ngram" else f"{row[0]}\n")
