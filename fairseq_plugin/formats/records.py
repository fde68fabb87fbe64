"""JSON Lines: an object a line, whose `text` is the source, as Sockeye reads them."""

import json
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lines import place

Record = dict[str, Any]

as_line = json.JSONEncoder(ensure_ascii=False).encode


def parse_record(line: str, path: str, number: int) -> Record:
    """A blank line is a record with no keys, so that it keeps its place in the output."""
    if not line.strip():
        return {}
    try:
        record = json.loads(line)
        if "\\ud" in line or "\\uD" in line:
            as_line(record).encode()
    except json.JSONDecodeError as error:
        cause = f"not one JSON object a line ({error.msg}: column {error.colno})"
    except UnicodeError:
        cause = "a \\u escape is half of a surrogate pair"
    except (RecursionError, ValueError):
        cause = "the JSON is nested too deeply, or has too long a number"
    else:
        if isinstance(record, dict) and isinstance(record.get("text"), str):
            return record
        cause = 'expected a JSON object with a string under "text"'
    raise UsageError(f"{place(path, number)}: {cause}")
