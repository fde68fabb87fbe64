"""`fairseq-plugin doctor`: what is installed, which repairs are in force, and what is wrong.

Anything here may be broken, so torch and fairseq are imported only inside a check.
"""

import logging
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path

import fairseq_plugin
from fairseq_plugin import compat

PACKAGES = [
    *("fairseq-plugin", "fairseq", "torch", "triton", "numpy", "hydra-core", "omegaconf"),
    *("sacrebleu", "sacremoses", "sentencepiece", "subword-nmt"),
    *("soundfile", "soxr", "kaldi-native-fbank"),
]
REINSTALL = "install fairseq-plugin again, with pip<24.1 or uv"
TINY_SHAPE = {"layers": 1, "embed_dim": 64, "ffn_embed_dim": 64, "attention_heads": 2}


class Problem(Exception):
    def __init__(self, fault: str, fix: str) -> None:
        super().__init__(f"{fault}\n    fix: {fix}")


def examine(user_dir: Path) -> bool:
    """Print the report, and return whether all is well."""
    problems: list[Problem] = []

    def passes(check: Callable[[], None]) -> bool:
        try:
            check()
        except Problem as problem:
            problems.append(problem)
            return False
        return True

    _print_versions()
    passes(_check_python)
    is_on = passes(_check_switch)
    if is_on:
        passes(_check_start_up_hook)
    print("Device")
    if passes(_check_torch):
        passes(_check_triton)
        if is_on and passes(_check_fairseq):
            passes(_check_extensions)
            if passes(lambda: _check_user_dir(user_dir)):
                passes(_check_decoding)
    _print_repairs()
    passes(_check_repairs)
    print("Problems")
    for problem in list(map(str, problems)) or ["none"]:
        print(f"  {problem}")
    return not problems


@contextmanager
def _attempt(what: str, fix: str) -> Iterator[None]:
    logging.disable(logging.INFO)  # fairseq logs as it loads
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Problem(f"{what} fails: {type(error).__name__}: {cause}", fix) from error
    finally:
        logging.disable(logging.NOTSET)


def _print_row(name: str, value: object) -> None:
    print(f"  {name:<21}{value}")


def _print_versions() -> None:
    print("Versions")
    _print_row("python", f"{platform.python_version()} ({sys.executable})")
    for package in PACKAGES:
        try:
            _print_row(package, metadata.version(package))
        except metadata.PackageNotFoundError:
            _print_row(package, "not installed")


def _print_repairs() -> None:
    print("Repairs in force")
    in_force = [name for name, needed in compat.tried.items() if needed]
    for name in in_force:
        description = import_module(f"{compat.__name__}.{name}").__doc__ or ""
        _print_row(name, description.partition("\n")[0])
    if not in_force:
        print("  none")


def _check_python() -> None:
    """uv installs a wheel on a Python that is newer than its metadata allows."""
    if sys.version_info >= (3, 14):
        raise Problem("fairseq fails on Python 3.14 and later", "use Python 3.10 to 3.13")


def _check_switch() -> None:
    if compat.is_off():
        raise Problem("the plugin and its repairs are turned off", "unset FAIRSEQ_PLUGIN")


def _check_start_up_hook() -> None:
    probe = "import sys; sys.exit('fairseq_plugin.compat' not in sys.modules)"
    compat.install()  # so that the other checks show what else is wrong
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        raise Problem(
            "fairseq_plugin.pth does not run at start-up, so fairseq's commands lack the repairs",
            "install fairseq-plugin into this environment; PYTHONPATH and --target are not enough",
        )


