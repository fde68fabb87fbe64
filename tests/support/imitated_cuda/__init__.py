"""Two CUDA devices imitated on a CPU, for the tests and the benchmarks.

    with imitated_cuda.imitate() as gpu:
        translate(model.cuda())
    assert gpu.replays > 0

Values are real. What CUDA refuses is refused, and what it leaves undefined is poisoned. The
imitation counts waits, launches and memory. It shows nothing of speed, rounding or races between
streams.
"""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from imitated_cuda import graphs, streams, triton_kernels
from imitated_cuda.machine import DEVICES, Machine, machine
from imitated_cuda.memory import Memory
from imitated_cuda.tensors import DeviceMode

__all__ = ["Machine", "child_counts", "child_environment", "imitate"]

MEMORY_LIMIT = 16 * 2**30


@contextlib.contextmanager
def imitate(memory_limit: int = MEMORY_LIMIT, interpret: bool = False) -> Iterator[Machine]:
    """Switch the devices on, in this thread and in those that start meanwhile.

    With `interpret`, Triton's kernels run in its interpreter. Otherwise PyTorch's stand in.
    """
    # It is imported on first use, and would take the stand-ins for torch.cuda's own classes.
    import torch._dynamo

    from fairseq_plugin import kernels
    from fairseq_plugin.kernels import tensor_cores

    if Machine.active is not None:
        raise RuntimeError("the imitated GPU is already on")
    patches = triton_kernels.interpreted() if interpret else triton_kernels.stood_in_for()
    handle = Machine(memory_limit)
    with contextlib.ExitStack() as stack:
        for patch in (
            *patches,
            mock.patch.object(Machine, "active", handle),
            mock.patch.multiple(torch.cuda, **_torch_cuda()),
            # A CUDA build of torch would hand an LSTM's weights to the real cuDNN.
            mock.patch.object(torch.backends.cudnn, "is_acceptable", return_value=False),
            mock.patch.object(threading.Thread, "start", _start_with_the_mode),
            # Nothing is timed here, so this takes the tensor cores to be the faster.
            mock.patch.object(tensor_cores, "_objection_at_full_size", return_value=None),
            DeviceMode(),
        ):
            stack.enter_context(patch)
        # The choice of kernels that was made for one kind of device must not serve the other.
        for choice in (kernels.for_device, tensor_cores.are_better):
            choice.cache_clear()
            stack.callback(choice.cache_clear)
        yield handle


def child_environment(counts: Path, **options: Any) -> dict[str, str]:
    """An environment in which every Python process starts with `imitate(**options)`.

    Each one leaves its counts in the folder `counts`, where `child_counts` finds them.
    """
    package = Path(__file__).parent
    paths = [package / "startup", package.parent, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "IMITATED_CUDA": json.dumps({"counts": str(counts), **options}),
        "TRITON_INTERPRET": "1",
    }


def child_counts(counts: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(counts.glob("gpu-*.json"))]


_start = threading.Thread.start


def _start_with_the_mode(thread: threading.Thread) -> None:
    """torch keeps its modes by thread."""
    run = thread.run

    def run_with_the_mode() -> None:
        try:
            with DeviceMode():
                run()
        finally:
            del thread.run  # a cycle would keep the thread's work alive

    thread.run = run_with_the_mode  # type: ignore[method-assign]
    _start(thread)


def _torch_cuda() -> dict[str, Any]:
    def memory(device: Any = None) -> Memory:
        return machine().memories[machine().index(device)]

    def properties(device: Any = None) -> SimpleNamespace:
        size = memory(device).limit
        return SimpleNamespace(
            name="imitated GPU",
            uuid="imitated",
            total_memory=size,
            major=9,
            minor=0,
            multi_processor_count=132,
        )

    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    return {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_: True,
        "device_count": lambda: DEVICES,
        "current_device": lambda: machine().thread.device,
        "set_device": streams.set_device,
        "device": streams.DeviceGuard,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: (9, 0),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.stream_guard,
        "set_stream": streams.set_stream,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "synchronize": streams.synchronize,
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": graphs.graph_pool_handle,
        "is_current_stream_capturing": lambda: streams.current_stream().queue.capture is not None,
        "mem_get_info": lambda d=None: (max(0, memory(d).limit - memory(d).live), memory(d).limit),
        "memory_allocated": lambda device=None: memory(device).live,
        "memory_reserved": lambda device=None: memory(device).live,
        "max_memory_allocated": lambda device=None: memory(device).peak,
        "max_memory_reserved": lambda device=None: memory(device).peak,
        "reset_peak_memory_stats": lambda device=None: memory(device).reset_peak(),
        "empty_cache": lambda: machine().refuse_in_capture("empty_cache()"),
        # The devices draw their random numbers from the host's generator.
        "get_rng_state": lambda *_: torch.get_rng_state(),
        **dict.fromkeys(["set_rng_state", "manual_seed", "manual_seed_all"], nothing),
    }
