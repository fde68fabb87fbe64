"""Compiles the native CPU kernels, for a wheel or in place. `python hatch_build.py` does so too."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
FOLDER = ROOT / "fairseq_plugin" / "kernels" / "native"
FLAGS = [
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"),
    *("-mavx2", "-mfma", "-mf16c", "-fno-strict-aliasing"),
    "-ffp-contract=off",  # or a result could depend on which copy of a loop computed it
]


def build() -> Path | None:
    """The library, or None with the reason printed. The plugin runs without it."""
    if sysconfig.get_platform() != "linux-x86_64":
        print("the native CPU kernels are for Linux on x86-64 only", file=sys.stderr)
        return None
    library: Path = runpy.run_path(str(FOLDER / "sources.py"))["library_path"]()
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        draft = Path(folder, library.name)
        try:
            sources = sorted(FOLDER.glob("*.cpp"))
            subprocess.run([*compiler, *FLAGS, *sources, "-o", draft], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"the native CPU kernels were not built: {error}", file=sys.stderr)
            return None
        draft.replace(library)
    for stale in set(FOLDER.glob("libnative-*.so")) - {library}:
        stale.unlink()
    return library


if __name__ == "__main__":
    sys.exit(build() is None)
else:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class NativeKernels(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            library = build()
            if library and version != "editable":
                build_data["artifacts"].append(f"/{library.relative_to(ROOT)}")
                build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
