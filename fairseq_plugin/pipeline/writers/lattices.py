"""`--lattice-file`: a line of JSON for each sentence's whole beam."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO

from fairseq_plugin.formats.atomic import open_output, writing
from fairseq_plugin.formats.streams import split_compression
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers import Writer


class LatticeWriter(Writer):
    """Writes lattices. Outside `open`, it appends each window, for callers that never finish."""

    name = "lattices"

    def __init__(self, path: str, shard: int | None = None):
        plain, compression = split_compression(path)
        self.path = path if shard is None else f"{plain}.shard{shard}{compression}"
        self.file: IO[bytes] | None = None

    def render(self, answer: Answer) -> str | None:
        return answer.hypotheses[0].lattice if answer.hypotheses else None

    def write(self, parts: list[str]) -> None:
        opened = contextlib.nullcontext(self.file) if self.file else open_output(self.path, True)
        with writing(self.path), opened as file:
            file.write("\n".join([*parts, ""]).encode())

    def files(self) -> Iterable[tuple[str, str]]:
        return [("--lattice-file", self.path)]

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with open_output(self.path) as self.file:
            yield
        self.file = None
