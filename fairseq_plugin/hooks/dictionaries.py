"""Reads dictionary files as editors save them, and as Meta ships them.

fairseq makes a BOM part of the first word, and wants a copy of `dict.txt` for each language.
"""

import io
import itertools
import re
from pathlib import Path
from typing import Any

from fairseq.data import Dictionary
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager
from fairseq.file_io import PathManager

from fairseq_plugin.errors import UsageError

OWN = "dict.*.txt"
# A token may itself be a space, or be empty.
ENTRY = re.compile(r"(.+?|)[ \t]+([-+]?\d+)(?:[ \t]+(#fairseq:overwrite))?\s*")
PLAIN_ENTRY = re.compile(r"^(\S+) (\d+)$", re.MULTILINE)


def install() -> None:
    add_from_file, load_langs = Dictionary.add_from_file, MultilingualDatasetManager.load_langs

    def add_from_tidied_file(dictionary: Dictionary, file: Any) -> None:
        # A subclass with a header of its own has its own format.
        if not isinstance(file, str) or type(dictionary)._load_meta is not Dictionary._load_meta:
            return add_from_file(dictionary, file)
        try:
            text = _own_or_shared(Path(PathManager.get_local_path(file))).read_text("utf-8-sig")
            if _add_all_at_once(dictionary, text):
                return None
            lines = enumerate(io.StringIO(text), 1)
            tidied = [_tidy(line, file, number) for number, line in lines if line.strip()]
            return add_from_file(dictionary, io.StringIO("".join(tidied)))
        except UnicodeError:
            raise UsageError(f"{file} is not UTF-8 text") from None
        except RuntimeError as duplicate:
            raise UsageError(f"{file}: {duplicate}") from None

    def load_tidied_langs(args: Any, **more: Any) -> list[str]:
        codes = load_langs(args, **more)
        return (
            " ".join(codes).removeprefix("\N{BYTE ORDER MARK}").split() if args.lang_dict else codes
        )

    Dictionary.add_from_file = add_from_tidied_file
    MultilingualDatasetManager.load_langs = staticmethod(load_tidied_langs)


def _own_or_shared(path: Path) -> Path:
    """Return `dict.txt` for a language's dictionary, in a folder where no language has one."""
    shared = path.with_name("dict.txt")
    is_shared = path.match(OWN) and shared.exists() and not any(path.parent.glob(OWN))
    return shared if is_shared else path


def _add_all_at_once(dictionary: Dictionary, text: str) -> bool:
    """Add the entries if each is plain and new, which is five times as fast as line by line."""
    entries = dict(PLAIN_ENTRY.findall(text))
    is_plain = len(entries) == text.count("\n") and text.endswith("\n")
    is_usual = type(dictionary).add_symbol is Dictionary.add_symbol
    if not (is_plain and is_usual and entries.keys().isdisjoint(dictionary.indices)):
        return False
    dictionary.indices.update(zip(entries, itertools.count(len(dictionary.symbols))))
    dictionary.symbols += entries
    dictionary.count += map(int, entries.values())
    return True


def _tidy(line: str, file: str, number: int) -> str:
    entry = ENTRY.fullmatch(line)
    if entry is None:
        raise UsageError(f"{file}, line {number}: expected a token and a count: {line[:60]!r}")
    return " ".join(part for part in entry.groups() if part is not None) + "\n"
