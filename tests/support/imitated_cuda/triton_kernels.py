"""Triton's launches, which bypass torch: run in its interpreter, or stood in for by PyTorch."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from imitated_cuda.graphs import launch
from imitated_cuda.machine import machine
from imitated_cuda.memory import index_of, on_the_host, tensors_in
from imitated_cuda.tensors import topk_with_last_ties_first

# These fill their own staging buffers, and only their one kernel is stood in for.
STAGED = ("write_rows", "swap_rows", "read_rows")
_INTERPRETER_LOCK = threading.Lock()  # the interpreter keeps its place in globals


def interpreted() -> list[Any]:
    """Patches that run the real kernels in Triton's interpreter, which is slow."""
    from triton.runtime.interpreter import InterpretedFunction

    from fairseq_plugin.kernels.in_triton.layers import add_norm_kernel

    if not isinstance(add_norm_kernel, InterpretedFunction):
        raise RuntimeError("set TRITON_INTERPRET=1 before Triton is imported")
    interpret = InterpretedFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        def alone(*args: Any, **kwargs: Any) -> None:
            with _INTERPRETER_LOCK:
                interpret(kernel, *args, **kwargs)

        _launch(kernel.fn.__name__, alone, *args, **kwargs)

    return [mock.patch.object(InterpretedFunction, "run", run)]


def stood_in_for() -> list[Any]:
    """Patches that put each function of in_pytorch in the place of its namesake in in_triton."""
    from fairseq_plugin.kernels import in_pytorch, in_triton

    functions: dict[str, Any] = vars(in_pytorch) | {
        "attend_to_past": _past,
        "attend_to_source": _source,
    }
    stand_ins: dict[str, Any] = {
        name: functools.partial(_launch, name, _as_on_a_device(functions[name]))
        for name in in_triton.__all__
        if name not in STAGED
    }
    copy_rows = functools.partial(_launch, "copy_rows", _copy_rows)
    return [
        mock.patch.multiple(in_triton, **stand_ins),
        mock.patch.object(in_triton.rows, "copy_rows", copy_rows),
    ]


def _launch(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    current = machine().thread.device
    with on_the_host():
        if any(index_of(each) != current for each in tensors_in((args, kwargs))):
            raise ValueError(
                f"Triton launches {name} on the current device, cuda:{current}, "
                "which does not hold all of its arguments"
            )
    return launch(name, current, function, args, kwargs)


class _NotOnACpu(TorchFunctionMode):
    """Keeps PyTorch's kernels off their paths for a CPU, whose side effects differ."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.is_cpu.__get__:  # type: ignore[attr-defined]
            return False
        if function in (torch.topk, Tensor.topk):
            function = topk_with_last_ties_first
        return function(*args, **kwargs or {})


def _as_on_a_device(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _NotOnACpu():
            return function(*args, **kwargs)

    return call


def _past(projected: Tensor, memory: Any, past: Any) -> Tensor:
    """Like Triton's kernel, this reads no position past the longest sentence's."""
    from fairseq_plugin.kernels import in_pytorch

    _check_address(memory)
    seen = past.indirection[:, :, : int(past.steps.max()) + 1]
    return in_pytorch.attend_to_past(projected, memory, past._replace(indirection=seen, plans={}))


def _source(queries: Tensor, memory: Any, source: Any, *rest: Any) -> Any:
    from fairseq_plugin.kernels import in_pytorch

    _check_address(memory)
    rows = source.rows if any(rest) else source.rows[:, : max(1, int(source.lengths.max()))]
    return in_pytorch.attend_to_source(queries, memory, source._replace(rows=rows, plans={}), *rest)


def _check_address(table: Any) -> None:
    if table.address.item() != table.rows.data_ptr():
        raise AssertionError("a kernel would read a table at an address that it has left")


def _copy_rows(staged: Tensor, packed: Tensor, tables: int, most: int, direction: str) -> None:
    words, packed_bytes = staged.numpy().view(np.int64), packed.numpy()
    for copy in words[: 8 * tables].reshape(tables, 8).tolist():
        address, stride, width, count, indices_start, packed_start, packed_stride, period = copy
        if not width:
            continue
        rows = words[indices_start // 8 :][:count]
        others = words[packed_start // 8 :][:count] if direction == "swap" else rows
        last = int(max(rows.max(), others.max()))
        memory = (ctypes.c_uint8 * (last * stride + width)).from_address(address)
        table = np.ndarray((last + 1, width), np.uint8, memoryview(memory), strides=(stride, 1))
        if direction == "swap":
            table[rows], table[others] = table[others], table[rows]
            continue
        values = np.ndarray(
            (count, period), np.uint8, packed_bytes, packed_start, (packed_stride, 1)
        )
        if direction == "write":
            table[rows] = np.tile(values, width // period)
        else:
            values[:] = table[rows]
