"""Text in, and ordered text out."""

import gzip
import io
import json

import pytest
import torch
from extended_zoo import ExtendedZoo
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE
from fairseq.tasks.translation import TranslationTask
from job_runs import Jobs, in_order, intercept, lines_of

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.formats.lines import LONGEST_LINE
from fairseq_plugin.pipeline.sources import collating
from fairseq_plugin.pipeline.sources.references import as_scored
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.text.subwords import Subwords


@pytest.fixture
def jobs(zoo, tmp_path, capsys):
    return Jobs(zoo, tmp_path, capsys)


@pytest.fixture
def submitted(monkeypatch):
    seen = []
    intercept(monkeypatch, lambda call, usual: seen.append(call) or usual())
    return seen


def test_the_plain_task_needs_only_dictionaries(zoo, jobs, run, tmp_path):
    for language in ("xx", "yy"):
        jobs.file(f"dict.{language}.txt", (zoo.data / "dict.txt").read_text())
    words = [tmp_path, *jobs.words()[1:], "--remove-bpe"]
    source = jobs.file("in.txt", zoo.lines["xx"][::-1])
    lines = run("generate", *words, "--input-file", source)
    assert lines == in_order(run("generate", zoo.data, *words[1:], stock=True), "D")[::-1]


@pytest.mark.parametrize("model", ["mbart", "multilingual", "pairs", "cmlm"])
def test_text_and_binarised_data_agree(zoo, jobs, model):
    log = jobs.run(model)
    records = jobs.records(zoo.lines["xx"], model, window_lines=7)
    assert [record["translation"] for record in records] == in_order(log, "D")
    if model != "cmlm":  # which sees its batch's padding
        scores = list(map(float, in_order(log, "D", 1)))
        assert [record["score"] for record in records] == pytest.approx(scores, abs=1e-4)
    assert jobs.run(model, output_file="-", window_lines=7) == in_order(log, "D")


@pytest.mark.parametrize("model", ["postnorm", "mbart", "multilingual"])
def test_references_are_scored_with_their_language_tags(zoo, jobs, model):
    expected = in_order(jobs.run(model, score_reference=True), "H", 1)
    references = jobs.file("ref", zoo.lines["yy"])
    lines = jobs.translate(zoo.lines["xx"], model, reference_file=references, score_reference=True)
    scores = [json.loads(line)["score"] for line in lines]
    assert scores == pytest.approx(list(map(float, expected)), abs=1e-4)


def test_a_prefix_comes_from_the_reference(jobs):
    references = jobs.file("ref", ["w7 w8 w9"])
    (line,) = jobs.translate(["w1"], reference_file=references, prefix_size=2)
    assert line.startswith("w7 w8")


def test_the_quick_collation_equals_fairseqs(zoo):
    class Subclass(TranslationTask):
        def build_dataset_for_inference(self, *arguments):
            return super().build_dataset_for_inference(*arguments)

    sources = [[5, 2], [6, 7, 8, 2], [9, 9, 9, 9, 2], [4, 4, 2]]
    tasks = (kind(None, zoo.dictionary, zoo.dictionary) for kind in (TranslationTask, Subclass))
    torch.testing.assert_close(*(collating.collate(task, sources) for task in tasks))


def test_files_as_they_are_saved(jobs, monkeypatch):
    first, empty, second = clean = jobs.translate("w1 w2\n\nw3 w4\n")
    assert first != second
    assert empty == ""
    untidy = "\ufeffw1\u2028w2\r\n \t\r\nw3\rw4".encode()
    jobs.translate(gzip.compress(untidy), name="in.gz", output_file=jobs.folder / "new/out.gz")
    assert gzip.decompress((jobs.folder / "new/out.gz").read_bytes()).decode().splitlines() == clean
    assert [path.name for path in (jobs.folder / "new").iterdir()] == ["out.gz"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(untidy)))
    assert jobs.run(input_file="-", window_lines=1) == clean
    assert jobs.translate("") == []


