"""Scores, shards, ranks, running out of memory, and resuming."""

import io
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq.tasks.translation import TranslationTask
from job_runs import Jobs, in_order, intercept, lines_of
from sacrebleu.metrics import CHRF

from fairseq_plugin import UsageError
from fairseq_plugin.cli import merge, user_dir
from fairseq_plugin.formats.journal import Journal
from fairseq_plugin.options.fields import flag


@pytest.fixture
def jobs(zoo, tmp_path, capsys):
    return Jobs(zoo, tmp_path, capsys)


def script(name):
    return Path(sys.executable).with_name(name)


def test_scores_equal_the_sacrebleu_commands(zoo, jobs):
    lines, report = [*zoo.lines["xx"], ""] * 11, jobs.folder / "report.json"
    near = [f"{line} W1, w2." for line in jobs.translate(lines, beam=2)]
    keys = {"reference_file": jobs.file("ref", near), "output_file": jobs.output}
    log = jobs.translate(lines, **keys, sacrebleu=True, chrf=True, ter=True, report_file=report)
    words = [script("sacrebleu"), keys["reference_file"], "-i", jobs.output, "-w", "4"]
    expected = json.loads(subprocess.check_output([*words, "-m", "bleu", "chrf", "ter"]))
    assert json.loads(report.read_text())["scores"] == expected
    assert 1 < expected[0]["score"] < 99
    for line, score in zip(log[-4:-1], expected, strict=True):
        assert line.startswith(f"{score['name']}|{score['signature']} = {score['score']:.2f}")
    assert log[-1].startswith(f"Generate {jobs.input} with beam=5: BLEU = ")


def test_chrf_plus_plus_equals_sacrebleus(zoo, jobs, run):
    outputs = jobs.translate(zoo.lines["xx"])
    references, metric = [f"{line} w1, W2." for line in outputs], CHRF(word_order=2)
    expected = metric.corpus_score(outputs, [references])
    files = ("--input-file", jobs.input, "--output-file", jobs.output)
    files += ("--reference-file", jobs.file("ref", references))
    line = run("generate", *jobs.words(), *files, "--chrf-plus-plus")[-2]
    assert line == expected.format(signature=str(metric.get_signature()))
    assert line.startswith("chrF2++|nrefs:1|case:mixed|eff:yes|nc:6|nw:2|")


def test_references_may_be_in_subwords_and_may_join_a_subset(zoo, jobs):
    keys = {"post_process": "subword_nmt", "quiet": True, "sacrebleu": True}
    expected = jobs.run(**keys)
    assert expected[0].startswith("BLEU|nrefs:1|case:mixed|")
    assert jobs.run(**keys, reference_file=jobs.file("ref", zoo.lines["yy"]))[0] == expected[0]
    own = jobs.file("own", jobs.run(**keys, output_file="-"))
    assert " = 100.00 " in jobs.run(**keys, reference_file=own)[-1]


def test_both_spellings_of_sacrebleu_sign_the_figure_that_stock_gives(zoo, run):
    words = ["generate", zoo.data, "--path", zoo.path("postnorm"), "--max-len-b", 8, "--quiet"]
    last = run(*words, "--scoring", "sacrebleu", stock=True)[-1]
    for flags in (["--sacrebleu"], ["--scoring", "sacrebleu"]):
        signed, ours = run(*words, *flags)[-2:]
        assert signed.startswith("BLEU|nrefs:1|")
        assert ours == last


def test_a_report_may_go_to_standard_output(jobs):
    lines = jobs.translate(["w1"], output_file=jobs.output, report_file="-")
    assert json.loads("".join(lines))["sentences"] == 1
    with pytest.raises(UsageError, match="cannot share standard output"):
        jobs.translate(["w1"], report_file="/dev/stdout")


