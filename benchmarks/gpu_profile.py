"""Where a command's time goes on a GPU: to the card's kernels, to its idling, and to the host."""

import contextlib
import io
import time
from collections import Counter
from collections.abc import Sequence
from math import nan
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.command import Word


class Kernel(NamedTuple):
    start: float
    end: float
    name: str


class Profile(NamedTuple):
    idle_share: float
    longest: list[tuple[str, float]]  # ten kernels, each with its share of all kernels' time


def generate(words: list[Word]) -> str:
    """Run fairseq-generate in this process, and return what it prints."""
    from fairseq_cli import generate

    with (
        mock.patch("sys.argv", [*map(str, words)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        generate.cli_main()
    return out.getvalue()


def profile(words: list[Word]) -> tuple[Profile, float]:
    """Return the card's profile, and the host's seconds between its waits for the card."""
    import torch

    from fairseq_plugin.kernels.transfers import Download

    waits, wait = [], Download.wait

    def timed_wait(download: Download) -> Any:
        start, arrays = time.perf_counter(), wait(download)
        waits.append((start, time.perf_counter()))
        return arrays

    on_card = torch.profiler.ProfilerActivity.CUDA
    has_card = on_card in torch.profiler.supported_activities()  # a rehearsal has none
    profiler = torch.profiler.profile(activities=[on_card]) if has_card else None
    with mock.patch.object(Download, "wait", timed_wait), profiler or contextlib.nullcontext():
        generate(words)
    kernels = [
        Kernel(each.time_range.start, each.time_range.end, each.name)
        for each in (profiler.events() if profiler else ())
        if each.device_type == torch.autograd.DeviceType.CUDA
    ]
    # The first step ends with this kernel. Before it come loading, and the kernels' trials.
    first = min((each.end for each in kernels if each.name == "advance_kernel"), default=0)
    host_seconds = waits[-1][1] - waits[0][0] - sum(end - start for start, end in waits)
    return summary([each for each in kernels if each.start >= first]), host_seconds


def summary(kernels: Sequence[Kernel]) -> Profile:
    if not kernels:
        return Profile(nan, [])
    first = reached = min(kernels).start
    idle, times = 0.0, Counter[str]()
    for start, end, name in sorted(kernels):  # an ensemble's kernels overlap
        idle, reached = idle + max(0, start - reached), max(reached, end)
        times[name] += end - start  # type: ignore[assignment]
    shares = [(name, spent / times.total()) for name, spent in times.most_common(10)]
    return Profile(idle / (reached - first), shares)
