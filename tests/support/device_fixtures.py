"""The fixtures that stand in for a GPU."""

import os

import pytest
import torch

import imitated_cuda

HAS_GPU = torch.cuda.is_available()
# Triton reads this when it is imported.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def imitated_gpu(request, monkeypatch):
    """The imitation's handle. Under the mark `interpreted`, it runs Triton's real kernels."""
    pytest.importorskip("triton")
    interpret = request.node.get_closest_marker("interpreted") is not None
    if interpret and HAS_GPU:
        pytest.skip("Triton's interpreter is off where there is a GPU")
    if interpret:
        pytest.importorskip("triton", minversion="3.1")  # 3.0's interpreter has no `run` to watch
    with imitated_cuda.imitate(interpret=interpret) as handle:
        yield handle
        monkeypatch.undo()  # Any later, it would put the stand-ins that it replaced back for good.


@pytest.fixture
def gpu(request):
    """A real device if there is one, or else the imitation."""
    if not HAS_GPU:
        request.getfixturevalue("imitated_gpu")
    return torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def gpu_for_marked_tests(request):
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("gpu")


@pytest.fixture
def replays(gpu, monkeypatch):
    """A list that gains an entry at each replay of a graph, on either kind of device."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(id(graph)) or replay(graph)
    )
    return seen