def test_an_accent_apart_from_its_letter(zoo, jobs, submitted):
    data = zoo.copy_of_data(jobs.folder)
    words = (data / "dict.xx.txt").read_text().replace("w0 ", "\u00e4 ").replace("w1 ", "o\u0308 ")
    (data / "dict.xx.txt").write_bytes(words.encode())
    jobs.translate(["a\u0308 w2", "o\u0308"], data=data)
    assert sorted(each.source for each in submitted[0].requests) == [[4, 6, 2], [5, 2]]


def test_json_lines(jobs, submitted):
    given = [{"text": "w1 w2", "id": "mine", "note": ["é"]}, {"text": "w3 w4 w5"}]
    content = [json.dumps(given[0]), "", json.dumps(given[1])]
    flags = {"nbest": 2, "token_scores": True, "print_alignment": "hard"}
    first, blank, last = jobs.records(content, name="in.jsonl", **flags)
    assert first.items() >= given[0].items()
    assert blank == {"id": 1, "translation": "", "score": None, "nbest": []}
    assert last["id"] == 2
    assert last["tokens"] == [*last["translation"].split(), "</s>"]
    assert last["score"] == pytest.approx(sum(last["token_scores"]) / len(last["tokens"]), abs=1e-5)
    assert [target for _, target in last["alignment"]] == list(range(len(last["tokens"]) - 1))
    assert last["nbest"][0].items() <= last.items()
    assert last["nbest"][1]["score"] < last["score"]
    assert [(each.name, each.record) for each in submitted[0].requests] == [
        (f"{jobs.folder / 'in.jsonl'}, line {line}", record)
        for line, record in zip((1, 3), given, strict=True)
    ]


def test_constraints_follow_tabs(jobs, submitted):
    (line,) = jobs.translate(["w1 w2\tw3 w4\tw5"], constraints="unordered")
    assert " w3 w4 " in f" {line} "
    (request,) = submitted[0].requests
    assert (request.record, request.size) == ({"constraints": ["w3 w4", "w5"]}, 3)
    with pytest.raises(UsageError, match='line 1: "avoid" needs the plugin'):
        jobs.translate(['{"text": "w1", "avoid": ["w2"]}'], name="in.jsonl", generator="stock")


def test_factors_and_errors_of_hypotheses(zoo, jobs, monkeypatch):
    tokens = zoo.dictionary.encode_line("p1@@ w2 w3").numpy()

    def answer(submission, _):
        for item in submission.requests:
            item.hypotheses = [Hypothesis(tokens, tokens, 0, factor_symbols=[["A", "B", "C"]])]
            if item.number:
                item.hypotheses, item.error, item.is_skipped = [], "no room", True

    intercept(monkeypatch, answer)
    lines = ["w1 w2", "w1"]
    assert jobs.translate(lines) == ["p1@@|A w2|B w3|C", ""]
    assert jobs.translate(lines, post_process="subword_nmt") == ["p1w2|A w3|C", ""]
    assert jobs.records(lines, post_process="subword_nmt") == [
        {"id": 0, "translation": "p1w2 w3", "score": 0, "factor1": "A C"},
        {"id": 1, "translation": "", "score": None, "error": "no room"},
    ]


def test_special_symbols_stay_text_and_replace_unknown_words(jobs, submitted):
    flags = {"unkpen": -20, "max_len_b": 2, "replace_unk": ""}
    assert jobs.translate(["</s>", "Köln", "<pad>"], **flags) == [
        f"{word} {word}" for word in ("</s>", "Köln", "<pad>")
    ]
    assert [each.source for each in submitted[0].requests] == [[3, 2]] * 3


def test_the_tokenizer_and_bpe_apply(jobs, monkeypatch, caplog):
    class Hyphens:
        def encode(self, line):
            return line.replace("-", "@@ ")

        def decode(self, line):
            return line.upper() + "\n."

    (plain,) = jobs.translate(["p1@@ w2 " * 5])
    assert "BPE is probably missing" not in caplog.text
    jobs.translate(["p1-w2 " * 5])
    assert "100% of the input's tokens are unknown" in caplog.text
    monkeypatch.setattr(TranslationTask, "build_bpe", lambda *_: Hyphens())
    assert jobs.translate(["p1-w2 " * 5]) == [plain.upper() + " ."]


