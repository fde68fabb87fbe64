"""`--input-file` and `--reference-file`, a window at a time."""

import itertools
from collections.abc import Iterable, Iterator

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lines import numbered_lines, place
from fairseq_plugin.formats.records import parse_record
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.host.job.batches import Batch, Feed, Row, Share
from fairseq_plugin.host.job.encoding import Encoder
from fairseq_plugin.host.text import Text
from fairseq_plugin.host.translator import Translator
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions

Line = tuple[int, str, str | None]  # its number from 1, its text and its reference


def survey(options: GenerationOptions) -> int | None:
    """Counts the input's lines, so that a bad one ends the run before the model is even loaded."""
    path = options.input_file
    if path is None or is_stream(path):
        return None
    references = None if is_stream(options.reference_file) else options.reference_file
    size, reads_json = 0, options.reads_json
    for size, line, _ in with_references(numbered_lines(path), references, path):
        if reads_json:
            parse_record(line, path, size)
    return size


def with_references(
    lines: Iterable[tuple[int, str]], path: str | None, input_name: str
) -> Iterator[Line]:
    if path is None:
        yield from ((number, line, None) for number, line in lines)
        return
    for line, reference in itertools.zip_longest(lines, numbered_lines(path)):
        if line and reference:
            yield line[0], line[1], reference[1]
        elif line and line[1].strip():
            raise UsageError(f"{place(input_name, line[0])}: {path} has no reference for it")
        elif line:  # either file may end in blank lines that the other lacks
            yield line[0], line[1], ""
        elif reference[1].strip():
            raise UsageError(f"{place(path, reference[0])}: a reference past the end of the input")


def windows_of(lines: Iterator[Line], size: int, share: Share) -> Iterator[list[Line]]:
    while True:
        window, seen = [], 0
        for seen, line in enumerate(itertools.islice(lines, size * share.of), 1):
            if (seen - 1) % share.of == share.first:
                window.append(line)
        if not seen:
            return
        yield window


class TextFeed(Feed):
    def __init__(self, translator: Translator, share: Share, size: int | None):
        self.translator, self.share, self.size = translator, share, size
        self.options = translator.options
        self.path = str(self.options.input_file)
        self.name = "standard input" if self.path == "-" else self.path

    def windows(self, text: Text) -> Iterator[Iterable[Batch]]:
        encoder = Encoder(self.translator, text)
        if self.size is not None and not (encoder.skips or encoder.truncates):
            self._refuse_long_lines(encoder)
        lines = with_references(self._lines(), self.options.reference_file, self.path)
        for window in windows_of(lines, self.options.window_lines, self.share):
            yield encoder.batches(self._rows(window, encoder))

    def _refuse_long_lines(self, encoder: Encoder) -> None:
        """Now, and not hours in: the remedy is a changed setting, which `--resume` refuses."""
        path = self.options.reference_file
        path = path if self.options.score_reference and not is_stream(path) else None
        lines = with_references(numbered_lines(self.path), path, self.path)
        suspects = (  # a token takes at least a byte
            (number, line, reference)
            for number, line, reference in itertools.islice(
                lines, self.share.first, None, self.share.of
            )
            if len(line.encode()) >= encoder.longest_source
            or len((reference or "").encode()) >= encoder.longest_target
        )
        for row in self._rows(suspects, encoder):
            encoder.encode(row)

    def _lines(self) -> Iterator[tuple[int, str]]:
        number, assumes_text = 0, self.options.input_format == "auto"
        assumes_text &= not self.options.reads_json
        for number, line in numbered_lines(self.path):
            if number == 1 and assumes_text and line.startswith('{"'):
                warn(f"{self.name} is read as text: for JSON Lines, pass --input-format jsonl")
            if "\r" in line:
                warn(f"{self.name} has a CR inside a line, which does not end it: only LF does")
            yield number, line
        self.size = number
        if not number:
            warn(f"{self.name} is empty")

    def _rows(self, window: Iterable[Line], encoder: Encoder) -> Iterator[Row]:
        reads_json = self.options.reads_json
        for number, line, reference in window:
            name = place(self.path, number)
            if reads_json:
                record = parse_record(line, self.path, number)
                row = Row(number - 1, name, record, record.get("text", ""))
                row.factors = record.get("factors")
            else:
                row = encoder.plain_row(number - 1, name, line)
            row.reference = reference
            yield row
