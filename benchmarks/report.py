"""The table of targets and its plot, from the saved rows."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.command import BenchmarkError
from benchmarks.targets import ROWS, STOCK_TEXT, Result, Row, Target, memory_of_stock

VERSION = 1


def _over(top: str, bottom: str, figure: str = "decoding_seconds") -> Callable[[Result], float]:
    return lambda result: result[top][figure] / result[bottom][figure]


def _peak_of_stock(result: Result) -> float:
    on_gpu = result["stock"]["peak_gpu_bytes"] and result["plugin"]["peak_gpu_bytes"]
    gpu = _over("plugin", "stock", "peak_gpu_bytes")(result) if on_gpu else 0
    return max(memory_of_stock(result), gpu)


MEMORY = Target("memory of stock", _peak_of_stock, high=1)
COLUMNS = [
    Target("sentences", lambda r: r["sentences"], form="{:,}"),
    Target("decoding s", lambda r: r["plugin"]["decoding_seconds"], form="{:.2f}"),
    Target("floor s", lambda r: r["floor_seconds"], form="{:.2f}"),
    Target("of floor", lambda r: r["plugin"]["decoding_seconds"] / r["floor_seconds"]),
    Target("speed-up on stock", _over("stock", "plugin")),
    Target("whole command", _over("stock", "plugin", "command_seconds")),
    MEMORY,
    Target("BLEU", lambda r: r["plugin"]["bleu"], form="{:.2f}"),
    STOCK_TEXT._replace(text="same text"),
]
BARS = [
    (Target("plugin", _over("stock", "plugin")), "#c2410c"),
    (Target("CTranslate2", _over("stock", "ctranslate2")), "#64748b"),
    (Target("the floor", lambda r: r["stock"]["decoding_seconds"] / r["floor_seconds"]), "#cbd5e1"),
]


def write(folder: Path) -> None:
    results = {name: _load(path) for name in ROWS if (path := folder / f"{name}.json").exists()}
    text = markdown(results)
    print(f"\n{text}")
    if results:
        (folder / "targets.md").write_text(text, encoding="utf-8")
        plot(results, folder / "targets.png")
        print(f"The table and its plot are in {folder}", file=sys.stderr)


def markdown(results: dict[str, Result]) -> str:
    lines = [
        ["case", "target", "measured", "met", *(column.text for column in COLUMNS)],
        ["---"] * 4 + ["---:"] * len(COLUMNS),
        *(_cells(row, results.get(name, {})) for name, row in ROWS.items()),
        _memory_cells(results),
    ]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    names_by_method: dict[str, list[str]] = {}
    for name, result in results.items():
        names_by_method.setdefault(result["method"], []).append(name)
    methods = (f"- {', '.join(names)}: {method}\n" for method, names in names_by_method.items())
    return f"{table}\n{''.join(methods)}"


def plot(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name, result in results.items() if BARS[0][0].of(result)]
    figure = Figure(figsize=(8, 1.3 + 0.62 * len(names)), layout="constrained")
    axes = figure.subplots()
    for offset, (bar, colour) in zip([-0.27, 0, 0.27], BARS, strict=True):
        points = {y + offset: x for y, name in enumerate(names) if (x := bar.of(results[name]))}
        if points:
            drawn = axes.barh([*points], [*points.values()], 0.26, color=colour, label=bar.text)
            axes.bar_label(drawn, fmt="%.1fx", padding=3, fontsize=8)
    goals = {y - 0.27: x for y, name in enumerate(names) if (x := _goal(ROWS[name], results[name]))}
    axes.plot([*goals.values()], [*goals], "k|", markersize=14, mew=2, label="target")
    axes.set_yticks(range(len(names)), [ROWS[name].title.replace("`", "") for name in names])
    axes.invert_yaxis()
    axes.set_xlabel("decoding speed, as a multiple of stock fairseq's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _goal(row: Row, result: Result) -> float | None:
    """The row's hardest speed target, as a multiple of stock."""
    rivals = [(each.low, each.rival) for each in row.targets if each.rival and each.rival in result]
    return max((times * _over("stock", rival)(result) for times, rival in rivals), default=None)


def _load(path: Path) -> Result:
    result = json.loads(path.read_text(encoding="utf-8"))
    if result.get("version") != VERSION:
        raise BenchmarkError(f"{path} was saved by another version: measure that row again")
    return result


def _cells(row: Row, result: Result) -> list[str]:
    wanted = "; ".join(target.text for target in row.targets)
    if "plugin" not in result:
        return [row.title, wanted, "not measured", *[""] * (len(COLUMNS) + 1)]
    figures = [(target, target.of(result)) for target in row.targets]
    verdicts = ["?" if x is None else "yes" if target.is_met(x) else "no" for target, x in figures]
    measured = "; ".join(_shown(target, result, "not measured") for target in row.targets)
    return [row.title, wanted, measured, "; ".join(verdicts), *(_shown(c, result) for c in COLUMNS)]


def _memory_cells(results: dict[str, Result]) -> list[str]:
    worst = max(filter(None, map(MEMORY.of, results.values())), default=None)
    cells = ["not measured", ""]
    if worst:
        cells = [f"at most {worst:.3f}x", "yes" if MEMORY.is_met(worst) else "no"]
    return ["all of the above", "peak memory no higher than stock's", *cells, *[""] * len(COLUMNS)]


def _shown(target: Target, result: Result, missing: str = "") -> str:
    figure = target.of(result)
    return missing if figure is None else target.form.format(figure)
