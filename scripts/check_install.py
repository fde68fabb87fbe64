"""Install the package by the README's lines, and translate a model folder outside the checkout.

`check_install.py SOURCE ...`, where a source is `.`, a wheel or a `git+` URL. Each gets a new
environment. It starts with a CPU build of torch, as docs/install.md advises without a GPU.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from set_up import Environment, install_cpu_torch

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "tests/docs/files/en-de"
NOT_IN_A_CLONE = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.so")
REQUIREMENT = "'.[text]'"  # as the README writes it
SOURCE, TRANSLATION = "A cyclist sings in the park.", "Ein Radfahrer singt im Park."
USE = f"""
echo '{SOURCE}' > input.en
fairseq-generate --path en-de --input-file input.en --output-file out.de \\
    --user-dir "$(fairseq-plugin user-dir)" >&2
cat out.de
python -c 'import fairseq_plugin; print(*fairseq_plugin.load("en-de").translate(["{SOURCE}"]))'
fairseq-plugin doctor >&2
"""


def install_lines() -> str:
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (lines,) = (block for block in blocks if REQUIREMENT in block)
    return lines


def shell(script: str, folder: Path) -> str:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PIP_COMPILE"] = "0"  # Compiling every module takes longer than all the rest.
    # `-e` alone would let the first command of `a && b` fail.
    checked = re.sub(r"(&&.*)", r"\1 || exit", script)
    return subprocess.check_output(["bash", "-ec", checked], cwd=folder, env=variables, text=True)


def check(source: str, scratch: Path) -> None:
    folder, lines = scratch / "clone", install_lines()
    if source == ".":
        shutil.copytree(ROOT, folder, ignore=NOT_IN_A_CLONE)
    else:
        url = source if source.startswith("git+") else Path(source).resolve().as_uri()
        lines = lines.replace(REQUIREMENT, shlex.quote(f"fairseq-plugin[text] @ {url}"))
    environment = Environment(folder / ".venv", wheels=None)
    environment.create()
    install_cpu_torch(environment, "--no-compile")
    shell(lines, folder)
    shutil.copytree(MODEL, scratch / MODEL.name)
    printed = shell(f". clone/.venv/bin/activate\n{USE}", scratch).splitlines()
    if printed != [TRANSLATION] * 2:
        sys.exit(f"installed from {source}, the command and load() printed {printed}")
    print(f"installed from {source}: {SOURCE} -> {TRANSLATION}")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        with TemporaryDirectory() as scratch_folder:
            check(each, Path(scratch_folder))
