"""What a source of sentences hands to the driver."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fairseq_plugin.formats.records import Record
from fairseq_plugin.host.text import Text


@dataclass(slots=True)
class Row:
    number: int  # from 0, in the whole input
    name: str  # for messages
    record: Record
    words: str | None = None  # the source as text, where it is known
    reference: str | None = None  # as it is scored
    reference_tokens: list[int] | None = None
    factors: Any = None
    error: str | None = None  # why it is not decoded


class Batch(NamedTuple):
    rows: list[Row]
    sample: dict[str, Any] | None  # None for rows that are answered with an empty line


class Share(NamedTuple):
    """Every `of`th line from line `first`: unlike a block, it needs no count of the lines."""

    first: int = 0
    of: int = 1


class Feed:
    """Sentences in windows. A window is answered, written and saved as a whole."""

    name: str
    size: int | None = None  # of the whole input; a pipe's is known once it has been read
    is_ordered = True

    def windows(self, text: Text) -> Iterator[Iterable[Batch]]:
        """As many for every share. A window that is passed over costs nothing but its reading."""
        raise NotImplementedError

    def log(self, statistics: dict[str, int]) -> None:
        pass


def labelled(rows: list[Row], sample: dict[str, Any]) -> Batch:
    sample["names"] = [row.name for row in rows]
    sample["records"] = [row.record for row in rows]
    return Batch(rows, sample)
