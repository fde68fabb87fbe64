"""Loading the library, and the checks that every tensor passes on its way in."""

import ctypes
import functools
import logging
import sys
from typing import Any

import torch
from torch import Tensor

from fairseq_plugin.kernels.native.sources import FAILURE, library_path

logger = logging.getLogger(__name__)

Index, Pointer = ctypes.c_int64, ctypes.c_void_p
# Each function's arguments: an index, or a pointer.
SIGNATURES = {
    "use_openmp": "p",
    "limit_vectors": "i",
    "plan_matrix": "ppip",
    "pack_matrix": "ppipi",
    "product": "pppii",
    "decode": "pppi",
    "embed": "ppppii",
    "write_source": "ppppiii",
    "encode": "ppppiii",
    "prefill": "ppppi",
    "normalise": "pppiii",
    "screen": "pppppppii",
    "search": "ppipi",
    "top_k": "pppppiiiii",
}
OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")  # as in team.cpp
OUT_OF_MEMORY = 1
FIX = "install g++, and then fairseq-plugin again, with --force-reinstall --no-deps --no-cache-dir"
AVX2, AVX512, VNNI = range(3)  # as in matrix.h


class Layout(ctypes.Structure):
    """A subclass called `XLayout` mirrors the library's struct `X`, field for field."""


def fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def is_available() -> bool:
    return _loaded() is not None


@functools.cache
def openmp() -> ctypes.CDLL:
    """Return torch's OpenMP runtime. A symbol is looked up in a library's dependencies too."""
    return ctypes.CDLL(torch._C.__file__)


@functools.cache
def _loaded() -> ctypes.CDLL | None:
    # torch's own kernels of these kinds need AVX2, FMA and F16C too.
    capability = torch.backends.cpu.get_cpu_capability()
    if sys.platform != "linux" or capability not in ("AVX2", "AVX512"):
        return None
    try:
        library = ctypes.CDLL(str(library_path()))
        entry_points = [ctypes.cast(openmp()[name], Pointer) for name in OPENMP]
    except (OSError, AttributeError) as error:
        cause = FAILURE.read_text(encoding="utf-8") if FAILURE.exists() else error
        logger.warning("decoding slowly, without the native CPU kernels (%s): %s", cause, FIX)
        return None
    for name, arguments in SIGNATURES.items():
        getattr(library, name).argtypes = [Index if kind == "i" else Pointer for kind in arguments]
    library.use_openmp((Pointer * len(OPENMP))(*entry_points))
    library.limit_vectors(VNNI if capability == "AVX512" else AVX2)
    return library


def call(name: str, *arguments: Any) -> None:
    library = _loaded()
    if library is None:
        raise RuntimeError("the native CPU kernels are not available")
    status = getattr(library, name)(*arguments)
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"{name}: out of memory")
    if status:
        raise IndexError(f"{name}: an index or a length is out of range")


def address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Check a tensor's shape and type, and return its address. The caller keeps it alive."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"expected {dtype} {list(shape)} on cpu, not {found}")
    if not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous tensor, not strides {tensor.stride()}")
    return tensor.data_ptr()


def indices(tensor: Tensor, *shape: int) -> int:
    return address(tensor, *shape, dtype=torch.long)


def floats(*shape: int) -> Tensor:
    """Allocate fp32 on the CPU, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
