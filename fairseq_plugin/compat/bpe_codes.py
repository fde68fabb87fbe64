"""The fastBPE package no longer builds, and subword-nmt misreads a file that starts with a BOM.

Both merge by one rule. fastBPE's files have a count after each merge, and no header.
"""

import io
from pathlib import Path
from typing import Any

from fairseq import file_utils
from fairseq.data.encoders.fastbpe import fastBPE
from fairseq.data.encoders.subword_nmt_bpe import SubwordNMTBPE

from fairseq_plugin.errors import UsageError


def apply() -> bool:
    SubwordNMTBPE.__init__ = fastBPE.__init__ = _set_up
    fastBPE.encode = SubwordNMTBPE.encode
    return True


def has_counts(path: str) -> bool:
    """Say whether a file of codes is fastBPE's."""
    return all(len(row) == 3 for row in _rows(path))


def _set_up(encoder: Any, cfg: Any) -> None:
    from subword_nmt.apply_bpe import BPE

    if cfg.bpe_codes in (None, "???"):
        raise UsageError("this --bpe needs --bpe-codes")
    path, is_fast = file_utils.cached_path(cfg.bpe_codes), isinstance(encoder, fastBPE)
    rows = _rows(path)
    if not rows or {len(row) for row in rows} != {2 + is_fast}:
        kind = "fastbpe" if is_fast else "subword_nmt"
        raise UsageError(f"{path} is not a file of codes for --bpe {kind}")
    lines = ["#version: 0.2"] if is_fast else []
    lines += [" ".join(row[:2]) for row in rows]
    separator = "@@" if is_fast else cfg.bpe_separator
    encoder.bpe = BPE(io.StringIO("\n".join(lines)), separator=separator)
    encoder.bpe_symbol = f"{separator} "


def _rows(path: str) -> list[list[str]]:
    """Return the columns of each line. A symbol may be any white space but the plain one."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    return [row for line in text.split("\n") if (row := [*filter(None, line.split(" "))])]
