"""Triton's kernels, each of which gives way to PyTorch's if it fails on the user's card."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from fairseq_plugin.kernels import Kernels, in_pytorch, on_device
from fairseq_plugin.kernels.trial import Trial
from fairseq_plugin.notices import warn

# Their forms in PyTorch would tie a graph to the cache's present address.
NEEDED_BY_GRAPHS = ("attend_to_past", "attend_to_source", "put_rows")


def triton_or_pytorch(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Return Triton's kernels, unless Triton does not work at all."""
    try:
        from fairseq_plugin.kernels import in_triton

        kernels = TriedKernels(in_triton, device, dtype)
        try:
            kernels.try_out("add_norm")
        except Exception:  # one kernel that fails says little about Triton, but two do
            kernels.try_out("embed")
    except torch.cuda.OutOfMemoryError:
        raise  # this says nothing about Triton, so the trial is run again next time
    # Triton may be absent, lack a C compiler, or reject the card or the precision.
    except Exception as error:
        warn(f"decoding without Triton kernels or CUDA graphs: {_cause(error)}")
        return in_pytorch
    return cast(Kernels, kernels)


class TriedKernels:
    """A kernel is compared with PyTorch's before its first use, so unused ones cost nothing."""

    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype):
        self.__name__ = getattr(kernels, "__name__", "")
        self.kernels, self.device, self.dtype = kernels, device, dtype
        self.passed: set[str] = set()
        self.failed: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Trial, name):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def try_out(self, name: str) -> None:
        with on_device(self.device):
            found = getattr(Trial(self.kernels, self.device, self.dtype), name)()
        with torch.device("cpu") as host:
            expected = getattr(Trial(in_pytorch, host, torch.float32), name)()
        for ours, theirs in zip(found, expected, strict=True):
            if not torch.allclose(ours.cpu().float(), theirs.float(), rtol=0.02, atol=0.05):
                raise ArithmeticError("its result differs from PyTorch's")
        self.passed.add(name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self.failed:
            try:
                if name not in self.passed:
                    self.try_out(name)
                return getattr(self.kernels, name)(*args, **kwargs)
            except (torch.cuda.OutOfMemoryError, MemoryError):
                raise
            # A kernel that does not compile or launch has changed nothing, so it can be redone.
            except Exception as error:
                if self._is_capturing():  # the warm-up ran it, so the fault is the capture's
                    raise
                warn(f"going on without the Triton kernel {name}: {_cause(error)}")
                self.failed.add(name)
        if name in NEEDED_BY_GRAPHS and self._is_capturing():
            raise RuntimeError(f"a graph needs the Triton kernel {name}")
        return getattr(in_pytorch, name)(*args, **kwargs)

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def serve_graphs(kernels: Kernels) -> bool:
    return isinstance(kernels, TriedKernels) and kernels.failed.isdisjoint(NEEDED_BY_GRAPHS)


def _cause(error: Exception) -> str:
    """Return one line. Triton's compiler quotes the source first, and gives its reason last."""
    reason = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {reason}"
