"""The hook against stand-ins for fairseq and hydra, with no site-packages in sight."""

import textwrap
import zipfile
from pathlib import Path

import pytest

import fairseq_plugin


@pytest.fixture
def hooked(python):
    def run(code, **environment):
        start = "import sys\nfrom fairseq_plugin import compat\ncompat.install()\n"
        root = str(Path(fairseq_plugin.__file__).parents[1])
        return python(start + textwrap.dedent(code), flags=["-S"], PYTHONPATH=root, **environment)

    return run


def write_package(folder, name, code=""):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(code)


def test_start_up_installs_the_hook_once_and_loads_no_repair(python):
    result = python("""
        import sys
        sys.modules["fairseq_plugin.compat"].install()
        print(sorted(name for name in sys.modules if name.startswith("fairseq")))
        print(sum("fairseq_plugin" in repr(finder) for finder in sys.meta_path))
    """)
    assert result.stdout.splitlines() == ["['fairseq_plugin', 'fairseq_plugin.compat']", "1"]


def test_installing_imports_nothing_else(hooked):
    result = hooked("print({'typing', 'dataclasses', 'importlib.util'} & set(sys.modules))")
    assert result.stdout == "set()\n"


@pytest.mark.parametrize(("version", "repaired"), [("1.3.2", False), ("1.0.7", True)])
@pytest.mark.parametrize("first_import", ["hydra.utils", "omegaconf"])
def test_only_an_old_hydra_is_repaired(hooked, tmp_path, version, repaired, first_import):
    write_package(tmp_path, "hydra", f"__version__ = {version!r}; import {first_import}")
    write_package(tmp_path / "hydra", "utils")
    write_package(tmp_path, "omegaconf")
    assert hooked("import hydra; print(bool(compat.tried))").stdout == f"{repaired}\n"


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.with_suffix(".py").touch()])
def test_a_folder_or_script_called_fairseq_gets_no_repair(hooked, tmp_path, make):
    make(tmp_path / "fairseq")
    assert hooked("import fairseq; print(compat.tried)").stdout == "{}\n"


def test_looking_fairseq_up_repairs_nothing(hooked, tmp_path):
    write_package(tmp_path, "fairseq")
    result = hooked("""
        from importlib.util import find_spec
        print(find_spec("fairseq").loader.is_package("fairseq"), compat.tried)
    """)
    assert result.stdout == "True {}\n"


def test_a_repair_that_does_not_fit_is_skipped_with_a_warning(hooked, tmp_path):
    write_package(tmp_path, "fairseq")
    result = hooked("import fairseq; print('mbart_task' in compat.failed)")
    assert result.stdout == "True\n"
    assert "skips its repair mbart_task" in result.stderr


def test_zero_turns_off_the_plugin_and_its_repairs(hooked, tmp_path):
    write_package(tmp_path, "fairseq")
    code = """
        import fairseq, fairseq_plugin
        fairseq_plugin.enable()
        print(compat.tried, "fairseq_plugin.hooks" in sys.modules)
        try:
            fairseq_plugin.load("model.pt")
        except fairseq_plugin.UsageError as error:
            print(error)
    """
    lines = hooked(code, FAIRSEQ_PLUGIN="0").stdout.splitlines()
    assert lines == ["{} False", "FAIRSEQ_PLUGIN=0 turns the plugin off: unset it"]


@pytest.mark.parametrize(
    ("switch", "importer", "calls"), [("1", "theirs", 1), ("", "theirs", 0), ("1", "ours", 0)]
)
def test_one_enables_the_plugin_unless_it_is_half_imported(
    hooked, tmp_path, switch, importer, calls
):
    write_package(tmp_path, "fairseq")
    write_package(tmp_path, importer, "import fairseq")
    code = f"""
        import fairseq_plugin
        fairseq_plugin.enable = lambda: print("enabled")
        fairseq_plugin.__path__.append(".")
        import {"fairseq_plugin.ours" if importer == "ours" else "theirs"}
    """
    assert hooked(code, FAIRSEQ_PLUGIN=switch).stdout.count("enabled") == calls


def test_a_shared_loader_is_not_changed(hooked, tmp_path):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        archive.writestr("fairseq/__init__.py", "")
        archive.writestr("other.py", "")
    result = hooked("""
        from importlib.util import find_spec
        sys.path.insert(0, "packages.zip")
        find_spec("fairseq")
        import other
        print(bool(compat.tried))
        import fairseq
        print(bool(compat.tried), fairseq.__loader__ is other.__loader__)
    """)
    assert result.stdout.splitlines() == ["False", "True True"]


def test_legacy_finders_and_finders_that_ask_the_others_are_survived(hooked, tmp_path):
    write_package(tmp_path, "fairseq")
    result = hooked("""
        from importlib.util import find_spec

        class Legacy:
            def find_module(self, name, path=None):
                return None

        class Asking:
            busy = False

            def find_spec(self, name, path=None, target=None):
                if name != "fairseq" or self.busy:
                    return None
                self.busy = True
                return find_spec(name)

        sys.meta_path[1:1] = [Legacy(), Asking()]
        import fairseq
        print(bool(compat.tried))
    """)
    assert result.stdout == "True\n"
