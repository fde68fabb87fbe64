"""The one log line that names what decodes."""

import pytest
from zoo import build

from fairseq_plugin.kernels import native

CPU_KERNELS = "native" if native.is_available() else "pytorch"


def summaries(caplog):
    return [line for line in caplog.messages if line.startswith("generator: ")]


@pytest.mark.parametrize(
    ("names", "flags", "expected"),
    [
        ("postnorm", {}, f"beam, engine: fast, kernels: {CPU_KERNELS}"),
        ("postnorm:lstm", {}, f"beam, engine: fast and generic, kernels: {CPU_KERNELS}"),
        ("postnorm", {"score_reference": True}, f"score, engine: fast, kernels: {CPU_KERNELS}"),
        ("cmlm", {}, f"refine, engine: fast, kernels: {CPU_KERNELS}"),
        ("postnorm", {"generator": "stock"}, "stock, engine: its own, kernels: pytorch"),
    ],
)
def test_it_is_logged_once(zoo, caplog, names, flags, expected):
    loaded = zoo.load(names)
    for _ in range(2):
        build(*loaded, **flags)
    assert summaries(caplog) == [f"generator: {expected}, device: cpu, precision: fp32"]


@pytest.mark.gpu
def test_on_a_gpu(zoo, caplog):
    task, models = zoo.load("postnorm")
    build(task, [models[0].half().cuda()])
    (line,) = summaries(caplog)
    assert "kernels: triton, device: cuda:0 (" in line
    assert line.endswith("precision: fp16")
