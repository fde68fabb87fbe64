"""No output is cut, emptied or changed without a sign, through the real command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from job_runs import Jobs, lines_of

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.text.subwords import Subwords


@pytest.fixture
def jobs(zoo, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Jobs(zoo, tmp_path, capsys)


@pytest.fixture
def generate(zoo, jobs, run):
    """Runs the command with no length limit of its own, from records to `out.jsonl`."""

    def run_on(records, *flags):
        files = ("--input-file", jobs.file("in.jsonl", list(map(json.dumps, records))))
        files += ("--output-file", "out.jsonl", "--report-file", "report")
        run("generate", zoo.data, "--path", zoo.path("postnorm"), *files, *flags)
        return written()

    return run_on


def written(name="out.jsonl"):
    return list(map(json.loads, lines_of(Path(name))))


def lengths(records):
    return [(len(each["tokens"]) - 1, each.get("finish_reason")) for each in records]


def never_ending(*sizes):
    return [{"text": "w1 " * size} for size in sizes]


# With EOS banned, an output ends only at its limit.
NEVER_ENDS = ("--beam", 1, "--token-scores", "--word-rewards", "rewards")


@pytest.fixture
def rewards(jobs):
    jobs.file("rewards", ["</s> -inf"])


def test_unlike_in_fairseq_the_limit_grows_with_the_source(generate, rewards, caplog):
    found = generate(never_ending(5, 99, 400), *NEVER_ENDS)
    assert lengths(found) == [(200, "length"), (300, "length"), (1023, "length")]
    assert "3 of 3 lines met the length limit" in caplog.text
    assert json.loads(Path("report").read_text())["cut"] == 3


@pytest.mark.parametrize("limit", [7, 200])
def test_a_limit_that_is_given_holds(generate, rewards, limit):
    found = generate(never_ending(99), *NEVER_ENDS, "--max-len-b", limit)
    assert lengths(found) == [(limit, "length")]


def test_stock_keeps_its_limit_and_only_a_cut_output_is_marked(generate):
    flags = ("--beam", 1, "--token-scores", "--generator", "stock")
    assert lengths(generate(never_ending(99), *flags, "--min-len", 200)) == [(200, "length")]
    Path("rewards").write_text("</s> 100")
    assert lengths(generate(never_ending(5), *NEVER_ENDS)) == [(1, None)]


def test_hydra_keeps_a_limit_that_equals_the_default(zoo, jobs, rewards):
    keys = [f"task.data={zoo.data}", f"common_eval.path={zoo.path('postnorm')}", "common.cpu=true"]
    settings = (
        f"beam=1 token_scores=true word_rewards=rewards max_len_b=200 input_file={jobs.input}"
    )
    keys += [f"generation.{each}" for each in [*settings.split(), "output_file=out.jsonl"]]
    jobs.file("in.txt", ["w1 " * 99])
    subprocess.run([Path(sys.executable).with_name("fairseq-hydra-generate"), *keys], check=True)
    assert lengths(written()) == [(200, "length")]


def test_a_failed_line_fails_the_run_after_the_rest_is_written(zoo, generate):
    records = [{"text": "w1"}, {"text": "w1", "constraints": ["\u2603"]}, {"text": "w2"}]
    for _ in range(2):  # The second run only reads the journal.
        with pytest.raises(UsageError, match="1 of 3 lines failed"):
            generate(records, "--max-len-b", 8, "--resume")
    found = [(bool(each["translation"]), "error" in each) for each in written()]
    assert found == [(True, False), (False, True), (True, False)]
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, cpu=True, max_len_b=8)
    with model, pytest.raises(UsageError, match=r"sentence 1: .*unknown word"):
        model.translate(records)


def test_no_key_of_the_input_is_lost_or_taken_for_ours(generate):
    theirs = {"error": "a", "translation": "b", "input_translation": "c", "score": 4}
    plain, found = generate([{"text": "w1"}, {"text": "w1", **theirs}], "--max-len-b", 8)
    kept = {"input_error": "a", "input_input_translation": "b", "input_translation": "c"}
    assert found == plain | kept | {"id": 1, "input_score": 4}


@pytest.mark.parametrize("key", ["constraint", "Constraints", "contraints"])
def test_a_key_that_nearly_is_ours_is_named(generate, key):
    with pytest.raises(UsageError, match=f'line 2: "{key}" .* did you mean "constraints"'):
        generate([{"text": "w1", "constraint_id": 7}, {"text": "w1", key: ["w2"]}])
    assert not Path("out.jsonl").exists()


def test_every_finished_file_keeps_its_corrections(generate):
    flags = ("--search-style", "caffe2", "--lattice-file", "lattices", "--max-len-b", 8, "--resume")
    generate([{"text": "w1"}], *flags)
    Path("lattices").write_text("corrected")
    generate([{"text": "w1"}], *flags)
    assert Path("lattices").read_text() == "corrected"


def test_a_repeated_key_is_refused(jobs):
    with pytest.raises(UsageError, match="line 1: the key 'avoid' is repeated"):
        jobs.translate(['{"text": "w1", "avoid": "w2", "avoid": "w3"}'], input_format="jsonl")


def test_scoring_returns_the_text_as_it_was_given(jobs, generate):
    reference = "w1 \u2603  p0@@ w2"
    flags = ("--score-reference", "--reference-file", jobs.file("ref", [reference]))
    (found,) = generate([{"text": "w1"}], *flags)
    assert (found["translation"], found["score"] < 0) == (reference, True)


@pytest.mark.parametrize("key", ["text", "constraints", "source_prefix"])
def test_an_endless_word_never_reaches_a_tokenizer(generate, monkeypatch, key):
    def encode(_, line):
        assert len(line) < 100
        return line

    monkeypatch.setattr(Subwords, "encode", encode)
    monkeypatch.setattr(Subwords, "encode_target", encode)
    with pytest.raises(UsageError, match="line 1: a word is longer than 5,000 characters"):
        generate([{"text": "w1", key: "abcdefghij" * 10**5}], "--tokenizer", "space")


def test_json_lines_under_another_name_are_not_translated_as_text(jobs):
    with pytest.raises(UsageError, match="looks like JSON Lines"):
        jobs.translate(['{"text": "w1"}'], output_file="out")
    assert [path.name for path in jobs.folder.iterdir()] == ["in.txt"]
    assert len(jobs.translate(['{"text": "w1"}'], input_format="text")) == 1


def test_replacements_in_nfd_apply(jobs):
    words = jobs.file("words", ["Ko\u0308ln Colo\u0301n"])
    assert jobs.translate(["K\xf6ln"], unkpen=-20, max_len_b=1, replace_unk=words) == ["Col\xf3n"]
