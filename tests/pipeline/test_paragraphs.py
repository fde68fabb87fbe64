"""`--split-sentences`: a paragraph gets what its sentences get on their own."""

import json
from pathlib import Path

import numpy as np
import pytest
from published import write

import fairseq_plugin
from fairseq_plugin import UsageError, cli
from fairseq_plugin.cli import lattice
from fairseq_plugin.formats.lattices import read_lattices
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sources.paragraphs import place_phrases
from fairseq_plugin.search.hypothesis import Hypothesis

FOLDER = Path(__file__).parents[1] / "docs" / "files" / "en-de"
PAIR = {"source_lang": "en", "target_lang": "de"}
SENTENCES = ["A small dog runs on the beach.", "A man runs.", "A dog runs."]
LINE = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def model():
    with fairseq_plugin.load(FOLDER, **PAIR) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def alone(model):
    return model.translate(SENTENCES)


def test_every_call_keeps_a_paragraphs_own_gaps(model, alone):
    text = "{}\n\n  {} {}"
    lines = [text.format(*SENTENCES), SENTENCES[1], "", LINE]
    expected = [text.format(*alone), alone[1], "", " ".join(alone)]
    assert model.translate(lines) == model.translate(lines, batch_size=1) == expected
    for options in ({}, {"batch_size": 2}, {"engine": "generic"}, {"generator": "stock"}):
        futures = [model.submit(line, **options) for line in lines]
        for results in (model.stream(lines, **options), [each.result(60) for each in futures]):
            assert [each.translation for each in results] == expected


def test_the_commands_answer_a_line_with_a_line(run, alone, tmp_path):
    write(tmp_path / "in", [LINE, SENTENCES[1]] * 20)
    flags = ["--path", FOLDER, "-s", "en", "-t", "de"]
    expected = [" ".join(alone), alone[1]] * 20
    for workers in ([], ["--num-workers=2"]):
        assert run("generate", *flags, "--input-file", tmp_path / "in", *workers) == expected
    typed = run("interactive", *flags, "--input", tmp_path / "in", "--buffer-size", 40)
    assert [line.split("\t")[2] for line in typed if line.startswith("D-")] == expected


def test_a_paragraph_may_be_longer_than_the_model_takes(run, alone, tmp_path):
    write(tmp_path / "in.jsonl", [json.dumps({"text": "\n".join([LINE] * 4), "id": "x"})])
    flags = ["--path", FOLDER, "-s", "en", "-t", "de", "--input-file", tmp_path / "in.jsonl"]
    flags += ["--output-format", "jsonl", "--max-source-positions", 40]
    (record,) = map(json.loads, run("generate", *flags))
    assert (record["id"], record["translation"]) == ("x", "\n".join([" ".join(alone)] * 4))
    with pytest.raises(UsageError, match="the model takes 39"):
        run("generate", *flags, "--split-sentences", "off")


def test_scores_lists_and_alignments_cover_the_whole_line(model):
    options = {"nbest": 3, "token_scores": True, "print_alignment": "hard"}
    whole, *parts = model.generate([LINE, *SENTENCES], **options)
    assert whole.tokens == [token for each in parts for token in each.tokens]
    assert whole.score == pytest.approx(np.mean(whole.token_scores), abs=1e-4)
    for rank, hypothesis in enumerate(whole.nbest):
        assert hypothesis.translation == " ".join(each.nbest[rank].translation for each in parts)
    assert sorted(whole.nbest, key=lambda each: -each.score) == whole.nbest
    whole, *parts = model.generate([LINE, *SENTENCES], unnormalized=True)
    assert whole.score == pytest.approx(sum(each.score for each in parts), abs=1e-4)

    (hard,), (soft,) = (model.generate([LINE], print_alignment=kind) for kind in ("hard", "soft"))
    parts = model.generate(SENTENCES, print_alignment="soft")
    widths = [len(each.alignment[0]) for each in parts]
    assert np.shape(soft.alignment) == (sum(len(each.alignment) for each in parts), sum(widths))
    assert [target for _, target in hard.alignment] == list(range(len(hard.alignment)))
    (last,) = model.generate(SENTENCES[-1:], print_alignment="hard")
    before = sum(widths[:-1]) - 2  # The two earlier EOS are not counted.
    shifted = [source + before for source, _ in last.alignment]
    assert [source for source, _ in hard.alignment[-len(shifted) :]] == shifted


def test_a_required_phrase_goes_to_the_sentence_that_it_suits(model, alone):
    word = next(each for each in alone[1].split() if each not in alone[0] + alone[2])
    line = {"text": LINE, "constraints": [word]}
    assert model.translate([line]) == [" ".join(alone)]
    assert model.submit(line).result(60).translation == " ".join(alone)
    assert word not in model.translate([{"text": LINE, "avoid": [word]}])[0].split()
    (failed,) = model.generate([{"text": LINE, "constraints": ["\N{SNOWMAN}"]}])
    assert "unknown word" in failed.error


@pytest.mark.parametrize(
    ("is_ordered", "expected"), [(False, [["b"], [], ["a"]]), (True, [["a", "b"], [], []])]
)
def test_ordered_phrases_keep_their_order_across_sentences(is_ordered, expected):
    losses = {"": [0, 0, 0], "a": [2, 3, 1], "b": [1, 5, 9]}

    def decode(choices):
        scores = [np.array([-losses["".join(own)][number]]) for number, own in choices]
        return [Item(hypotheses=[Hypothesis(each, each, 0)]) for each in scores]

    assert place_phrases(["a", "b"], 3, decode, is_ordered) == expected