@pytest.mark.parametrize("from_text", [True, False])
def test_shards_are_merged_in_order(zoo, jobs, from_text):
    keys = {"input_file": zoo.input if from_text else None, "window_lines": 3}
    paths = [str(jobs.folder / name) for name in ("a", "b.gz", "c")]
    for shard, path in enumerate(paths):
        jobs.run(**keys, num_shards=3, shard_id=shard, output_file=path, resume=True)
    assert len(lines_of(Path(paths[2]))) == 6
    every_file = sorted(jobs.folder.iterdir(), reverse=True)
    subprocess.run([script("fairseq-plugin"), "merge", *every_file, "-o", jobs.output], check=True)
    assert lines_of(jobs.output) == jobs.run(**keys, output_file="-")


def test_merge_refuses_what_is_not_one_whole_job(zoo, jobs):
    a, b, other = (str(jobs.folder / name) for name in ("a", "b", "other"))
    keys = {"input_file": zoo.input, "num_shards": 2}
    jobs.run(**keys, output_file=a)
    jobs.run(**keys, shard_id=1, output_file=b, batch_size=2)
    jobs.run(**keys, shard_id=1, output_file=other, beam=2)
    with pytest.raises(UsageError, match="holds shard 0"):
        jobs.run(**keys, shard_id=1, output_file=a)
    Path(b).write_text("w1\n")
    for paths, cause in [
        ([a], "shard 1 is missing"),
        ([a, b, a], "shard 0 is repeated"),
        ([a, other], "different jobs: see --beam$"),
        ([a, b], "has 1 lines, and shard 1 wrote 10"),
        ([a, str(zoo.input)], "is not a finished shard"),
    ]:
        with pytest.raises(UsageError, match=cause):
            merge.run(Namespace(shards=paths, output_file=str(jobs.output)))
    assert not jobs.output.exists()


def test_a_batch_that_runs_out_of_memory_is_split(jobs, monkeypatch):
    expected, step, room = jobs.run(prefix_size=2), TranslationTask.inference_step, 3

    def with_little_memory(task, generator, models, sample, **more):
        assert sample["names"] == [f"sentence {number}" for number in sample["id"].tolist()]
        assert len(sample["records"]) == sample["nsentences"] == len(sample["id"])
        if len(sample["id"]) > room:
            torch.empty(2**60, dtype=torch.uint8)
        return step(task, generator, models, sample, **more)

    monkeypatch.setattr(TranslationTask, "inference_step", with_little_memory)
    found = jobs.run(prefix_size=2)
    assert (in_order(found, "D"), found[-1]) == (in_order(expected, "D"), expected[-1])
    room = 0
    with pytest.raises(UsageError, match=r"sentence \d+: out of memory, even in a batch of its"):
        jobs.run()


def interrupt(jobs, monkeypatch, batches, **keys):
    calls = iter(range(batches))

    def translate_some(_, usual):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return usual()

    with monkeypatch.context() as patch:
        intercept(patch, translate_some)
        with pytest.raises(KeyboardInterrupt):
            jobs.run(**keys)


@pytest.mark.parametrize("generator", ["beam", "stock"])
def test_resuming_from_a_journal_cut_anywhere(jobs, monkeypatch, caplog, generator):
    keys = {"output_file": jobs.output, "output_format": "jsonl", "window_lines": 4, "chrf": True}
    keys |= {"sampling": True, "beam": 1, "generator": generator}
    log, expected = jobs.run(**keys), jobs.output.read_bytes()
    assert list(jobs.folder.iterdir()) == [jobs.output]
    jobs.output.unlink()
    interrupt(jobs, monkeypatch, 3, **keys)
    assert not jobs.output.exists()
    assert lines_of(jobs.folder / "out.txt.partial") == expected.decode().splitlines()[:12]
    journal = jobs.folder / "out.txt.resume"
    whole = journal.read_bytes()
    damaged = whole[:-50] + b"\0" + whole[-49:]
    cut = random.Random(generator).randrange(len(whole))
    for content in (whole, damaged if generator == "beam" else whole[:-1], whole[:cut]):
        journal.write_bytes(content)
        assert jobs.run(**keys, resume=True) == log
        assert jobs.output.read_bytes() == expected
        jobs.output.unlink()
    assert "resuming after 12 of 20 lines" in caplog.text
    assert caplog.text.count("Translated 20 sentences") == 4


