"""Installs conda-forge's Kaldi, with OpenFst, for `make test-kaldi`: `set_up_kaldi.py FOLDER`."""

import shutil
import subprocess
import sys
from pathlib import Path

PACKAGE = "kaldi=*=cpu*"


def main(folder: Path) -> None:
    if (folder / "bin" / "decode-faster").exists():
        return
    if shutil.which("micromamba") is None:
        sys.exit(
            "installing Kaldi needs micromamba (https://mamba.readthedocs.io). Or, with your own "
            "Kaldi and OpenFst on the PATH, run: python -m pytest -m kaldi"
        )
    command = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(folder.resolve())]
    if subprocess.call([*command, "--override-channels", "--channel", "conda-forge", PACKAGE]):
        sys.exit(f"set-up failed: micromamba could not install {PACKAGE}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
