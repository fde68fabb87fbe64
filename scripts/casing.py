"""Takes letter case out of text as a factor, and puts it back. casing_recipe.sh uses it."""

import argparse
from collections.abc import Callable
from pathlib import Path

from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from fairseq_plugin.formats.lines import numbered_lines

CASES: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "title": str.capitalize,
    "hyphenated": str.title,
    "upper": str.upper,
}


def case_of(word: str) -> str:
    """The first case that gives the word back. None does for "McDonald", which becomes a title."""
    return next((name for name, apply in CASES.items() if apply(word.lower()) == word), "title")


def split(arguments: argparse.Namespace) -> None:
    tokenise = Tokenizer13a()
    lines = [tokenise(line).split() for _, line in numbered_lines(arguments.text)]
    kinds: dict[str, Callable[[str], str]] = {"cased": str, "lower": str.lower, "case": case_of}
    for kind, convert in kinds.items():
        path = Path(arguments.folder, kind, arguments.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(" ".join(map(convert, each)) + "\n" for each in lines), "utf-8")


def join(arguments: argparse.Namespace) -> None:
    for _, line in numbered_lines(arguments.text):
        pairs = (word.rpartition("|") for word in line.split())
        print(*(CASES.get(case, str)(word) for word, _, case in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("split", help="write FOLDER/{cased,lower,case}/NAME")
    for name in ("text", "folder", "name"):
        command.add_argument(name)
    command.set_defaults(run=split)
    command = commands.add_parser("join", help="print lines of word|case as cased text")
    command.add_argument("text")
    command.set_defaults(run=join)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
