"""What earlier releases wrote still opens, and their flags and names are all still here."""

import json
import shutil
from pathlib import Path

import pytest
from job_runs import intercept

import fairseq_plugin
from fairseq_plugin import UsageError, cli, export
from fairseq_plugin.formats.lattices import read_lattices
from fairseq_plugin.options import GenerationOptions

COMMON = ("data", "-s", "xx", "-t", "yy", "--max-len-b", 6)
JOB = (*COMMON, "--path", "plain.pt", "--input-file", "text.xx", "--window-lines", 2)
SCORED = (*JOB, "--reference-file", "text.yy", "--sacrebleu", "--output-file", "out.jsonl")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


@pytest.fixture
def tool(monkeypatch):
    def run_tool(*words):
        monkeypatch.setattr("sys.argv", ["fairseq-plugin", *words])
        cli.main()

    return run_tool


def records(name):
    return list(map(json.loads, Path(name).read_text().splitlines()))


def close_to(found):
    return [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in found]


def test_a_finished_journal_gives_its_output_and_report_again(run, monkeypatch):
    expected = Path("out.jsonl").read_bytes()
    Path("out.jsonl").unlink()
    intercept(monkeypatch, lambda *_: pytest.fail("decoding began"))
    run("generate", *SCORED, "--resume", "--report-file", "again.json")
    assert Path("out.jsonl").read_bytes() == expected
    old, new = (json.loads(Path(name).read_text()) for name in ("report.json", "again.json"))
    assert new.keys() >= old.keys()
    assert [new[key] for key in ("version", "sentences", "tokens")] == [1, 6, old["tokens"]]
    assert new["seconds"] == pytest.approx(old["seconds"])
    assert new["scores"][0]["verbose_score"] == old["scores"][0]["verbose_score"]


@pytest.mark.parametrize("windows", [[1], [1, 1], [1, 2, 1]], ids=str)
def test_a_journal_with_some_of_its_windows_is_finished(run, windows):
    journal, expected = Path("out.jsonl.resume"), records("out.jsonl")
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[number] for number in [0, *windows]))
    Path("out.jsonl").unlink()
    run("generate", *SCORED, "--resume")
    assert records("out.jsonl") == close_to(expected)


# These jobs left the length limit at its default, which has changed since.
DEFAULTS = tuple(word for word in JOB if word not in ("--max-len-b", 6))
VERSION_2 = {
    "version2/out.jsonl": (*DEFAULTS, "--reference-file", "text.yy", "--sacrebleu"),
    "version2/renamed.txt": DEFAULTS,  # it ran under `--task text_translation`
}


@pytest.mark.parametrize("name", VERSION_2)
def test_a_killed_run_of_version_2_goes_on(run, caplog, name):
    output, journal = Path(name), Path(f"{name}.resume")
    expected = output.read_text().splitlines()
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:2]))
    output.write_text("an older output")
    run("generate", *VERSION_2[name], "--output-file", name, "--batch-size", 1)
    assert "resuming after 2 of 6 lines" in caplog.text
    if output.suffix == ".jsonl":
        assert records(name) == close_to(map(json.loads, expected))
    else:
        assert output.read_text().splitlines() == expected


def test_a_job_that_named_the_default_limit_goes_on(run, caplog):
    name = "version2/renamed.txt"
    run("generate", *VERSION_2[name], "--output-file", name, "--resume", "--max-len-b", 200)
    assert "resuming after 6 of 6 lines" in caplog.text


def test_a_default_of_version_1_is_known_as_one(run, caplog):
    journal = Path("out.jsonl.resume")
    journal.write_text(journal.read_text().replace('"--max-len-b": 6', '"--max-len-b": 200'))
    run("generate", *VERSION_2["version2/out.jsonl"], "--output-file", "out.jsonl", "--resume")
    assert "resuming after 6 of 6 lines" in caplog.text


