"""Options for files in and out, scoring and resuming."""

from dataclasses import dataclass
from typing import Any, Optional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.streams import STANDARD_OUTPUT, split_compression
from fairseq_plugin.options.fields import choice, flag, option
from fairseq_plugin.options.scopes import JOB, OUR_ENTRIES, WORDS, Where

PYTHON = (Where.LOAD, Where.CALL)
WRITTEN = ("output_file", "report_file", "plot_attention", "lattice_file")


@dataclass
class JobOptions:
    input_file: Optional[str] = option(
        None, "text or JSON Lines to translate: a file, which may be compressed, or -", *JOB, *WORDS
    )
    input_format: str = choice(
        "how to read it; auto goes by the name", "auto text jsonl", *JOB, Where.TEXT
    )
    reference_file: Any = option(
        None, "a reference for each line; repeat the flag for several", *JOB, *WORDS
    )
    num_refs: int = option(
        0, "the references on each line of one file, with tabs between them", *JOB
    )
    output_file: Optional[str] = option(None, "where line N answers line N of the input", *JOB)
    output_format: str = choice(
        "how to write it; auto goes by the name, and ctm is for speech",
        "auto text jsonl ctm",
        *JOB,
        Where.PLAIN,
        Where.JSON,
    )
    token_scores: bool = option(
        False, "add each token and its score to JSON output", *JOB, *PYTHON, Where.JSON
    )
    truncate_input: bool = option(
        False, "cut a line that is too long for the model", *OUR_ENTRIES, Where.TEXT
    )
    window_lines: int = option(
        5000, "lines that are sorted by length, and saved, together", *JOB, *PYTHON
    )
    resume: bool = option(
        False, "continue the run that was writing --output-file, if there is one", *JOB
    )
    chrf: bool = option(False, "also score with sacreBLEU's chrF", *JOB)
    chrf_plus_plus: bool = option(False, "also score with chrF++, as FLORES results are", *JOB)
    ter: bool = option(False, "also score with sacreBLEU's TER", *JOB)
    report_file: Optional[str] = option(None, "write the scores and the speed here, as JSON", *JOB)
    plot_attention: Optional[str] = option(
        None, "a folder for pictures of the attention", *JOB, Where.LOAD, *WORDS
    )

    @property
    def reference_files(self) -> list[str]:
        given = self.reference_file
        return [] if given is None else [given] if isinstance(given, str) else list(map(str, given))

    @property
    def reads_json(self) -> bool:
        return _is_json(self.input_format, self.input_file)

    @property
    def writes_json(self) -> bool:
        # As text, a scored reference would be only the reference.
        scores = self.output_format == "auto" and getattr(self, "score_reference", False)
        return scores or _is_json(self.output_format, self.output_file)

    @property
    def writes_ctm(self) -> bool:
        is_named = split_compression(self.output_file or "")[0].lower().endswith(".ctm")
        return self.output_format == "ctm" or (self.output_format == "auto" and is_named)

    @property
    def writes_lines(self) -> bool:
        return self.input_file is not None or self.output_file is not None

    @property
    def writes_to_stdout(self) -> bool:
        return self.writes_lines and self.output_file in (None, *STANDARD_OUTPUT)

    def check_job(self) -> None:
        if self.window_lines < 1:
            raise UsageError("--window-lines must be greater than 0")
        if self.num_refs < 0 or (self.num_refs > 1 and len(self.reference_files) != 1):
            raise UsageError("--num-refs counts the references in one --reference-file")
        if [self.input_file, *self.reference_files].count("-") > 1:
            raise UsageError("--input-file and --reference-file cannot both be standard input")
        if self.writes_to_stdout and self.report_file in STANDARD_OUTPUT:
            raise UsageError("--report-file and the translations cannot share standard output")
        for name in ("input_file", "reference_file", *WRITTEN):
            if getattr(self, name) == "":
                raise UsageError(f"{flag(name)} is empty")


def _is_json(given: str, path: str | None) -> bool:
    if given != "auto":
        return given == "jsonl"
    return split_compression(path or "")[0].lower().endswith((".jsonl", ".ndjson"))
