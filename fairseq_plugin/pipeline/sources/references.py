"""`--reference-file`: one or several references for each line of the input."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from fairseq.data import data_utils

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lines import numbered_lines, place
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.text.subwords import Subwords

Line = tuple[int, str, Sequence[str]]  # its number from 1, its text and its references

# Each of these removals also deletes spaces, so it would ruin a line that has no subwords.
IN_SUBWORDS = {
    "sentencepiece": "\u2581",
    "wordpiece": r"^\s*_",
    "letter": r"^\s*\S( \S)*\s*$",
    "_EOW": "_EOW",
}


class References:
    def __init__(self, options: GenerationOptions):
        self.paths, self.columns = options.reference_files, options.num_refs or 1
        self.has_streams = any(map(is_stream, self.paths))
        if options.score_reference and len(self.paths) * self.columns > 1:
            raise UsageError("--score-reference scores one reference for each line")
        for path in () if options.num_refs or self.has_streams else self.paths:
            # Tabs at a line's ends are either stray, or stand beside a blank reference.
            lines = (line for _, line in numbered_lines(path) if line.strip())
            counts = {(line.count("\t"), line.strip().count("\t")) for line in lines}
            totals, inner = {total for total, _ in counts}, {own for _, own in counts}
            if 0 in totals or not any(inner):
                continue
            is_regular = 1 in (len(totals), len(inner))
            if is_regular and len(self.paths) == 1 and not options.score_reference:
                self.columns = max(inner) + 1
            effect = f"holds {self.columns} references" if self.columns > 1 else "is one reference"
            warn(f"{path} has a tab in every line, and each line {effect}: see --num-refs")

    def __len__(self) -> int:
        return len(self.paths) * self.columns

    def beside(self, lines: Iterable[tuple[int, str]], input_name: str) -> Iterator[Line]:
        """Yield each numbered line of the input with its references."""
        if not self.paths:
            yield from ((number, line, ()) for number, line in lines)
            return
        for line, *given in itertools.zip_longest(lines, *map(numbered_lines, self.paths)):
            # Any file may end in blank lines that the others lack.
            for path, reference in zip(self.paths, given, strict=True):
                if line is None and reference and reference[1].strip():
                    cause = "a reference past the end of the input"
                    raise UsageError(f"{place(path, reference[0])}: {cause}")
                if reference is None and line and line[1].strip():
                    raise UsageError(
                        f"{place(input_name, line[0])}: {path} has no reference for it"
                    )
            if line:
                texts = [reference[1] if reference else "" for reference in given]
                number, source = line
                yield number, source, texts if self.columns == 1 else self._split(texts[0], number)

    def _split(self, line: str, number: int) -> list[str]:
        texts = line.split("\t", self.columns - 1) if line.strip() else [""] * self.columns
        if len(texts) < self.columns:
            cause = f"expected {self.columns} references, with tabs between them"
            raise UsageError(f"{place(self.paths[0], number)}: {cause}")
        return texts


def as_scored(references: Sequence[str], subwords: Subwords) -> list[str]:
    """Join the subwords of the references that have any, under `--remove-bpe` without `--bpe`."""
    removal = None if subwords.bpe else subwords.post_process
    marks = IN_SUBWORDS.get(removal or "", "")
    return [
        data_utils.post_process(line, removal) if removal and re.search(marks, line) else line
        for line in references
    ]
