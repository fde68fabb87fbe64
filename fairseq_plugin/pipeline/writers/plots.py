"""`--plot-attention`: a picture of each sentence's attention."""

import io
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from fairseq_plugin import extras
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.atomic import open_output
from fairseq_plugin.notices import warn
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.writers import Writer

MOST_PLOTS = 200  # a picture takes far longer than a translation
CELL, MARGIN, LARGEST = 0.28, 1.5, 30  # inches


class PlotWriter(Writer):
    name = "plots"

    def __init__(self, folder: str):
        self.folder = folder
        self.figures = extras.require("matplotlib.figure", "plot")

    def render(self, answer: Answer) -> tuple[int, bytes] | None:
        item, source, detokenizer = answer.item, answer.item.source, answer.detokenizer
        if item.number >= MOST_PLOTS:
            warn(f"--plot-attention draws only the first {MOST_PLOTS} sentences")
            return None
        best = answer.hypotheses[0] if answer.hypotheses else None
        if best is None or not np.isfinite(best.score):
            return None
        if source is None or best.attention is None:
            raise UsageError("--plot-attention needs a text model that reports its attention")
        across = [detokenizer.source_dictionary[n] for n in source if n != detokenizer.pad]
        down = [detokenizer.target_dictionary[n] for n in best.tokens.tolist()]
        weights = best.attention[np.asarray(source) != detokenizer.pad, : len(down)].T

        size = [min(MARGIN + CELL * len(labels), LARGEST) for labels in (across, down)]
        figure, picture = self.figures.Figure(figsize=size), io.BytesIO()
        axes = figure.subplots()
        axes.imshow(weights, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(across)), across, rotation=90, parse_math=False)
        axes.set_yticks(range(len(down)), down, parse_math=False)
        axes.set_title(item.name, fontsize="small", parse_math=False)
        figure.savefig(picture, format="png", bbox_inches="tight")
        return item.number, picture.getvalue()

    def write(self, parts: list[Any]) -> None:
        for number, picture in parts:
            with open_output(self._path(number)) as file:
                file.write(picture)

    def files(self) -> Iterable[tuple[str, str]]:
        if os.path.isfile(self.folder):
            raise UsageError(f"--plot-attention {self.folder} is a file, and not a folder")
        return [("--plot-attention", self._path(number)) for number in range(MOST_PLOTS)]

    def _path(self, number: int) -> str:
        return os.path.join(self.folder, f"{int(number)}.png")