def _check_torch() -> None:
    with _attempt("import torch", "pip install --force-reinstall 'torch>=2.4'"):
        import torch
    from fairseq_plugin.kernels import native

    kernels = "native kernels" if native.is_available() else "no native kernels (docs/install.md)"
    _print_row("cpu", f"{platform.machine()}, {torch.get_num_threads()} threads, {kernels}")
    with _attempt("starting CUDA", "install a torch that is built for this machine's driver"):
        for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
            gpu = torch.cuda.get_device_properties(index)
            _print_row(f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
    if not torch.cuda.is_available():
        _print_row("cuda", "no GPU is visible" if torch.version.cuda else "not in this torch")
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
        raise Problem(f"torch {torch.__version__} is too old", "pip install 'torch>=2.4'")


def _check_triton() -> None:
    import torch

    if not torch.cuda.is_available():
        _print_row("triton", "not usable without a GPU")
        return
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    fix = "install the triton that this torch requires" if has_compiler else "install gcc"
    try:
        with _attempt("starting Triton", fix):
            from triton.runtime import driver

            target = driver.active.get_current_target()  # this compiles its C helper
    except Problem:
        _print_row("triton", "not usable")
        raise
    _print_row("triton", f"usable ({target.backend} {target.arch})")


def _check_fairseq() -> None:
    with _attempt("import fairseq", REINSTALL):
        fairseq = import_module("fairseq")
    if fairseq.__file__ is None:
        raise Problem(
            f"fairseq is only a folder, {next(iter(fairseq.__path__))}",
            f"take its parent off the path, or {REINSTALL}",
        )
    if not fairseq.__version__.startswith("0.12."):
        raise Problem(f"fairseq {fairseq.__version__} is not 0.12", "pip install fairseq==0.12.2")


def _check_extensions() -> None:
    fix = (
        "with a C++ compiler at hand, "
        "pip install --force-reinstall --no-deps --no-cache-dir fairseq==0.12.2"
    )
    with _attempt("loading fairseq's compiled batching", fix):
        import_module("fairseq.data.data_utils_fast")


def _check_user_dir(user_dir: Path) -> None:
    with _attempt(f"loading the user-dir {user_dir}", REINSTALL):
        import_module("fairseq.utils").import_user_module(Namespace(user_dir=str(user_dir)))


def _check_decoding() -> None:
    """Decode a sentence as a user would, and compare the score with fairseq's own."""
    fix = "pass --engine generic or --generator stock, and report this output"
    with _attempt("decoding a sentence", fix), tempfile.TemporaryDirectory() as folder:
        path = _save_tiny_model(Path(folder))
        model = fairseq_plugin.load(path, source_lang="xx", target_lang="xx", max_len_b=8)
        (ours,) = model.generate(["a b c"], generator="beam", engine="fast")
        (stock,) = model.generate(["a b c"], generator="stock")
    if ours.score is None or stock.score is None or not abs(ours.score - stock.score) < 0.01:
        raise Problem(f"a sentence scores {ours.score}, but {stock.score} in fairseq", fix)
    _print_row("decoding", "a tiny model gives fairseq's result")


def _save_tiny_model(folder: Path) -> Path:
    import torch
    from fairseq.data import Dictionary
    from fairseq.models.transformer import TransformerModel

    (folder / "dict.xx.txt").write_text("".join(f"{word} 1\n" for word in "abcdefghijkl"))
    words = Dictionary.load(str(folder / "dict.xx.txt"))
    sides = ("encoder", "decoder")
    shape = {f"{side}_{key}": size for side in sides for key, size in TINY_SHAPE.items()}
    settings = Namespace(_name="transformer", **shape)
    torch.manual_seed(0)
    task = Namespace(source_dictionary=words, target_dictionary=words)
    weights = TransformerModel.build_model(settings, task).state_dict()
    cfg = {"model": settings, "task": {"_name": "translation"}}
    history: list[object] = [{"lr_scheduler_state": {}}]
    state = {"cfg": cfg, "model": weights, "optimizer_history": history, "extra_state": {}}
    torch.save(state, folder / "tiny.pt")
    return folder / "tiny.pt"


def _check_repairs() -> None:
    if compat.failed:
        faults = "; ".join(f"{name} ({error})" for name, error in compat.failed.items())
        raise Problem(f"repairs failed: {faults}", "use the official fairseq 0.12.2")
