"""`fairseq-plugin lattice`: draws the beam of each sentence of a line."""

import argparse
import itertools
import textwrap
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.extras import require
from fairseq_plugin.formats.atomic import atomic_write, refuse_to_overwrite
from fairseq_plugin.formats.lattices import Lattice, read_lattices

FORMATS = ("png", "svg", "pdf")
MOST_CELLS = 5000
LONGEST_LABEL = 24
# Sizes are in inches. Labels are monospaced, so a box is sized without laying its text out.
LETTER, PADDING, GAP = 0.076, 0.14, 0.42
BOX_HEIGHT, ROW_HEIGHT, LINE_HEIGHT, MARGIN = 0.38, 0.52, 0.2, 0.25
BEST, BEST_FILL, PLAIN, DROPPED, END_FILL = "#c2410c", "#ffedd5", "#475569", "#b6c0cc", "#e2e8f0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="written by --lattice-file")
    add("--id", type=int, default=0, metavar="N", help="the N of the sentence's H-N line (0)")
    add("--output", required=True, metavar="FILE", help="a .png, .svg or .pdf")
    add("--steps", type=int, metavar="N", help="draw only the first N steps")


def run(arguments: argparse.Namespace) -> None:
    kind = Path(arguments.output).suffix[1:].lower()
    if kind not in FORMATS:
        raise UsageError(f"--output {arguments.output} must end in .png, .svg or .pdf")
    if arguments.steps is not None and arguments.steps < 1:
        raise UsageError("--steps must be at least 1")
    refuse_to_overwrite([("--output", arguments.output)], [("the lattices", arguments.file)])
    lines = itertools.groupby(read_lattices(arguments.file), lambda each: each.number)
    lattices = next(([*own] for number, own in lines if number == arguments.id), None)
    if lattices is None:
        raise UsageError(f"{arguments.file} has no sentence with the id {arguments.id}")
    figure = draw(lattices, arguments.steps)
    with atomic_write(arguments.output) as draft:
        # A raster's side is limited to 2**16 pixels.
        figure.savefig(draft, format=kind, dpi=min(120, 60_000 / max(figure.get_size_inches())))


def draw(lattices: Sequence[Lattice], steps: int | None = None) -> Any:
    """Return a figure with one lattice under another."""
    cells = [np.argwhere(np.isfinite(each.scores)[: steps and steps + 1]) for each in lattices]
    if not all(map(len, cells)):
        raise UsageError(f"the beam of sentence {lattices[0].number} is empty")
    if (count := sum(map(len, cells))) > MOST_CELLS:
        raise UsageError(f"{count:,} cells are over the {MOST_CELLS:,} drawn: lower --steps")
    figure = require("matplotlib.figure", "plot").Figure()
    for lattice, own in zip(lattices, cells, strict=True):
        _draw_beam(figure, lattice, [(step, slot) for step, slot in own.tolist()])
    sizes = np.array([np.abs(axes.viewLim.size) for axes in figure.axes])
    whole = np.array([sizes[:, 0].max(), sizes[:, 1].sum()])
    figure.set_size_inches(whole)
    for axes, size, depth in zip(figure.axes, sizes, sizes[:, 1].cumsum(), strict=True):
        axes.set_position((0, 1 - depth / whole[1], *size / whole))
    return figure


def _draw_beam(figure: Any, lattice: Lattice, cells: list[tuple[int, int]]) -> None:
    path = lattice.best_path()
    best, kept = set(enumerate(path)), _ancestors(lattice)
    labels = {(step, slot): _label(lattice.tokens[step][slot]) for step, slot in cells}
    widths = np.zeros(cells[-1][0] + 1)
    for (step, _), label in labels.items():
        widths[step] = max(widths[step], max(_columns(label), 5) * LETTER + PADDING)
    rights = np.cumsum(widths + GAP) - GAP
    lefts = rights - widths
    axes = _page(figure, lattice, path, max(rights[-1], 7), max(slot for _, slot in cells))
    rectangle = require("matplotlib.patches", "plot").FancyBboxPatch
    for step, middle in enumerate(lefts + widths / 2):
        _text(axes, middle, -ROW_HEIGHT * 0.65, str(step), color=PLAIN, size=7)
    for cell in cells:
        (step, slot), on_best = cell, cell in best
        x, y = lefts[step] + widths[step] / 2, slot * ROW_HEIGHT
        colour = BEST if on_best else PLAIN if cell in kept else DROPPED
        style = {"linewidth": 1.8 if on_best else 0.8, "zorder": 1 + on_best + (cell in kept)}
        is_end = step > 0 and lattice.tokens[step][slot] == lattice.end
        fill = BEST_FILL if on_best else END_FILL if is_end else "white"
        corner, shape = (lefts[step], y - BOX_HEIGHT / 2), "round,pad=0,rounding_size=0.05"
        axes.add_patch(
            rectangle(corner, widths[step], BOX_HEIGHT, shape, fc=fill, ec=colour, **style)
        )
        _text(axes, x, y - 0.06, labels[cell], color="black" if cell in kept else PLAIN, size=9)
        _text(axes, x, y + 0.11, f"{lattice.scores[cell]:.2f}", color=PLAIN, size=6.5)
        if step:
            start, along = lattice.parents[cell] * ROW_HEIGHT, np.linspace(0, 1, 17)
            curve = start + (y - start) * along**2 * (3 - 2 * along)
            axes.plot(rights[step - 1] + GAP * along, curve, color=colour, **style)


def _page(figure: Any, lattice: Lattice, path: list[int], width: float, last_slot: int) -> Any:
    """Return axes in inches, with slot 0 at height 0, under the sentence and over the key."""
    output = [lattice.tokens[step][slot] for step, slot in enumerate(path)][1:]
    heading = [
        (line, colour)
        for name, tokens, colour in [("source", lattice.source, "black"), ("best  ", output, BEST)]
        for line in textwrap.wrap(
            f"{name}  {' '.join(tokens)}", int(width / LETTER), subsequent_indent=" " * 8
        )
    ]
    top, bottom = -ROW_HEIGHT - LINE_HEIGHT * len(heading), (last_slot + 1) * ROW_HEIGHT
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-MARGIN, width + MARGIN), ylim=(bottom + MARGIN, top - MARGIN))
    axes.set_axis_off()
    for index, (line, colour) in enumerate(heading):
        _text(axes, 0, top + index * LINE_HEIGHT, line, color=colour, size=9, ha="left")
    key = "Steps across, slots down, running scores. Orange: the best path. Pale: left the beam."
    _text(axes, 0, bottom, key, color=PLAIN, size=8, ha="left")
    return axes


def _text(axes: Any, x: float, y: float, text: str, ha: str = "center", **style: Any) -> None:
    style |= {"family": "monospace", "parse_math": False, "zorder": 4}
    axes.text(x, y, text, ha=ha, va="center", **style)


def _ancestors(lattice: Lattice) -> set[tuple[int, int]]:
    """Return the cells that lead to an end token or to the last step."""
    cells = np.argwhere(np.isfinite(lattice.scores)).tolist()
    kept: set[tuple[int, int]] = set()
    for step, slot in reversed(cells):
        if (
            step == cells[-1][0]
            or (step, slot) in kept
            or lattice.tokens[step][slot] == lattice.end
        ):
            kept |= {(step, slot), (step - 1, int(lattice.parents[step, slot]))}
    return kept


def _label(token: str) -> str:
    return token if len(token) <= LONGEST_LABEL else token[: LONGEST_LABEL - 1] + "…"


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)
