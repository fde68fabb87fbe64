"""The `fairseq-plugin` command."""

import re
import sys
from pathlib import Path

import pytest

import fairseq_plugin
from fairseq_plugin import cli, compat
from fairseq_plugin.cli import doctor
from fairseq_plugin.generators.beam import BeamGenerator

RUN = "import sys; from fairseq_plugin import cli; sys.argv[1:] = [{!r}]; cli.main()"


def test_user_dir_prints_only_the_folder_and_loads_nothing_slow(python):
    result = python(RUN.format("user-dir") + "; assert 'torch' not in sys.modules")
    (folder,) = result.stdout.splitlines()
    assert "fairseq_plugin.enable()" in Path(folder, "__init__.py").read_text()
    assert result.stderr == ""


@pytest.fixture
def examine(capsys, monkeypatch):
    def run_doctor(status):
        monkeypatch.setattr("sys.argv", ["fairseq-plugin", "doctor"])
        with pytest.raises(SystemExit, match=str(status)):
            cli.main()
        return capsys.readouterr().out

    return run_doctor


def test_a_healthy_install_is_reported_with_its_repairs(examine):
    report = examine(status=0)
    for expected in ("hydra-core", "triton", "gives fairseq's result", "The mBART task reads"):
        assert expected in report
    assert report.endswith("Problems\n  none\n")


def test_a_fault_that_shows_only_in_decoding_is_found(examine, monkeypatch):
    def fail(*args, **kwargs):
        raise AttributeError("module 'mmap' has no attribute 'MADV_HUGEPAGE'")

    monkeypatch.setattr(BeamGenerator, "submit", fail)
    assert "decoding a sentence fails: AttributeError: module 'mmap'" in examine(status=1)


def test_a_wrong_score_is_found(examine, monkeypatch):
    set_up = BeamGenerator._set_up

    def set_up_too_hot(generator):
        generator.temperature = 3.0
        return set_up(generator)

    monkeypatch.setattr(BeamGenerator, "_set_up", set_up_too_hot)
    assert "in fairseq\n    fix: " in examine(status=1)


def test_a_plugin_that_is_turned_off_is_reported(examine, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_PLUGIN", "0")
    assert "fix: unset FAIRSEQ_PLUGIN" in examine(status=1)


def test_a_torch_that_fails_to_import_is_named_with_a_fix(python, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('no library')")
    report = python(RUN.format("doctor"), status=1).stdout
    assert "import torch fails: OSError: no library\n    fix: " in report


def test_a_fairseq_that_fails_to_import_is_named_with_a_fix(examine, monkeypatch):
    monkeypatch.setitem(sys.modules, "fairseq", None)
    assert re.search(r"import fairseq fails: ModuleNotFoundError.*\n    fix: ", examine(status=1))


def test_a_package_that_only_lies_on_the_path_is_reported(python, tmp_path):
    python("import venv; venv.create('bare')")
    result = python(
        f"""
        import subprocess
        subprocess.run(["bare/bin/python", "-c", {RUN.format("doctor")!r}])
        """,
        PYTHONPATH=str(Path(fairseq_plugin.__file__).parents[1]),
    )
    assert "fairseq_plugin.pth does not run at start-up" in result.stdout


def test_a_failed_repair_is_a_problem(monkeypatch):
    monkeypatch.setitem(compat.failed, "mbart_task", "ImportError: gone")
    with pytest.raises(doctor.Problem, match=r"mbart_task \(ImportError: gone\)"):
        doctor._check_repairs()
