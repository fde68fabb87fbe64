import gc
import logging
import os
from unittest import mock

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from fairseq_cli import generate, interactive

import fairseq_plugin

STOCK_MAINS = {"generate": generate.main, "interactive": interactive.main}
fairseq_plugin.enable()
torch.set_num_threads(1)  # the models are tiny, and tests run side by side


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def fresh_notices(caplog):
    from fairseq_plugin.notices import notice

    notice.cache_clear()
    caplog.set_level(logging.INFO)


@pytest.fixture(autouse=True)
def quick_loading(monkeypatch):
    """The models that some tests register would turn it off for all the others."""
    monkeypatch.setattr("fairseq_plugin.host.quick_load.MODEL_REGISTRY", {})
    gc.freeze()  # it collects after each checkpoint


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process, and returns its lines. `stock` leaves ours out of it."""

    def run_command(command, *arguments, stock=False):
        module = {"generate": generate, "interactive": interactive}[command]
        words = [command, *map(str, arguments), "--cpu", "--num-workers", "0"]
        with monkeypatch.context() as patch:
            patch.setattr("sys.argv", words + ["--generator", "stock"] * stock)
            if stock:
                patch.setattr(module, "main", STOCK_MAINS[command])
            capsys.readouterr()
            module.cli_main()
        return capsys.readouterr().out.splitlines()

    return run_command


@pytest.fixture
def use_graphs(monkeypatch):
    """Call it to send later batches through imitated graphs. It returns the runners made."""
    from replay import imitate_cuda

    from fairseq_plugin import kernels
    from fairseq_plugin.generators import assembly, cache
    from fairseq_plugin.kernels import in_pytorch, native
    from fairseq_plugin.search.runners import GraphRunner

    def switch():
        runners = []
        imitate_cuda(monkeypatch)
        monkeypatch.setattr(in_pytorch, "_is_tuned", lambda _: False)
        monkeypatch.setattr(native, "is_available", lambda: False)  # a replay misses them
        monkeypatch.setattr(torch, "inference_mode", lambda _: torch.no_grad())
        # Any kernels but PyTorch's own module are taken for Triton's, and so get a graph.
        monkeypatch.setattr(kernels, "for_device", lambda *_: mock.Mock(wraps=in_pytorch))
        monkeypatch.setattr(
            assembly,
            "GraphRunner",
            lambda search: runners.append(GraphRunner(search)) or runners[-1],
        )
        cache._caches.clear()
        return runners

    return switch
