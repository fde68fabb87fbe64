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


def build() -> Path | None:
    """The library, or None with the reason printed. The plugin runs without it."""
    if sysconfig.get_platform() != "linux-x86_64":
        print("the native CPU kernels are for Linux on x86-64 only", file=sys.stderr)
        return None
    recipe = runpy.run_path(str(FOLDER / "sources.py"))
    library: Path = recipe["library_path"]()
    if library.exists():
        return library
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *recipe["FLAGS"]]
    try:
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            draft = Path(folder, library.name)
            subprocess.run([*command, *sorted(FOLDER.glob("*.cpp")), "-o", draft], check=True)
            draft.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"the native CPU kernels were not built: {error}", file=sys.stderr)
        return None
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
