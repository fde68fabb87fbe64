"""No output destroys an input, no file is misread, and no failure prints a traceback."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fairseq import options
from fairseq_cli import generate, interactive
from job_runs import Jobs, intercept, lines_of
from sacrebleu.metrics import BLEU
from xopen import xopen

from fairseq_plugin import UsageError
from fairseq_plugin.cli import user_dir
from fairseq_plugin.formats.journal import Journal
from fairseq_plugin.hooks.config import config_of


@pytest.fixture
def jobs(zoo, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Jobs(zoo, tmp_path, capsys)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("output", ["output_file", "report_file", "lattice_file"])
def test_no_input_is_replaced_under_any_of_its_names(zoo, jobs, output):
    data, model = zoo.copy_of_data(jobs.folder), Path(shutil.copy(zoo.path("postnorm"), "m.pt"))
    keys = {"data": data, "path": model, "avoid_list": jobs.file("avoid", ["w1"])}
    keys |= {"reference_file": jobs.file("ref", zoo.lines["yy"]), "search_style": "caffe2"}
    Path("soft").symlink_to(model)
    os.link("avoid", "hard")
    before = contents(jobs.folder)
    for victim in (
        "m.pt",
        "soft",
        "hard",
        "data/../ref",
        "data/dict.yy.txt",
        "data/test.xx-yy.xx.idx",
    ):
        with pytest.raises(UsageError, match=r"would overwrite .*, which is an input"):
            jobs.run(**keys, **{output: victim})
    assert contents(jobs.folder) == before


@pytest.mark.parametrize("name", ["x.partial", "x.resume", "x.shard"])
@pytest.mark.parametrize("is_the_input", [True, False])
def test_a_file_with_a_side_files_name_is_kept(zoo, jobs, name, is_the_input):
    theirs = jobs.file(name, ["w1 w2"])
    with pytest.raises(UsageError, match=f"would overwrite .*{name}"):
        jobs.run(input_file=theirs if is_the_input else zoo.input, output_file="x", num_shards=2)
    assert contents(jobs.folder) == {theirs: b"w1 w2\n"}


def test_a_refused_interactive_command_keeps_the_lattices(jobs, run, monkeypatch):
    monkeypatch.setattr(interactive, "convert_namespace_to_omegaconf", config_of)  # it is quicker
    flags = ("--search-style", "caffe2", "--lattice-file", lattices := jobs.file("old", "kept"))
    with pytest.raises(UsageError, match="cannot read missing"):
        run("interactive", *jobs.words(), *flags, "--input", "missing")
    assert lattices.read_text() == "kept"
    run("interactive", *jobs.words(), *flags, "--input", jobs.file("in", ["w1", "w2"]))
    assert [json.loads(line)["id"] for line in lines_of(lattices)] == [0, 1]


def test_a_replaced_output_keeps_its_permissions(jobs):
    files = {key: jobs.file(key, "old") for key in ("output_file", "report_file", "lattice_file")}
    for path in files.values():
        path.chmod(0o640)
    jobs.translate(["w1"], search_style="caffe2", **files)
    for path in files.values():
        assert (path.read_text() != "old", path.stat().st_mode & 0o777) == (True, 0o640)


def test_several_references_are_sacrebleus(zoo, jobs, run, caplog):
    outputs = jobs.translate(zoo.lines["xx"])
    references = [outputs[:10] + zoo.lines["yy"][10:], zoo.lines["yy"][:15] + outputs[15:]]
    metric = BLEU()
    expected = metric.corpus_score(outputs, references).format(
        signature=str(metric.get_signature())
    )
    words = ["generate", *jobs.words(), "--input-file", jobs.input, "--output-file", jobs.output]
    two = [each for n in (0, 1) for each in ("--reference-file", jobs.file(f"r{n}", references[n]))]
    assert run(*words, "--sacrebleu", *two)[-2] == expected
    assert "nrefs:2" in expected
    tabbed = jobs.file("tabbed", list(map("\t".join, zip(*references, strict=True))))
    assert run(*words, "--sacrebleu", "--reference-file", tabbed)[-2] == expected
    assert "has a tab in every line" in caplog.text


def test_chinese_gets_sacrebleus_tokenizer_and_a_blank_reference_is_scored(zoo, jobs):
    data = zoo.copy_of_data(jobs.folder)
    shutil.copy(data / "dict.yy.txt", data / "dict.zh.txt")
    keys = {"reference_file": jobs.file("ref", ["狗 w1", ""]), "output_file": jobs.output}
    log = jobs.translate(["w1", "w2"], data=data, target_lang="zh", sacrebleu=True, **keys)
    assert "|tok:zh|" in log[-2]


@pytest.mark.parametrize(
    ("flags", "tokenizer"), [("--sacrebleu-tokenizer 13a", "13a"), ("--scoring sacrebleu", "zh")]
)
def test_a_scripts_own_arguments_choose_the_tokenizer(zoo, jobs, capsys, flags, tokenizer):
    data = zoo.copy_of_data(jobs.folder)
    shutil.copy(data / "dict.yy.txt", data / "dict.zh.txt")
    files = f"--input-file {zoo.input} --reference-file {zoo.input} --output-file out -t zh"
    words = [str(data), *jobs.words(flags=f"{flags} {files}")[1:]]
    generate.main(options.parse_args_and_arch(options.get_generation_parser(), words))
    assert f"|tok:{tokenizer}|" in capsys.readouterr().out


def test_scored_references_get_no_bleu(zoo, jobs, run):
    flags = ("--score-reference", "--sacrebleu", "--chrf", "--quiet", "--report-file", "report")
    (line,) = run("generate", *jobs.words(), *flags)
    assert line.startswith("Perplexity of the references: ")
    scores = json.loads(Path("report").read_text())["scores"]
    assert [score["name"] for score in scores] == ["perplexity"]


def test_sacrebleus_own_flags_need_no_scoring_flag(jobs, run):
    log = run("generate", *jobs.words(), "--quiet", "--sacrebleu", "--sacrebleu-lowercase")
    assert "|case:lc|" in log[-2]


@pytest.mark.parametrize("order", [[1, 3, 4], [2, 3], [1, 1, 2], [1, 3, 2]], ids=str)
def test_a_journal_with_a_window_missing_or_repeated_gives_the_right_file(zoo, jobs, order):
    keys = {"input_file": zoo.input, "output_file": jobs.output, "window_lines": 4, "resume": True}
    jobs.run(**keys)
    expected, journal = lines_of(jobs.output), Path("out.txt.resume")
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[number] for number in [0, *order]))
    jobs.output.unlink()
    jobs.run(**keys)
    assert lines_of(jobs.output) == expected


def test_accents_apart_from_their_letters_guide_as_composed_ones_do(zoo, jobs):
    data = zoo.copy_of_data(jobs.folder)
    usual = jobs.translate(["w1"])[0].split()[0]
    for path in data.glob("dict*"):
        path.write_text(path.read_text().replace(f"{usual} ", "\xe4 ").replace("w13 ", "\xf6 "))

    def results(a, o):
        return [
            jobs.translate(
                [json.dumps({"text": "w1", **record})], name="in.jsonl", data=data, **keys
            )
            for record, keys in [
                ({}, {}),
                ({"avoid": [a]}, {}),
                ({}, {"avoid_list": jobs.file(f"avoid{len(a)}", [a])}),
                ({}, {"word_rewards": jobs.file(f"rewards{len(a)}", [f"{a} -inf"])}),
                ({"constraints": [o]}, {}),
                ({}, {"shortlist": jobs.file(f"tokens{len(a)}", [a, "w2"])}),
                ({"text": "\xf6"}, {"shortlist": jobs.file(f"pairs{len(a)}", [f"{o} {a} -1"])}),
            ]
        ]

    composed = results("\xe4", "\xf6")
    assert results("a\u0308", "o\u0308") == composed
    assert ["\xe4" in text for (text,) in composed[:4]] == [True, False, False, False]
    assert "\xf6" in composed[4][0]
    assert "\xe4" in composed[5][0]


def test_sockeyes_prefixes_are_applied(jobs):
    lines = [
        {"text": "w5 w1 w2"},
        {"text": "w1 w2", "source_prefix": "w5"},
        {"text": "w1", "target_prefix": "w7 w8"},
        {"text": "w1", "target_prefix": "w7 w8", "keep_target_prefix": False},
    ]
    whole, prefixed, kept, dropped = jobs.translate(list(map(json.dumps, lines)), name="in.jsonl")
    assert prefixed == whole
    assert kept == f"w7 w8 {dropped}"


def test_numbers_pass_through_unchanged(jobs):
    numbers = '"a": 1e999, "b": [0.123456789012345678901, 123456789012345678901, 1.50]'
    (line,) = jobs.translate(
        ['{"text": "w1", ' + numbers + "}"], name="a.jsonl", output_format="jsonl"
    )
    assert line.endswith(numbers + "}")


@pytest.mark.parametrize(
    ("suffix", "library"), [("xz", lzma), ("bz2", bz2), ("GZ", gzip), ("zst", None)]
)
def test_compressed_files_in_and_out(zoo, jobs, suffix, library):
    opened = library.open if library else xopen
    with opened(f"in.{suffix}", "wb") as file:
        file.write(zoo.input.read_bytes())
    jobs.run(input_file=f"in.{suffix}", output_file=f"out.{suffix}")
    assert b"w1 w" not in Path(f"out.{suffix}").read_bytes()[:8]
    with opened(f"out.{suffix}", "rt") as file:
        assert file.read().splitlines() == jobs.translate(zoo.lines["xx"])


def test_only_crs_are_refused_and_a_stray_one_is_text(jobs):
    with pytest.raises(UsageError, match="lone CR"):
        jobs.translate("w1\rw2\rw3\r")
    with pytest.raises(UsageError, match=r"ref, line 1: a lone CR"):
        jobs.translate(["w1", "w2"], reference_file=jobs.file("ref", "w1\rw2\r"))
    assert jobs.translate("w1\rw2\nw3\n") == jobs.translate("w1 w2\nw3\n")


@pytest.mark.parametrize("name", ["???", "${x}", "a${b.c}.txt"])
def test_a_path_is_just_a_path(jobs, run, name):
    expected = jobs.translate(["w1 w2"])
    jobs.file(name, ["w1 w2"])
    flags = ("--input-file", name, "--output-file", f"{name}.out", "--window-lines", 10**19)
    run("generate", *jobs.words(), *flags)
    assert lines_of(Path(f"{name}.out")) == expected


def test_a_full_disk_under_the_journal_is_one_line(jobs, monkeypatch):
    append = Journal.append

    def append_to_a_full_disk(journal, window):
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), journal.file.fileno())
        append(journal, window)

    monkeypatch.setattr(Journal, "append", append_to_a_full_disk)
    with pytest.raises(UsageError, match=r"cannot write .*resume: No space left"):
        jobs.translate(["w1"], output_file=jobs.output)


def test_a_request_past_a_limit_is_refused(jobs, monkeypatch):
    line = json.dumps({"text": "w1", "constraints": ["w1"] * 201})
    with pytest.raises(UsageError, match="1 of 1 lines failed"):
        jobs.translate([line], name="in.jsonl", output_file="out.jsonl")
    assert "more than 200 phrases" in json.loads(Path("out.jsonl").read_text())["error"]
    intercept(monkeypatch, lambda *_: pytest.fail("decoding began"))
    with pytest.raises(UsageError, match="--beam is at most 10,000"):
        jobs.run(beam=10**9)


@pytest.fixture
def command(jobs):
    script = Path(sys.executable).with_name("fairseq-generate")
    return [script, *jobs.words(), "--user-dir", user_dir()]


@pytest.mark.parametrize("sink", ["a closed pipe", "/dev/full"])
def test_output_that_goes_nowhere_is_one_line(command, sink):
    with open("/dev/full", "wb") as full:
        output = full if sink == "/dev/full" else subprocess.PIPE
        with subprocess.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True) as process:
            if process.stdout:
                process.stdout.close()
            errors = process.stderr.read()
    assert process.returncode == 1
    assert errors.splitlines()[-1].startswith("error: cannot write")
    assert "Traceback" not in errors


@pytest.mark.parametrize("ending", ["the end of the input", "Ctrl-C"])
def test_a_stream_goes_on_after_a_bad_line(jobs, command, ending):
    expected = jobs.translate(["w1"])
    command += ["--input-file", "-", "--window-lines", "1", "--input-format", "jsonl"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--output-format", "jsonl"], bufsize=0, **pipes) as process:

        def answer(line):
            process.stdin.write(line + b"\n")
            return json.loads(process.stdout.readline())

        assert "not one JSON object" in answer(b"{")["error"]
        assert "not UTF-8" in answer(b"\xff")["error"]
        assert "the model takes" in answer(json.dumps({"text": "w1 " * 2000}).encode())["error"]
        assert [answer(b'{"text": "w1"}')["translation"]] == expected
        if ending == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        process.stdin.close()
        errors = process.stderr.read().decode()
    last = "interrupted" if ending == "Ctrl-C" else "error: 3 of 4 lines failed: see the log"
    assert (errors.splitlines()[-1], "Traceback" in errors) == (last, False)
    assert process.returncode


def test_ranks_with_different_inputs_are_refused(jobs, command, two_ranks):
    jobs.file("in0", ["w1", "w2"]), jobs.file("in1", ["w1", "w3"])
    start = f'exec "$@" --input-file in$RANK --output-file {jobs.output}'
    finished = two_ranks("--no-python", "bash", "-c", start, "-", *command)
    assert "error: the ranks have different jobs: see --input-file" in finished.stderr
    assert finished.returncode
    assert not jobs.output.exists()
