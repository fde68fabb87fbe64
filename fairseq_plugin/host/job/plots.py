"""`--plot-attention`: a picture of each sentence's attention."""

from pathlib import Path
from typing import Any

from fairseq_plugin import extras
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.drafts import draft_of
from fairseq_plugin.host.job.batches import Row
from fairseq_plugin.host.text import Source, Text
from fairseq_plugin.notices import warn

MOST_PLOTS = 200  # a picture takes far longer than a translation
CELL, MARGIN, LARGEST = 0.28, 1.5, 30  # inches


class AttentionPlots:
    def __init__(self, folder: str, text: Text):
        self.folder, self.text = Path(folder), text
        self.figures = extras.require("matplotlib.figure", "plot")

    def draw(self, row: Row, hypothesis: dict[str, Any], source: Source) -> None:
        if row.number >= MOST_PLOTS:
            warn(f"--plot-attention draws only the first {MOST_PLOTS} sentences")
            return
        if "error" in hypothesis or not hypothesis["score"].isfinite():
            return
        attention = hypothesis.get("attention")
        if source.tokens is None or attention is None or not attention.numel():
            raise UsageError("--plot-attention needs a text model that reports its attention")
        is_token = source.tokens != self.text.pad
        across = [self.text.source_dictionary[n] for n in source.tokens[is_token].tolist()]
        down = [self.text.target_dictionary[n] for n in hypothesis["tokens"].tolist()]
        weights = attention.float().cpu().numpy()[is_token, : len(down)].T

        size = [min(MARGIN + CELL * len(labels), LARGEST) for labels in (across, down)]
        figure = self.figures.Figure(figsize=size)
        axes = figure.subplots()
        axes.imshow(weights, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(across)), across, rotation=90, parse_math=False)
        axes.set_yticks(range(len(down)), down, parse_math=False)
        axes.set_title(row.name, fontsize="small", parse_math=False)
        with draft_of(self.folder / f"{row.number}.png") as draft:
            figure.savefig(draft, bbox_inches="tight")
