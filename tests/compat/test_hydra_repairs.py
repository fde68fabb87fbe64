import sys
from dataclasses import dataclass

import pytest
from fairseq.dataclass import FairseqDataclass
from hydra._internal.utils import run_and_report


def test_a_hydra_application_runs_when_hydra_is_imported_before_fairseq(python):
    result = python("""
        import sys
        import hydra
        import fairseq

        sys.argv.append("+beam=5")
        hydra.main(config_path=None)(lambda config: print(config.beam))()
    """)
    assert result.stdout == "5\n"


def test_hydra_prints_the_error_of_a_job(capsys, monkeypatch):
    def run_job():
        return (lambda: 1 / 0)()

    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)
    with pytest.raises(SystemExit):
        run_and_report(run_job)
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_config_in_someone_elses_user_dir_may_nest_a_default():
    @dataclass
    class Inner:
        size: int = 3

    @dataclass
    class Outer(FairseqDataclass):
        inner: Inner = Inner()  # noqa: RUF009

    assert Outer().inner.size == 3


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no such check")
def test_other_dataclasses_keep_pythons_check():
    @dataclass
    class Inner:
        size: int = 3

    with pytest.raises(ValueError, match="mutable default"):

        @dataclass
        class Outer:
            inner: Inner = Inner()  # noqa: RUF009
