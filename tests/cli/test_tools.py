"""The `lexicon` and `lattice` commands."""

import math
import random
import sys

import pytest

from fairseq_plugin import cli
from fairseq_plugin.cli import lattice, lexicon
from fairseq_plugin.formats.lattices import lattice_line, read_lattices
from fairseq_plugin.formats.lexicons import read_lexicon


@pytest.fixture
def command(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, **files):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        monkeypatch.setattr(sys, "argv", ["fairseq-plugin", *line.split()])
        cli.main()

    return run


def test_links_count_for_more_than_their_neighbours():
    counts = lexicon.count_links([("a b", "x y z", "0-0 1-2", "0-0")])
    assert counts == {"a": {"x": 20, "y": 1}, "b": {"z": 10, "y": 1}}
    source, target, score = next(lexicon.lexicon_lines(counts)).split("\t")
    assert (source, target, float(score)) == ("a", "x", pytest.approx(math.log(20 / 21)))


def test_a_lexicon_finds_each_translation_and_reports_what_it_skips(command, capsys):
    pytest.importorskip("eflomal")
    draw = random.Random(0)
    rows = [draw.sample(range(12), 4) for _ in range(300)]
    sources = ["\ufeff", "alone", "S1 " * 1024, *(" ".join(f"S{n}" for n in row) for row in rows)]
    targets = ["", "", "T2", *("\t".join(f"T{n}" for n in reversed(row)) for row in rows)]
    command("lexicon s t --output out.gz", s="\r\n".join(sources), t="\n".join(targets) + "\n\n")
    assert read_lexicon("out.gz", 1).translations == {f"S{n}": [f"T{n}"] for n in range(12)}
    assert capsys.readouterr().err.splitlines()[:3] == [
        "pairs skipped for an empty side: 1, the first on line 2",
        "pairs skipped for over 1,023 tokens: 1, the first on line 3",
        "aligning 300 sentence pairs",
    ]


@pytest.mark.parametrize(
    ("line", "target", "message"),
    [
        ("s t --output out", "x\ny\nz\n", "s has 2 lines, but t has 3"),
        ("s t --output out", "\n\n", "no sentence pair"),
        ("s missing --output out", "", "cannot read missing"),
        ("s t --output ./t", "x\ny\n", "would overwrite the corpus"),
    ],
)
def test_a_bad_corpus_leaves_the_old_lexicon(command, tmp_path, line, target, message):
    pytest.importorskip("eflomal")
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        command(f"lexicon {line}", s="a\nb\n", t=target, out="old")
    assert (tmp_path / "out").read_text() == "old"


TOKENS = [["</s>", "</s>"], ["a", r"$\nonsense$"], ["</s>", "c"], ["d", "unused"]]
SCORES = [[0, -math.inf], [-0.1, -0.2], [-0.3, -0.4], [-0.5, -math.inf]]
BEAM = lattice_line(7, ["$x^$"], TOKENS, [[0, 0], [0, 0], [1, 0], [1, 0]], SCORES, None)


def test_a_picture_has_tokens_as_plain_text_and_marks_the_best_path(command, tmp_path):
    pytest.importorskip("matplotlib")
    command("lattice beam --id 7 --output beam.png", beam=BEAM)
    assert (tmp_path / "beam.png").read_bytes().startswith(b"\x89PNG")
    [beam] = read_lattices("beam")
    [axes] = lattice.draw([beam]).axes
    texts = {text.get_text() for text in axes.texts}
    assert {"source  $x^$", r"best    $\nonsense$ </s>", "d", "-0.50"} <= texts
    assert "unused" not in texts
    marked = [line.get_ydata() for line in axes.lines if line.get_color() == lattice.BEST]
    assert [(y[0], y[-1]) for y in marked] == [(0, lattice.ROW_HEIGHT), (lattice.ROW_HEIGHT, 0)]
    assert len(axes.lines) == 5
    assert len(lattice.draw([beam], steps=1).axes[0].lines) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("beam --id 8 --output x.png", "no sentence with the id 8"),
        ("beam --id 7 --output x.txt", "must end in .png"),
        ("beam --id 7 --output x.png --steps 0", "at least 1"),
        ("missing --output x.png", "cannot read missing"),
    ],
)
def test_a_picture_that_cannot_be_drawn_gets_one_line(command, line, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        command(f"lattice {line}", beam=BEAM)
