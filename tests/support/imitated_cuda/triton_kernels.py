"""Triton's launches, which bypass torch: run in its interpreter, or stood in for by PyTorch."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from imitated_cuda.graphs import launch
from imitated_cuda.machine import machine
from imitated_cuda.memory import index_of, on_the_host, tensors_in
from imitated_cuda.tensors import topk_with_last_ties_first

_INTERPRETER_LOCK = threading.Lock()  # the interpreter keeps its place in globals


def interpreted() -> list[Any]:
    """Patches that run the real kernels in Triton's interpreter, which is slow."""
    from triton.runtime.interpreter import InterpretedFunction

    from fairseq_plugin.kernels import in_triton

    if not any(isinstance(each, InterpretedFunction) for each in vars(in_triton).values()):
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

    stand_ins: dict[str, Any] = {
        name: functools.partial(_launch, name, _as_on_a_device(getattr(in_pytorch, name)))
        for name, function in inspect.getmembers(in_triton, inspect.isfunction)
        if function.__module__ == in_triton.__name__
        and not name.startswith("_")
        and hasattr(in_pytorch, name)
    }
    stand_ins["plan_attention"] = lambda *args, **kwargs: _Plan(args, kwargs)
    stand_ins["attend"] = functools.partial(_launch, "attend", _attend)
    return [mock.patch.multiple(in_triton, **stand_ins)]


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


class _Plan(NamedTuple):
    """The arguments of `plan_attention`, put by until the lengths can be read."""

    args: Any
    kwargs: Any


def _attend(*args: Any, **kwargs: Any) -> Tensor:
    from fairseq_plugin.kernels import in_pytorch

    planned = [_planned(each) if isinstance(each, _Plan) else each for each in args]
    return in_pytorch.attend(*planned, **kwargs)


def _planned(plan: _Plan) -> Any:
    """Like Triton's kernel, this reads no row past a sentence's length."""
    from fairseq_plugin.kernels import in_pytorch

    slots, lengths, *rest = plan.args
    slots = slots[..., : max(1, int(lengths.max()))]
    is_live = torch.arange(slots.size(-1)) < lengths.view(-1, 1, 1)
    return in_pytorch.plan_attention(
        slots.where(is_live, slots[..., :1]), lengths, *rest, **plan.kwargs
    )
