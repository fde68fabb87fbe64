"""Compiles the native CPU kernels, for a wheel or in place. `python hatch_build.py` does so too."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
FOLDER = ROOT / "fairseq_plugin" / "kernels" / "native"


def build() -> Path | None:
    """Return the library, or None if it cannot be built. The plugin runs without it."""
    if sysconfig.get_platform() != "linux-x86_64":
        print("the native CPU kernels are for Linux on x86-64 only", file=sys.stderr)
        return None
    recipe = runpy.run_path(str(FOLDER / "sources.py"))
    library: Path = recipe["library_path"]()
    recipe["FAILURE"].unlink(missing_ok=True)
    if library.exists():
        return library
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *recipe["FLAGS"]]

    def run_compiler(*arguments: str | Path) -> None:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True)

    try:
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder, ThreadPoolExecutor() as pool:
            objects = {
                each: Path(folder, f"{each.stem}.o") for each in sorted(FOLDER.glob("*.cpp"))
            }
            list(pool.map(lambda each: run_compiler("-c", each, "-o", objects[each]), objects))
            run_compiler(*objects.values(), "-o", draft := Path(folder, library.name))
            draft.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        output = getattr(error, "stderr", None) or f"{compiler[0]} failed: {error}"
        print(f"the native CPU kernels were not built: {output}", file=sys.stderr)
        lines = output.splitlines()
        cause = next((line for line in lines if "error" in line), lines[0])
        recipe["FAILURE"].write_text(cause[:200], encoding="utf-8")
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
            if sys.version_info >= (3, 14):  # uv ignores the upper bound of `requires-python`.
                sys.exit("fairseq-plugin needs Python 3.10 to 3.13: try `uv venv --python 3.13`")
            library = build()
            if library and version != "editable":
                build_data["artifacts"].append(f"/{library.relative_to(ROOT)}")
                build_data.update(pure_python=False, tag="py3-none-linux_x86_64")
            elif version != "editable":
                build_data["artifacts"].append(f"/{FOLDER.relative_to(ROOT)}/build-failure.txt")
