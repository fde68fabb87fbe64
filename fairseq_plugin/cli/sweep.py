"""A Hydra sweep: files of its own for each run, and one table at the end."""

import os
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from omegaconf import OmegaConf
from tabulate import tabulate

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.streams import is_stream, split_compression
from fairseq_plugin.options.job import WRITTEN
from fairseq_plugin.pipeline.log import log_path
from fairseq_plugin.speech.kaldi.tables import Wspecifier

Report = dict[str, Any]

_taken: set[str] = set()  # the outputs of this sweep's runs so far


def number_outputs(cfg: Any, number: int) -> None:
    """Rename `out.txt` to `out.3.txt` for run 3, unless the name is built from other keys."""
    for group, names in (
        ("generation", (*WRITTEN, "wspecifier")),
        ("common_eval", ("results_path",)),
    ):
        unresolved: Any = OmegaConf.to_container(cfg[group])
        for name in filter(unresolved.get, names):
            kind, paths = "", [cfg[group][name]]
            if name == "wspecifier":
                table = Wspecifier.parse(paths[0])
                kind = paths[0].partition(":")[0] + ":"
                paths = [table.archive, *filter(None, [table.script])]
            if not paths[0] or paths[0].startswith("|") or is_stream(paths[0]):
                continue
            if "${" not in unresolved[name]:
                cfg[group][name] = kind + ",".join(_numbered(path, number) for path in paths)
            else:
                _take(f"{group}.{name}", _written(cfg, name, paths[0]))


def _numbered(name: str, number: int) -> str:
    if is_stream(name) or name.startswith("|"):
        return name
    plain, compression = split_compression(name)
    path = Path(plain)
    return f"{path.with_name(f'{path.stem}.{number}{path.suffix}')}{compression}"


def _written(cfg: Any, name: str, path: str) -> str:
    """Tell apart the runs that may share a name, since each adds its own part to it."""
    if name == "results_path":
        return log_path(cfg) or path
    is_by_shard = name in ("lattice_file", "plot_attention") and cfg.dataset.num_shards > 1
    return f"{path} for shard {cfg.dataset.shard_id}" if is_by_shard else path


def _take(key: str, path: str) -> None:
    if os.path.realpath(path) in _taken:
        raise UsageError(f"an earlier run wrote {path}: build {key} from each key that is swept")
    _taken.add(os.path.realpath(path))


def collect_runs() -> list[Any]:
    """Return a list that is filled when a sweep ends.

    `hydra.main` drops the results, and Hydra 1.0 has no callbacks.
    """
    runs: list[Any] = []
    instantiate = Plugins.instantiate_sweeper

    def instantiate_and_watch(*args: Any, **kwargs: Any) -> Any:
        sweeper: Any = instantiate(*args, **kwargs)
        sweep = sweeper.sweep

        def sweep_and_keep(arguments: list[str]) -> Any:
            batches = sweep(arguments)
            runs.extend(run for batch in batches or () for run in batch)
            return batches

        sweeper.sweep = sweep_and_keep
        return sweeper

    Plugins.instantiate_sweeper = instantiate_and_watch  # type: ignore[method-assign]
    return runs


def table(runs: list[tuple[list[str], Report]]) -> str:
    """Return a table with a row for each run. Keys that never vary are left out."""
    given = [dict(each.partition("=")[::2] for each in overrides) for overrides, _ in runs]
    varied = [key for key in given[0] if len({keys.get(key) for keys in given}) > 1]
    rows = []
    for number, (keys, (_, report)) in enumerate(zip(given, runs, strict=True)):
        row = {"run": str(number)} | {key: keys.get(key, "") for key in varied}
        for score in report.get("scores", ()):
            row[score["name"]] = "" if score["score"] is None else f"{score['score']:.2f}"
        if "sentences_per_second" in report:
            row["sentences/s"] = f"{report['sentences_per_second']:.1f}"
        rows.append(row | {key: report[key] for key in ("output", "error") if report.get(key)})
    columns = sorted(dict.fromkeys(key for row in rows for key in row), key="error".__eq__)
    cells = [[row.get(column, "") for column in columns] for row in rows]
    return tabulate(cells, columns, "github", disable_numparse=True)