def test_resuming_a_finished_run_decodes_nothing(zoo, jobs, monkeypatch):
    monkeypatch.chdir(jobs.folder)
    output, report = Path("yy"), Path("report")  # the first is also the value of --target-lang
    keys = {"input_file": zoo.input, "reference_file": jobs.file("ref", zoo.lines["yy"])}
    keys |= {"output_file": output, "report_file": report, "sacrebleu": True, "resume": True}

    def results():
        log = jobs.run(**keys, window_lines=8)
        return log, report.read_text(), output.read_text(), output.stat().st_ino

    first = results()
    intercept(monkeypatch, lambda *_: pytest.fail("decoding began"))
    assert results() == first
    assert not Path("yy.partial").exists()
    output.write_text("corrected by hand")
    assert results() == (*first[:2], "corrected by hand", first[3])
    output.unlink()
    assert results()[:3] == first[:3]


def test_a_repeated_command_goes_on_with_any_batch_size(zoo, jobs, run, monkeypatch, caplog):
    keys = {"input_file": zoo.input, "output_file": jobs.output}
    expected = jobs.run(input_file=zoo.input)
    interrupt(jobs, monkeypatch, 1, **keys, window_lines=7)
    files = ("--input-file", zoo.input, "--output-file", jobs.output)
    run("generate", *jobs.words(), *files, "--batch-size", 2, "--window-lines", 5, "--chrf")
    assert "resuming after 7 of 20 lines" in caplog.text
    assert lines_of(jobs.output) == expected
    assert list(jobs.folder.iterdir()) == [jobs.output]


def test_a_finished_job_is_replaced_by_a_command_without_resume(zoo, jobs):
    keys = {"input_file": zoo.input, "output_file": jobs.output}
    jobs.run(**keys, resume=True)
    jobs.run(**keys, beam=1)
    assert lines_of(jobs.output) == jobs.run(input_file=zoo.input, beam=1)
    assert list(jobs.folder.iterdir()) == [jobs.output]


def test_a_run_on_a_pipe_is_kept_and_never_taken_for_another(zoo, jobs, monkeypatch):
    keys = {"input_file": "-", "output_file": jobs.output, "window_lines": 4}
    monkeypatch.setattr("sys.stdin", io.StringIO(zoo.input.read_text()))
    interrupt(jobs, monkeypatch, 1, **keys)
    monkeypatch.setattr("sys.stdin", io.StringIO("w1\n" * 20))
    with pytest.raises(UsageError, match=r"--input-file is a stream, .* Its work is kept"):
        jobs.run(**keys)
    assert len(lines_of(jobs.folder / "out.txt.partial")) == 4


def test_side_files_are_private_and_the_output_is_as_any_new_file(zoo, jobs, monkeypatch):
    keys = {"reference_file": jobs.file("ref", zoo.lines["yy"]), "output_file": jobs.output}
    interrupt(jobs, monkeypatch, 1, **keys, window_lines=4)
    modes = {path.name: path.stat().st_mode & 0o777 for path in jobs.folder.glob("out*")}
    assert modes == {"out.txt.partial": 0o600, "out.txt.resume": 0o600}
    jobs.run(**keys)
    assert jobs.output.stat().st_mode == keys["reference_file"].stat().st_mode


@pytest.mark.parametrize("earlier", ["none", "killed", "finished"])
def test_a_refused_command_changes_nothing_on_disk(zoo, jobs, run, monkeypatch, earlier):
    folder = jobs.folder / "results"
    keys = {"input_file": zoo.input, "output_file": folder / "out", "window_lines": 4}
    keys |= {"results_path": folder / "logs", "lattice_file": folder / "lattices/all"}
    keys |= {"search_style": "caffe2", "report_file": folder / "report"}
    if earlier == "killed":
        interrupt(jobs, monkeypatch, 1, **keys)
    elif earlier == "finished":
        jobs.run(**keys, resume=True)
    words = [word for key, value in keys.items() for word in (flag(key), value)]
    overlong = jobs.file("long", ["w1", "w1 " * 2000])

    def on_disk():
        return {path: path.is_file() and path.read_bytes() for path in jobs.folder.rglob("*")}

    before = on_disk()
    for bad, cause in [
        (["--input-file", overlong], "line 2"),
        *[(["--beam", 2], "--beam")] * (earlier == "killed"),
        (["--path", "missing.pt"], "missing.pt"),
        (["--lattice-file", overlong / "x", "--plot-attention", folder / "plots"], "plot|write"),
    ]:
        with pytest.raises(UsageError, match=cause):
            run("generate", *jobs.words(), *words, *bad)
        assert on_disk() == before


