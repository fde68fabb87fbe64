import gc
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import quick_configs
import torch
from fairseq_cli import generate, interactive

import fairseq_plugin

pytest_plugins = ["device_fixtures"]

STOCK_MAINS = {"generate": generate.main, "interactive": interactive.main}
STOCK_LOOP = generate._main  # which fairseq's `main` calls, and `enable` replaces too
fairseq_plugin.enable()
from fairseq_plugin.hooks.config import config_of  # noqa: E402

quick_configs.install()
torch.set_num_threads(1)  # the models are tiny, and tests run side by side
# A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def fresh_notices(caplog):
    from fairseq_plugin.notices import notice

    notice.cache_clear()
    caplog.set_level(logging.INFO)


@pytest.fixture(autouse=True)
def quick_loading(monkeypatch):
    """The models that some tests register would turn it off for all the others."""
    monkeypatch.setattr("fairseq_plugin.loading.quick_load.MODEL_REGISTRY", {})
    gc.freeze()  # it collects after each checkpoint


@pytest.fixture
def python_steps(monkeypatch):
    """For a test that watches `Search.step`, which the native runner does not call."""
    from fairseq_plugin.engine import backend, runners

    monkeypatch.setattr(backend, "eager_runner", runners.Runner)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process, and returns its lines. `stock` leaves ours out of it."""

    def run_command(command, *arguments, stock=False, cpu=True):
        module = {"generate": generate, "interactive": interactive}[command]
        words = [command, *map(str, arguments), *["--cpu"] * cpu, "--num-workers", "0"]
        with monkeypatch.context() as patch:
            patch.setattr("sys.argv", words + ["--generator", "stock"] * stock)
            if stock:
                patch.setattr(module, "main", STOCK_MAINS[command])
                patch.setattr(generate, "_main", STOCK_LOOP)
                patch.setattr(module, "convert_namespace_to_omegaconf", config_of)
            capsys.readouterr()
            module.cli_main()
            assert not stock or module.main is STOCK_MAINS[command]
        return capsys.readouterr().out.splitlines()

    return run_command


@pytest.fixture
def two_ranks():
    """Runs torchrun's arguments in two processes, which meet on the loopback interface."""

    def run_torchrun(*arguments):
        words = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", "2"]
        words += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        words += ["--local-addr", "127.0.0.1", "--monitor-interval", "0.1", *arguments]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        return subprocess.run(words, capture_output=True, text=True, env=os.environ | loopback)

    return run_torchrun
