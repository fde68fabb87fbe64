"""Builds a decoding graph for a CTC model: FOLDER/graph.fst, and its outputs in FOLDER/words.txt.

With an ARPA model, the graph spells its words in the dictionary's letters, each with `|` after it.
Without one, it is the bare CTC topology, whose outputs are the dictionary's tokens.
Kaldi and OpenFst must be on the PATH.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from fairseq_plugin.errors import UsageError, error_line
from fairseq_plugin.formats.lines import numbered_lines

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]  # fairseq's first four outputs. The first is blank.
WORD_END = "|"
# The topology has an arc for each pair of tokens.
MOST_TOKENS = 2000


def topology(tokens: int) -> Iterator[str]:
    """A state is the last frame's token. A label is a column plus one, since 0 is epsilon."""
    for last in range(tokens):
        for token in range(tokens):
            yield f"{last} {token} {token + 1} {0 if token in (0, last) else token + 1}"
        yield f"{last}"


def lexicon(words: list[str], labels: dict[str, int], backoff: int) -> Iterator[str]:
    state = 0
    for number, word in enumerate(words, 1):
        for position, letter in enumerate(word):
            source, output = (state, 0) if position else (0, number)
            state += 1
            yield f"{source} {state} {labels[letter]} {output}"
        yield f"{state} 0 {labels[WORD_END]} 0"
    yield f"0 0 {backoff} {len(words) + 1}"  # lets the language model's back-off symbol through
    yield "0"


def unigrams(arpa: str) -> Iterator[str]:
    is_inside = False
    for _, line in numbered_lines(arpa):
        fields = line.split()
        if fields and fields[0].startswith("\\"):
            if is_inside:
                return
            is_inside = fields[0] == "\\1-grams:"
        elif is_inside and len(fields) > 1 and fields[1] not in SPECIALS:
            yield fields[1]


def kaldi(pipeline: str, folder: Path, lines: Iterator[str]) -> None:
    text = "".join(f"{line}\n" for line in lines).encode()
    if subprocess.run(
        ["bash", "-o", "pipefail", "-c", pipeline], input=text, cwd=folder
    ).returncode:
        raise UsageError(f"this failed in {shlex.quote(str(folder))}: {pipeline}")


def write_symbols(symbols: list[str], folder: Path) -> None:
    lines = (f"{symbol} {number}\n" for number, symbol in enumerate(["<eps>", *symbols]))
    (folder / "words.txt").write_text("".join(lines), encoding="utf-8")


def build(dictionary: str, arpa: str | None, folder: Path) -> None:
    if not all(map(shutil.which, ("arpa2fst", "fstcompile"))):
        raise UsageError("Kaldi and OpenFst are not on the PATH")
    tokens = SPECIALS + [line.split()[0] for _, line in numbered_lines(dictionary) if line.strip()]
    if len(tokens) > MOST_TOKENS:
        raise UsageError(f"{dictionary} has more than {MOST_TOKENS} tokens")
    folder.mkdir(parents=True, exist_ok=True)
    if arpa is None:
        write_symbols(tokens, folder)
        return kaldi("fstcompile > graph.fst", folder, topology(len(tokens)))

    labels = {token: column + 1 for column, token in enumerate(tokens)}
    if WORD_END not in labels:
        raise UsageError(f"{dictionary} has no {WORD_END}: the recipe is for models of letters")
    listed, letters = list(unigrams(arpa)), labels.keys() - {WORD_END}
    words = [word for word in listed if set(word) <= letters]
    if not words:
        raise UsageError(f"{arpa} has no word in the dictionary's letters: is the case the same?")
    print(f"{len(words):,} of {len(listed):,} words can be spelled", file=sys.stderr)
    write_symbols([*words, "#0", "<s>", "</s>"], folder)
    backoff = len(tokens) + 1
    (folder / "backoff.int").write_text(f"{backoff}\n")
    compile_sorted = "fstcompile | fstarcsort --sort_type=olabel"
    kaldi(f"{compile_sorted} > T.fst", folder, topology(len(tokens)))
    kaldi(f"{compile_sorted} > L.fst", folder, lexicon(words, labels, backoff))
    kaldi(
        "arpa2fst --disambig-symbol='#0' --read-symbol-table=words.txt --max-arpa-warnings=0 - - "
        "| fsttablecompose L.fst - | fstdeterminizestar --use-log=true | fstminimizeencoded "
        "| fstrmsymbols backoff.int | fstarcsort --sort_type=ilabel "
        "| fsttablecompose T.fst - > graph.fst",
        folder,
        (line for _, line in numbered_lines(arpa)),
    )
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dictionary", help="the model's, such as dict.ltr.txt")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--arpa", help="a language model of words, which may be gzipped")
    args = parser.parse_args()
    try:
        build(args.dictionary, args.arpa, args.folder)
    except UsageError as error:
        sys.exit(error_line(error))
