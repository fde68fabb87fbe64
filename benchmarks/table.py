"""A Markdown table with a line for each system's run."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import median
from typing import TextIO

from benchmarks.command import Transcript
from benchmarks.quality import best_agreement, bleu


@dataclass(frozen=True)
class Measurement:
    transcript: Transcript
    command_seconds: float
    peak_rss_bytes: float
    peak_gpu_bytes: float | None


def median_of(repeats: list[Measurement]) -> Measurement:
    """Each figure's median, with the first repeat's translations."""
    decoding_seconds = median(repeat.transcript.decoding_seconds for repeat in repeats)
    gpu_bytes = [repeat.peak_gpu_bytes for repeat in repeats if repeat.peak_gpu_bytes is not None]
    return Measurement(
        replace(repeats[0].transcript, decoding_seconds=decoding_seconds),
        median(repeat.command_seconds for repeat in repeats),
        median(repeat.peak_rss_bytes for repeat in repeats),
        median(gpu_bytes) if gpu_bytes else None,
    )


class Table:
    def __init__(self, on_gpu: bool, file: TextIO | None = None) -> None:
        self._file = file
        self._on_gpu = on_gpu
        self._columns = [
            *("models", "batch", "sentences", "     system"),
            *("decoding s", "speed-up", "command s", "speed-up", "RSS MiB", "of stock"),
            *(("GPU MiB", "of stock") if on_gpu else ()),
            *("  BLEU", "same text"),
        ]

    def print_header(self) -> None:
        self._print(self._columns)
        self._print(["-" * (len(column) - 1) + ":" for column in self._columns])

    def print_note(self, labels: list[str], note: str) -> None:
        self._print([*labels, note.replace("|", "\\|")])

    def print_row(self, labels: list[str], row: Measurement, stock: Measurement | None) -> None:
        decoding, score = row.transcript.decoding_seconds, bleu(row.transcript)
        cells = [
            f"{decoding:.2f}",
            _ratio(stock.transcript.decoding_seconds if stock else None, decoding),
            f"{row.command_seconds:.1f}",
            _ratio(stock.command_seconds if stock else None, row.command_seconds),
            *_memory(row.peak_rss_bytes, stock.peak_rss_bytes if stock else None),
        ]
        if self._on_gpu:
            cells += _memory(row.peak_gpu_bytes, stock.peak_gpu_bytes if stock else None)
        cells.append("-" if score is None else f"{score:.2f}")
        cells.append(f"{best_agreement(stock.transcript, row.transcript):.1%}" if stock else "-")
        self._print([*labels, *cells])

    def _print(self, cells: list[str]) -> None:
        pairs = zip_longest(cells, self._columns, fillvalue="")
        line = " | ".join(cell.rjust(len(column)) for cell, column in pairs)
        print("|", line, "|", file=self._file, flush=True)


def _memory(peak: float | None, stock_peak: float | None) -> list[str]:
    return ["-" if peak is None else f"{peak / 2**20:,.0f}", _ratio(peak, stock_peak)]


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if numerator and denominator else "-"