def test_a_prefix_starts_the_line_and_a_hidden_one_each_sentence(model, alone):
    word = alone[0].split()[1]
    for keys, rest in [({}, alone[1:]), ({"keep_target_prefix": False}, None)]:
        lines = [{"text": text, "target_prefix": word, **keys} for text in (LINE, *SENTENCES)]
        whole, first, *others = model.translate(lines)
        assert whole == " ".join([first, *(rest or others)])


def test_equal_sentences_are_sampled_apart(model):
    (line,) = model.translate(
        ["\n".join(["A dog runs."] * 4)], sampling=True, temperature=5, beam=1
    )
    assert len({*line.split("\n")}) > 1


def test_what_auto_leaves_whole(model):
    def ends(result):
        return result.tokens.count("</s>")

    def generate(model, **options):
        return model.generate([LINE], token_scores=True, max_len_b=30, **options)[0]

    assert (ends(generate(model)), ends(generate(model, split_sentences="off"))) == (3, 1)
    assert ends(model.score([LINE], [LINE], token_scores=True)[0]) == 1
    other = fairseq_plugin.load(FOLDER, remove_bpe=True, **PAIR)
    assert (ends(generate(other)), ends(generate(other, split_sentences="on"))) == (1, 3)


@pytest.mark.parametrize(
    ("names", "training_bytes", "sentences"),
    [
        (("source", "target"), (), 3),
        (("xx", "yy"), (100, 120), 3),
        (("src", "tgt"), (100, 20), 1),
        (("article", "summary"), (), 1),
        (("en", "de"), (100, 20), 3),
    ],
)
def test_auto_splits_for_any_names_but_a_summarisers(tmp_path, names, training_bytes, sentences):
    for name, language in zip(names, PAIR.values(), strict=True):
        (tmp_path / f"dict.{name}.txt").write_text((FOLDER / f"dict.{language}.txt").read_text())
    for name, size in zip(names, training_bytes, strict=False):
        (tmp_path / f"train.{'-'.join(names)}.{name}.bin").write_bytes(bytes(size))
    with fairseq_plugin.load(FOLDER, tmp_path, **dict(zip(PAIR, names, strict=True))) as model:
        for choice, expected in [("auto", sentences), ("on", 3)]:
            (result,) = model.generate([LINE], token_scores=True, split_sentences=choice)
            assert result.tokens.count("</s>") == expected


def test_each_sentences_lattice_is_drawn(run, tmp_path, monkeypatch):
    write(tmp_path / "in", [SENTENCES[1], LINE, SENTENCES[2]])
    flags = ["--path", FOLDER, "-s", "en", "-t", "de", "--input-file", tmp_path / "in"]
    run("generate", *flags, "--search-style=caffe2", "--lattice-file", tmp_path / "out")
    draw, figures = lattice.draw, []
    monkeypatch.setattr(lattice, "draw", lambda *own: figures.append(draw(*own)) or figures[0])
    words = [tmp_path / "out", "--id=1", "--steps=2", "--output", tmp_path / "beam.svg"]
    monkeypatch.setattr("sys.argv", ["fairseq-plugin", "lattice", *map(str, words)])
    cli.main()
    places = [axes.get_position() for axes in figures[0].axes]
    assert [each.y1 for each in places] == pytest.approx([1, places[0].y0, places[1].y0])
    assert places[2].y0 == pytest.approx(0)


def test_the_other_outputs_and_flags_serve_a_split_line(run, alone, tmp_path):
    write(tmp_path / "in", [LINE, f"{SENTENCES[1]} {'A dog ' * 30}runs."])
    write(tmp_path / "start", [alone[0]] * 2)
    flags = ["--path", FOLDER, "-s", "en", "-t", "de", "--max-source-positions", 40]
    flags += ["--skip-invalid-size-inputs-valid-test"]
    files = ["--input-file", tmp_path / "in", "--reference-file", tmp_path / "start"]
    files += ["--plot-attention", tmp_path / "plots"]
    assert run("generate", *flags, *files, "--prefix-size", 2) == [" ".join(alone), ""]
    run("generate", *flags, *files[:2], "--search-style=caffe2", "--lattice-file", tmp_path / "out")
    assert [each.number for each in read_lattices(str(tmp_path / "out"))] == [0, 0, 0]
    assert [each.name for each in (tmp_path / "plots").iterdir()] == ["0.png"]

    write(tmp_path / "in", [f"{LINE}\tStrand\tMann"])
    for generator in ("beam", "stock"):
        how = ["--input", tmp_path / "in", "--constraints", "ordered", "--generator", generator]
        typed = [line.split("\t") for line in run("interactive", *flags, *how)]
        assert [each[-1] for each in typed if each[0] == "D-0"] == [" ".join(alone)]
        assert sum(each[0] == "C-0" for each in typed) == 2


def test_refinement_keeps_each_sentences_history():
    files = {"bpe": "subword_nmt", "bpe_codes": FOLDER / "bpecodes", "tokenizer": "moses"}
    model = fairseq_plugin.load(FOLDER.with_name("cmlm.pt"), FOLDER, **files, **PAIR)
    whole, *parts = model.generate([LINE, *SENTENCES], retain_iter_history=True, print_step=True)
    assert whole.translation == " ".join(each.translation for each in parts)
    assert whole.history[-1] == " ".join(each.history[-1] for each in parts)
    assert whole.steps == sum(each.steps for each in parts)