def test_another_job_is_refused_and_the_old_work_is_kept(zoo, jobs, monkeypatch):
    data, model = zoo.copy_of_data(jobs.folder), jobs.folder / "lr=1, b.pt"
    shutil.copy(zoo.path("postnorm"), model)
    words = jobs.file("words", "w1 w2\n")
    keys = {"input_file": jobs.file("in.txt", zoo.lines["xx"]), "output_file": jobs.output}
    keys |= {"path": f"{model}:{model}", "data": data, "replace_unk": words, "window_lines": 4}
    interrupt(jobs, monkeypatch, 1, **keys)
    journal = jobs.folder / "out.txt.resume"
    saved = journal.read_bytes()

    def refusal(**changes):
        with pytest.raises(UsageError) as caught:
            jobs.run(**keys | changes)
        return str(caught.value)

    assert "changed: --seed, --lenpen." in refusal(lenpen=2, max_tokens=99, seed=4, resume=True)
    assert f"to start afresh, delete {journal} and {jobs.output}.partial" in refusal(lenpen=2)
    jobs.file("in.txt", [*zoo.lines["xx"][:-1], "w1 w1"])
    words.write_text("w1 w3\n")
    shutil.copy(zoo.path("prenorm"), model)
    (data / "dict.xx.txt").write_text((data / "dict.txt").read_text().replace(" 1", " 2"))
    message = refusal()
    for name in ("--input-file", "--replace-unk", "--path", "dict.xx.txt"):
        assert name in message
    assert journal.read_bytes() == saved
    journal.write_bytes(saved.replace(b'"version": 3', b'"version": 4'))
    assert "has format version 4" in refusal()
    with Journal(journal).file:
        assert "another run is writing" in refusal()


@pytest.fixture
def real_job(zoo, jobs):
    """The flags of a job with many windows, and what an unbroken run writes and scores."""
    source, references = (jobs.file(side, zoo.lines[side] * 10) for side in ("xx", "yy"))
    keys = {"input_file": source, "reference_file": references, "window_lines": 2}
    score = jobs.run(**keys, output_file=jobs.folder / "unbroken", sacrebleu=True)[-1]
    flags = ["--input-file", source, "--reference-file", references, "--window-lines", "2"]
    flags += ["--output-file", jobs.output, "--sacrebleu", "--user-dir", user_dir()]
    return [*jobs.words(), *flags], (jobs.folder / "unbroken").read_bytes(), score


def test_kills_at_random_moments(jobs, run, real_job, caplog):
    flags, expected, score = real_job
    chance, partial = random.Random(1), jobs.folder / "out.txt.partial"
    for share in sorted(chance.uniform(0.05, 0.5) for _ in range(2)):
        partial.unlink(missing_ok=True)
        with subprocess.Popen([script("fairseq-generate"), *flags]) as process:
            while not (partial.exists() and partial.stat().st_size > share * len(expected)):
                assert process.poll() is None
                time.sleep(chance.uniform(0, 0.01))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert run("generate", *flags)[-1] == score
    assert jobs.output.read_bytes() == expected
    assert "resuming after" in caplog.text


def test_two_ranks_give_one_output_and_one_score(jobs, real_job, two_ranks):
    flags, expected, score = real_job
    finished = two_ranks("-m", "fairseq_cli.generate", *flags)
    assert finished.returncode == 0, finished.stderr
    assert jobs.output.read_bytes() == expected
    assert [line for line in finished.stdout.splitlines() if line.startswith("Gen")] == [score]
    assert (finished.stdout + finished.stderr).count("Translated 200 sentences") == 1
