"""`--wspecifier`: a Kaldi table of transcripts, or of frame scores."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators.base import GAVE_NAN
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers import Writer
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices
from fairseq_plugin.speech.kaldi import tables as kaldi_tables


class KaldiWriter(Writer):
    name = "table"

    def __init__(self, options: GenerationOptions):
        self.options, self.standard_output = options, 1
        self.table = kaldi_tables.Wspecifier.parse(str(options.wspecifier))

    def render(self, answer: Answer) -> tuple[str, bytes] | None:
        if not answer.hypotheses:
            return None
        key, scores = answer.item.record["id"], answer.hypotheses[0].frame_scores
        is_matrix = self.options.generator == "logprobs"
        return key, self._matrix(key, scores) if is_matrix else f"{answer.line}\n".encode()

    def write(self, parts: list[Any]) -> None:
        for key, value in parts:
            self.add(key, value)

    def files(self) -> Iterable[tuple[str, str]]:
        names = filter(None, (self.table.archive, self.table.script))
        return [("--wspecifier", name) for name in names if not name.startswith("|")]

    @contextlib.contextmanager
    def reserve(self) -> Iterator[None]:
        reserved = kaldi_tables.reserved_standard_output
        with reserved() if self.table.uses_standard_output else contextlib.nullcontext(1) as output:
            self.standard_output = output
            yield

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        with kaldi_tables.open_table(self.table, self.standard_output) as self.add:
            yield

    def _matrix(self, key: str, scores: Any) -> bytes:
        # Kaldi would skip an empty matrix, and exit as if all were well.
        if not len(scores):
            raise UsageError(f"utterance {key} is too short: the model gives it no frames")
        if np.isnan(scores).any():
            raise UsageError(f"utterance {key}: {GAVE_NAN}")
        if self.options.compress:
            if np.isinf(scores).any():
                raise UsageError(f"utterance {key}: --compress cannot hold its infinite scores")
            return kaldi_matrices.as_compressed(scores)
        encode = kaldi_matrices.as_text if self.table.is_text else kaldi_matrices.as_binary
        return encode(scores)