def test_a_line_break_is_scored_as_it_is_written(jobs, monkeypatch):
    monkeypatch.setattr(
        Subwords, "decode", lambda *_: "a b-\nc d e"
    )  # sacreBLEU would join b and c
    keys = {"reference_file": jobs.file("ref", ["a b- c d e"]), "output_file": jobs.output}
    assert " = 100.00 " in jobs.translate(["w1"], **keys, sacrebleu=True)[-1]
    assert lines_of(jobs.output) == ["a b- c d e"]


def test_references_as_they_are_saved(jobs, monkeypatch):
    monkeypatch.setattr(Subwords, "decode", lambda *_: "\u00e4 b c d")

    def score(lines, references):
        keys = {"reference_file": jobs.file("ref", references), "output_file": jobs.output}
        return jobs.translate(lines, **keys, sacrebleu=True)[-1]

    assert " = 100.00 " in score("w1\n", "\ufeff\u00e4 b c d\r\n\r\n \n")
    assert " = 100.00 " in score("w1\n\n", "\u00e4 b c d")
    assert lines_of(jobs.output) == ["\u00e4 b c d", ""]
    assert " = 100.00 " in score("w1", "a\u0308 b c d")
    with pytest.raises(UsageError, match=r"test, line 2: .* has no reference"):
        jobs.run(reference_file=jobs.folder / "ref")


def test_sentencepiece_is_not_undone_twice(jobs, monkeypatch):
    bpe = object.__new__(SentencepieceBPE)
    bpe.encode = str
    monkeypatch.setattr(TranslationTask, "build_bpe", lambda *_: bpe)
    monkeypatch.setattr("fairseq.data.data_utils.post_process", lambda *_: "joined words")
    assert jobs.translate(["w1"], post_process="sentencepiece") == ["joined words"]


@pytest.mark.parametrize(
    ("removal", "pieces"),
    [("wordpiece", "_a b _c"), ("letter", "a b | c |"), ("_EOW", "a b_EOW c")],
)
def test_only_a_reference_in_subwords_is_joined(removal, pieces):
    plain = "snake_case or | more"
    assert as_scored([pieces, plain], Subwords(post_process=removal)) == ["ab c", plain]


def test_a_line_that_is_too_long(jobs, caplog):
    lines, limit = ["w1 w2 w3", "w1 w2 w3 w4"], {"max_source_positions": 4}
    with pytest.raises(UsageError, match=r"in\.txt, line 2: it has 4 tokens.* model takes 3"):
        jobs.translate(lines, **limit, output_file=jobs.output, window_lines=1)
    assert list(jobs.folder.iterdir()) == [jobs.input]
    whole, cut = jobs.translate(lines, **limit, truncate_input=True, max_tokens=2)
    assert cut == whole != ""
    assert jobs.translate(lines, **limit, skip_invalid_size_inputs_valid_test=True) == [whole, ""]
    assert "line 2: it has 4 tokens, and the model takes 3, so it is left empty" in caplog.text


def test_factors_of_words_are_cut_with_their_subwords(tmp_path, capsys, monkeypatch, submitted):
    (tmp_path / "zoo").mkdir()
    jobs = Jobs(ExtendedZoo(tmp_path / "zoo"), tmp_path, capsys)
    monkeypatch.setattr(Subwords, "encode", lambda _, line: line.replace("-", "@@ "))
    lines = ["p1-w2|upper|A p2-p3-w4|title|B w5|lower|C", "p1@@|upper|A w2|upper|A p2@@|title|B"]
    cut, whole = jobs.translate(lines, "source_sum", max_source_positions=4, truncate_input=True)
    assert cut == whole
    assert torch.equal(*submitted[0].sample["net_input"]["src_factors"])


