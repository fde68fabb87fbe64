"""The Makefile's set-up: `set_up.py VENV PART`, where a part is `plugin`, `triton` or an extra.

It reads `WHEELS` and `TORCH_INDEX` from the environment, which CONTRIBUTING.md describes.
"""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

CPU_TORCH = "torch==2.13.0+cpu"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
TRITON = "triton==3.6.*"


class Environment:
    def __init__(self, folder: Path, wheels: str | None) -> None:
        self.folder = folder
        self.wheels = wheels
        self.python = str(folder / "bin" / "python")

    def create(self) -> None:
        if self.wheels:
            # Offline, torch and pip come from the Python that runs this, even one in a virtual
            # environment, which --system-site-packages would look past.
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.folder], check=True)
            (packages,) = self.folder.glob("lib/python*/site-packages")
            (packages / "inherited.pth").write_text("\n".join(site.getsitepackages()))
        else:
            subprocess.run([sys.executable, "-m", "venv", self.folder], check=True)

    def install(self, *arguments: str, quiet: bool = False) -> None:
        source = ["--no-index", "--find-links", self.wheels] if self.wheels else []
        command = [self.python, "-m", "pip", "install", "--disable-pip-version-check", "--quiet"]
        subprocess.run([*command, *source, *arguments], check=True, capture_output=quiet)

    def install_editable(self, requirement: str) -> None:
        # fairseq requires torchaudio, whose newest release would make pip replace an older torch.
        probe = (
            "from importlib.metadata import version; print('torch==' + version('torch'), end='')"
        )
        held = subprocess.run([self.python, "-c", probe], capture_output=True, text=True).stdout
        self.install("--editable", requirement, *held.split())

    def has(self, module: str) -> bool:
        probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
        return Path(self.python).exists() and not subprocess.call([self.python, "-c", probe])


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout)


def install_cpu_torch(environment: Environment, *flags: str) -> None:
    """PyPI's torch for Linux brings gigabytes of CUDA. What torch needs comes with the plugin."""
    try:
        environment.install("--no-deps", *flags, CPU_TORCH, quiet=True)  # from a mirror, if any
    except subprocess.CalledProcessError:
        index = os.environ.get("TORCH_INDEX", CPU_TORCH_INDEX)
        environment.install("--no-deps", *flags, "--index-url", index, CPU_TORCH)


def install_plugin(environment: Environment) -> None:
    if not environment.has("pip"):
        if not (3, 10) <= sys.version_info < (3, 14):
            sys.exit("this needs Python 3.10 to 3.13: name one, as in `make PYTHON=python3.13`")
        environment.create()
    environment.install("--upgrade", "pip<24.1")  # a later one rejects fairseq's omegaconf
    if sys.platform == "linux" and not environment.has("torch") and not has_gpu():
        install_cpu_torch(environment)
    environment.install_editable(".")
    # pip compiles what it installs, except a checkout, which Python may be told not to cache.
    subprocess.run([environment.python, "-m", "compileall", "-q", "fairseq_plugin"], check=True)


def main(folder: str, part: str) -> None:
    environment = Environment(Path(folder), os.environ.get("WHEELS"))
    if part == "plugin":
        install_plugin(environment)
    elif part != "triton":
        environment.install_editable(f".[{part}]")
    elif sys.platform == "linux" and not environment.has("triton"):  # a CUDA torch brings its own
        environment.install(TRITON)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(f"set-up failed at: {' '.join(map(str, error.cmd))}")
