"""The hardware and software that a table was measured on."""

import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    description: str
    threads: int  # torch's default
    gpu_uuid: str | None


def probe(device: str) -> Machine:
    """This imports torch: call it in a child."""
    import torch

    from fairseq_plugin.kernels import native

    gigabytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    processor = f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})"
    description = f"{processor}, {os.cpu_count()} logical cores, {gigabytes:.0f} GiB"
    description += "" if native.is_available() else ", without the plugin's native kernels"
    if device == "cpu" or not torch.cuda.is_available():
        return Machine(description, torch.get_num_threads(), None)
    gpu = torch.cuda.get_device_properties(0)
    return Machine(f"{gpu.name}; {description}", torch.get_num_threads(), f"GPU-{gpu.uuid}")


def versions() -> str:
    packages = ["torch", "fairseq", "fairseq-plugin", "ctranslate2"]
    return ", ".join([f"Python {platform.python_version()}", *map(_version, packages)])


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return name[1] if name else platform.machine()


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"