@pytest.mark.parametrize("name", ["out.jsonl", "version2/out.jsonl"])
def test_a_finished_output_keeps_its_corrections(run, name):
    Path(name).write_text("corrected by hand")
    for _ in range(2):
        run("generate", *VERSION_2.get(name, SCORED), "--output-file", name, "--resume")
        assert Path(name).read_text() == "corrected by hand"
    assert Path(f"{name}.resume").stat().st_mode & 0o777 == 0o600


def test_a_shard_of_version_2_merges_with_a_new_one(run, tool):
    run("generate", *DEFAULTS, "--num-shards", 2, "--shard-id", 1, "--output-file", "new1.jsonl")
    tool("merge", "version2/part0.jsonl", "new1.jsonl", "-o", "mixed.jsonl")
    assert records("mixed.jsonl") == close_to(records("version2/out.jsonl"))


def test_a_journal_refuses_a_later_option_only_if_it_is_set(run):
    with pytest.raises(UsageError, match="changed: --repetition-penalty"):
        run("generate", *SCORED, "--resume", "--repetition-penalty", 2)


def test_shards_merge_with_each_other_and_with_new_ones(run, tool):
    tool("merge", "part0.jsonl", "part1.jsonl", "-o", "old.jsonl")
    run("generate", *JOB, "--num-shards", 2, "--shard-id", 1, "--output-file", "new1.jsonl")
    tool("merge", "part0.jsonl", "new1.jsonl", "-o", "mixed.jsonl")
    assert records("old.jsonl") == records("mixed.jsonl") == close_to(records("out.jsonl"))


def test_lattices_open_and_equal_new_ones(run):
    flags = ("--search-style", "caffe2", "--beam", 2, "--num-steps", 3)
    run("generate", *JOB, *flags, "--lattice-file", "new.jsonl")
    old, new = (
        {each.number: each for each in read_lattices(name)}
        for name in ("lattices.jsonl", "new.jsonl")
    )
    assert sorted(old) == sorted(new) == [*range(6)]
    for number, lattice in old.items():
        assert (lattice.source, lattice.tokens) == (new[number].source, new[number].tokens)
        assert lattice.scores == pytest.approx(new[number].scores, abs=1e-4)
        assert lattice.attention == pytest.approx(new[number].attention, abs=1e-3)


def test_a_checkpoint_with_factors_gives_the_same_output(run):
    files = ("--input-file", "factored.xx", "--output-file", "new.jsonl")
    run("generate", *COMMON, "--path", "factored.pt", *files)
    assert records("new.jsonl") == close_to(records("factored.jsonl"))


def test_an_export_is_described_as_before(tool):
    flags = ("--path", "plain.pt", "--beam", "2", "--format", "ts", "--output-dir", "new")
    tool("export", *COMMON[:5], *flags)
    for name in ("export.json", "dictionaries.json"):
        old, new = (json.loads(Path(folder, name).read_text()) for folder in ("exported", "new"))
        assert new | {"torch_version": ""} == old | {"torch_version": ""}


def test_every_option_keeps_its_name_and_its_default():
    settings = json.loads(Path("part0.jsonl.shard").read_text())["settings"]
    stored = {name[2:].replace("-", "_"): value for name, value in settings.items()}
    set_by_the_job = {"max_len_b", "input_file", "window_lines", "input_format", "output_format"}
    names = [*stored]
    names = set(names[names.index("beam") : names.index("path")]) - set_by_the_job
    defaults = vars(GenerationOptions())
    assert len(names) > 50
    assert {name: defaults[name] for name in names} == {name: stored[name] for name in names}


def test_the_public_names_are_still_here():
    names = ["enable", "load", "register_generator", "GeneratorRequest"]
    assert all(callable(getattr(fairseq_plugin, name)) for name in names)
    assert issubclass(fairseq_plugin.UnsupportedError, UsageError)
    assert issubclass(UsageError, ValueError)
    assert all(map(callable, [export.EnsembleEncoder, export.EnsembleStep]))
    model = fairseq_plugin.load("plain.pt", "data", source_lang="xx", target_lang="yy", cpu=True)
    expected = [each["translation"] for each in records("out.jsonl")]
    assert model.translate(sentences=Path("text.xx").read_text().splitlines()) == expected
