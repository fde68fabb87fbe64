"""JSON Lines: an object a line, whose `text` is the source, as Sockeye reads them."""

import json
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Any

from fairseq_plugin.errors import UsageError

Record = dict[str, Any]

# Python's encoder cannot write raw text, so it writes a string with this mark, to be unquoted.
_MARK = uuid.uuid4().hex
_MARKED = re.compile(f'"{_MARK}([^"]*)"')


@dataclass(frozen=True)
class Number:
    """A JSON number as it was written, where a float would change it, such as `1e999`."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _number(text: str) -> float | Number:
    value = float(text)
    return value if repr(value) == text else Number(text)


def _object(pairs: list[tuple[str, Any]]) -> Record:
    """Refuse a repeated key, of which Python's own reader would keep only the last value."""
    if len(record := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return record


_decode = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object).decode
_encode = json.JSONEncoder(ensure_ascii=False, default=lambda number: _MARK + number.text).encode


def as_line(record: Record) -> str:
    line = _encode(record)
    return _MARKED.sub(r"\1", line) if _MARK in line else line


def parse_record(line: str, where: str) -> Record:
    """Parse one line. A blank one is a record with no keys, so that it keeps its place."""
    if not line.strip():
        return {}
    try:
        record = _decode(line)
        if "\\ud" in line or "\\uD" in line:
            as_line(record).encode()
    except json.JSONDecodeError as error:
        cause = f"not one JSON object a line ({error.msg}: column {error.colno})"
    except KeyError as key:
        cause = f"the key {key!s:.80} is repeated"
    except UnicodeError:
        cause = "a \\u escape is half of a surrogate pair"
    except (RecursionError, ValueError):
        cause = "the JSON is nested too deeply, or has too long a number"
    else:
        if isinstance(record, dict) and isinstance(record.get("text"), str):
            return record
        cause = 'expected a JSON object with a string under "text"'
    raise UsageError(f"{where}: {cause}")