def test_a_skipped_sentence_of_a_subset_keeps_its_line(zoo, jobs):
    flags = {"max_source_positions": 6, "skip_invalid_size_inputs_valid_test": True}
    log = jobs.run(**flags, output_file=jobs.output)
    lines = lines_of(jobs.output)
    assert [line == "" for line in lines] == [len(line.split()) > 5 for line in zoo.lines["xx"]]
    assert list(filter(None, lines)) == in_order(log, "D")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.txt", b"w1\nK\xf6ln\n", "in.txt, line 2: not UTF-8"),
        ("in.txt", b"w1\n" + b"w" * (LONGEST_LINE + 1), "in.txt, line 2: longer than"),
        ("in.gz", b"w1\n", "cannot read"),
        ("in.jsonl", b'{"text": "w1"}\n{"text": \n', "in.jsonl, line 2: not one JSON object"),
        ("in.jsonl", b'{"text": 1}\n', 'line 1: expected a JSON object with a string under "text"'),
        ("in.jsonl", b'{"text": "\\ud800"}\n', "line 1: a \\u escape"),
        ("in.jsonl", b"[" * 200_000, "line 1: the JSON is nested too deeply"),
    ],
    ids=range(7),
)
def test_bad_input_is_named_before_the_model_is_loaded(jobs, name, content, cause):
    with pytest.raises(UsageError) as caught:
        jobs.translate(content, name=name, path="absent.pt")
    assert cause in str(caught.value)


def test_files_and_flags_that_do_not_go_together(jobs):
    two = jobs.file("two", ["w1", "w2"])
    for lines, keys, cause in [
        (["w1"], {"reference_file": two}, "two, line 2: a reference past the end"),
        (["w1"] * 3, {"reference_file": two}, "in.txt, line 3: .* has no reference"),
        (["w1"], {"output_file": jobs.input}, "--output-file would overwrite --input-file"),
        (["w1"], {"output_file": jobs.folder}, "is a folder"),
        (["w1"], {"output_file": two / "out"}, "cannot write"),
        (["w1"], {"score_reference": True}, "--score-reference needs --reference-file"),
        (["w1"], {"resume": True}, "--resume needs --output-file"),
    ]:
        with pytest.raises(UsageError, match=cause):
            jobs.translate(lines, **keys)


def test_flags_that_text_cannot_show_get_a_warning(jobs, caplog):
    jobs.translate(["w1"], sampling=True, beam=2, nbest=2)  # sampling requires this --nbest
    assert "no effect" not in caplog.text
    jobs.translate(["w1"], nbest=2, chrf=True)
    assert "--nbest: no effect on text output" in caplog.text
    assert "--chrf: no effect without references" in caplog.text
    jobs.run(output_file="-", print_step=True)
    assert "--print-step: no effect on text output" in caplog.text
    jobs.run(window_lines=2)
    assert "--window-lines: no effect without --output-file" in caplog.text
    jobs.translate(["w1"], "postnorm", "--scoring sacrebleu")
    assert "--scoring: no effect without references" in caplog.text


def test_a_terminal_gets_a_bar_with_the_total(jobs, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    jobs.translate(["w1"] * 3)
    assert "| 3/3 [" in terminal.getvalue()


def test_attention_is_plotted(jobs):
    pytest.importorskip("matplotlib")
    jobs.translate(["w1", "", "w2 w3"], name="$^$.txt", plot_attention=jobs.folder / "plots")
    pictures = sorted((jobs.folder / "plots").iterdir())
    assert [path.name for path in pictures] == ["0.png", "2.png"]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in pictures)


def test_the_python_api(zoo, jobs):
    how = {"source_lang": "xx", "target_lang": "yy", "max_len_b": 8, "cpu": True}
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, **how, beam=2, remove_bpe=True)
    lines = ["w1", "", *zoo.lines["xx"]]
    assert model.translate(lines) == jobs.translate(lines, beam=2, post_process="subword_nmt")
    assert model.translate([]) == []
    with pytest.raises(UsageError, match="not one string"):
        model.translate("w1")
    with pytest.raises(UsageError, match="unrecognized arguments: --baem=2"):
        fairseq_plugin.load(zoo.path("postnorm"), zoo.data, baem=2)
