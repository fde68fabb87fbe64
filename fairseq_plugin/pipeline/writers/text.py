"""`--output-file`, where line N answers item N, and its plain text."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from fairseq_plugin.formats import shards
from fairseq_plugin.formats.atomic import commit, make_private, open_output, writing
from fairseq_plugin.formats.streams import STANDARD_OUTPUT, is_stream, with_compression
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers import Writer


def draft_path(output: str) -> Path:
    return Path(os.path.realpath(output) + ".partial")


class OutputFile(Writer):
    """A subclass renders an answer as text, without a last line break.

    A file's finished lines can be read in `NAME.partial`, which is renamed at the end.
    """

    name = "output"

    def __init__(self, options: GenerationOptions):
        self.options, self.path = options, options.output_file or "-"
        self.stream: IO[bytes] | None = None
        self.opened = contextlib.ExitStack()

    def write(self, parts: list[str]) -> None:
        content = "\n".join([*parts, ""]).encode()
        with writing(self.path):
            # The draft begins with its first lines, so that a refused run leaves an earlier one.
            self.stream = self.stream or self.opened.enter_context(self._draft())
            self.stream.write(content)
            self.stream.flush()

    def files(self) -> Iterable[tuple[str, str]]:
        if is_stream(self.path):
            return ()
        return [("--output-file", self.path), ("--output-file's draft", str(draft_path(self.path)))]

    def reserve(self) -> contextlib.AbstractContextManager[Any]:
        if self.path not in STANDARD_OUTPUT:
            return super().reserve()
        self.stream = sys.stdout.buffer
        return contextlib.redirect_stdout(sys.stderr)  # nothing else may reach it, whoever prints

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with self.opened:
            if is_stream(self.path) and self.path not in STANDARD_OUTPUT:
                self.stream = self.opened.enter_context(open_output(self.path))
            yield
            self.write([])  # an empty input has an output too

    @contextlib.contextmanager
    def _draft(self) -> Iterator[IO[bytes]]:
        draft = draft_path(self.path)
        with writing(self.path):
            draft.unlink(missing_ok=True)
            with draft.open("wb") as file, with_compression(file, self.path, "wb") as stream:
                usual_mode = draft.stat().st_mode
                make_private(draft)
                yield stream
            if shards.has_label(self.path):  # it describes the old file
                os.unlink(self.path + shards.SUFFIX)
            if not os.path.exists(self.path) and draft.stat().st_mode != usual_mode:
                draft.chmod(usual_mode)
            commit(draft, Path(os.path.realpath(self.path)))


class TextWriter(OutputFile):
    def render(self, answer: Answer) -> str:
        return line_of(answer)


def line_of(answer: Answer) -> str:
    if answer.hypotheses and answer.hypotheses[0].factor_symbols:
        return answer.with_factors(answer.line, answer.hypotheses[0], decoded=True)
    return answer.line
