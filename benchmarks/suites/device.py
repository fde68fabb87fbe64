"""What the GPU path computes, launches and holds, counted on the imitated device. It times nothing.

The model is transformer.pt, and the batch is fairseq's default, unless the flags say otherwise.
"""

import contextlib
import json
import logging
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

from benchmarks.command import BenchmarkError, Run, Word, call_in_child, user_dir_flags
from benchmarks.gpu_profile import generate
from benchmarks.harness import WHOLE, Bench, Job
from benchmarks.inputs.cache import cached
from benchmarks.inputs.sample import sample_of
from benchmarks.quality import same_text
from benchmarks.report import COUNT, DECIMAL, SHARE, Figure

MEMORY_LIMIT = 80 * 2**30


def work(bench: Bench) -> Iterator[Figure]:
    """Stock drops a sentence as soon as it ends, so its steps are the ones that are needed."""
    job = _job(bench)
    words = _words(bench, job)
    folder = cached(
        "stock-on-device",
        job.checkpoints,
        lambda out: (out / "counts").write_text(json.dumps(call_in_child(_count_stock, words))),
        words,
    )
    stock = json.loads((folder / "counts").read_text())
    ours = bench.call(_count_ours, _with_plugin(bench, words))
    ratio = ours["sentence_steps"] / stock["sentence_steps"]
    yield Figure("sentence steps computed, over those needed", ratio, high=1.35, key="work_ratio")
    ratio = ours["peak"] / stock["peak"]
    yield Figure("peak device memory, over stock's", ratio, high=1.25, key="memory_ratio")
    same = same_text(Run(stock["output"]), Run(ours["output"]))
    yield Figure("stock's lines", same, SHARE, key="same_text")
    yield Figure("steps", ours["steps"], COUNT, key="steps")
    yield Figure("of which a graph replayed", ours["replays"], COUNT, key="replays")
    yield Figure("the others", ours["steps"] - ours["replays"], COUNT, high=15, key="eager_steps")
    yield Figure("graphs captured", ours["captures"], COUNT, high=12, key="captures")
    for line, count in ours["launches"].most_common(12):
        print(f"{count} x {line}", file=sys.stderr)
    launches = ours["launches"].total() / len(job.sources)
    what = "kernels and transfers outside the graphs, for each sentence"
    yield Figure(what, launches, DECIMAL, high=6, key="launches_a_sentence")
    yield Figure("waits for the device", ours["waits"], COUNT, key="waits")


def operations(bench: Bench) -> Iterator[Figure]:
    """Count a graph's launches, with Triton's own kernels. Any sentence gives the same graph."""
    job = _job(bench)
    job = replace(job, sample=sample_of(job.sample, "test", 1)).plus("--max-len-b", 3)
    search, model = bench.call(_count_launches, _with_plugin(bench, _words(bench, job)))
    for line, count in search.items():
        print(f"{count} x {line}", file=sys.stderr)
    count = sum(search.values())
    yield Figure(
        "the search's operations in a step", count, COUNT, high=10, key="search_operations"
    )
    yield Figure("the model's", model, COUNT, high=38, key="model_operations")


def _job(bench: Bench) -> Job:
    return bench.job("base" if bench.args.path else "transformer", WHOLE, batch_size=None)


def _words(bench: Bench, job: Job) -> list[Word]:
    return [each for each in bench.command(job.plus("--num-workers", 0)) if each != "--cpu"]


def _with_plugin(bench: Bench, words: list[Word]) -> list[Word]:
    return [*words, *user_dir_flags(), *bench.args.plugin_flags.split()]


@contextlib.contextmanager
def _imitated(interpret: bool = False) -> Iterator[Any]:
    os.environ["TRITON_INTERPRET"] = "1"
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    import fairseq_cli.generate  # noqa: F401  (it must not see two devices when it is imported)

    import imitated_cuda

    with imitated_cuda.imitate(MEMORY_LIMIT, interpret) as gpu:
        yield gpu


def _count_stock(words: list[Word]) -> dict[str, Any]:
    with _imitated() as gpu:
        from fairseq.search import BeamSearch

        sizes, step = [], BeamSearch.step

        def counted(search: Any, number: int, log_probs: Any, *rest: Any) -> Any:
            sizes.append(len(log_probs))
            return step(search, number, log_probs, *rest)

        with mock.patch.object(BeamSearch, "step", counted):
            output = generate(words)
    return {"output": output, "sentence_steps": sum(sizes), "peak": gpu.memory.peak}


def _count_ours(words: list[Word]) -> dict[str, Any]:
    """A step counts with all its rows, idle ones too, whenever it is launched or replayed.

    Launches are those of the whole command, with loading, the kernels' trials and the warm-ups.
    """
    with _imitated() as gpu:
        gpu.launches = Counter()
        from fairseq_plugin.search.step import Search
        from imitated_cuda.graphs import CUDAGraph

        sizes: list[int] = []
        step, replay = Search.step, CUDAGraph.replay

        def counted_step(search: Any, beam: Any, *rest: Any) -> Any:
            capture = gpu.queue(0).capture
            (vars(capture).setdefault("sizes", []) if capture else sizes).append(len(beam.tokens))
            return step(search, beam, *rest)

        def counted_replay(graph: Any) -> None:
            sizes.extend(getattr(graph.capture, "sizes", ()))
            replay(graph)

        with (
            mock.patch.object(Search, "step", counted_step),
            mock.patch.object(CUDAGraph, "replay", counted_replay),
        ):
            output = generate(words)
    if not gpu.replays:
        raise BenchmarkError("no graph was replayed, so this is not the graph path")
    counts = {"output": output, "sentence_steps": sum(sizes), "steps": len(sizes)}
    counts["launches"] = gpu.launches
    return gpu.counts() | counts | {"peak": gpu.memory.peak, "waits": gpu.waits.total()}


def _count_launches(words: list[Word]) -> tuple[Counter[str], int]:
    """Return the search's launches by line, with the normaliser's, and the model's number."""
    with _imitated(interpret=True):
        from imitated_cuda.graphs import CUDAGraph

        graphs, replay = [], CUDAGraph.replay

        def noted_replay(graph: CUDAGraph) -> None:
            graphs.append(graph.launches)
            replay(graph)

        with mock.patch.object(CUDAGraph, "replay", noted_replay):
            generate(words)
    if not graphs:
        raise BenchmarkError("no graph was replayed, so this is not the graph path")
    launches, search = max(graphs, key=len), Counter[str]()
    for name, callers, *_ in launches:
        in_model = any(module.startswith("fairseq_plugin.engine.fast") for module, _, _ in callers)
        if not in_model or any(function == "normalise" for _, function, _ in callers):
            module, _, line = next(each for each in callers if each[0].startswith("fairseq_plugin"))
            search[f"{name} at {module}:{line}"] += 1
    return search, len(launches) - search.total()


ROWS = {"work": work, "operations": operations}
