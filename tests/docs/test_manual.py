"""The manual's examples print what it shows, its links work, and its flags are current."""

import os
import re
import shutil
from pathlib import Path

import manual
import pytest
import warm_commands

from fairseq_plugin import cli
from scripts import flag_reference

ROOT = Path(__file__).parents[2]
FILES = Path(__file__).with_name("files")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [page for page in PAGES if manual.examples(page.read_text())]


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    with warm_commands.serving(tmp_path_factory.mktemp("bin")) as warm:
        yield warm | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.examples
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_print_what_is_shown(page, environment, tmp_path):
    examples = manual.examples(text := page.read_text())
    outputs = manual.outputs(examples, shutil.copytree(FILES, tmp_path / "files"), environment)
    wrong = [
        (example, printed)
        for example, printed in zip(examples, outputs, strict=True)
        if example.shown is not None and not manual.matches(example.shown, printed)
    ]
    if wrong and os.environ.get("REWRITE"):
        for example, printed in reversed(wrong):
            start, end = example.place
            text = text[:start] + manual.corrected(example.shown, printed) + text[end:]
        page.write_text(text)
    report = (f"{each.code}shows:\n{each.shown}prints:\n{printed}" for each, printed in wrong)
    assert not wrong, "\n".join([*report, "`make test-docs REWRITE=1` corrects the page"])


@pytest.mark.parametrize(
    ("shown", "printed", "is_right"),
    [
        ("ein hund -0.2313\n", "ein hund -0.231345 \n", True),
        ("ein hund -0.2313\n", "ein hund -0.24\n", False),
        ("ein hund\n", "ein hund rennt\n", False),
        ("ein hund\n", "log\nein hund\n", False),
        ("... | INFO | 3 lines\n...\n", "12:05:14.5 | INFO | 3 lines\na\nb\n", True),
        ("... | INFO | 3 lines\n", "12:05:14 | INFO | 4 lines\n", False),
    ],
)
def test_shown_output_is_exact_but_for_dots_and_rounding(shown, printed, is_right):
    assert manual.matches(shown, printed) == is_right


@pytest.mark.examples
def test_a_failed_command_fails_its_page(environment, tmp_path):
    examples = manual.examples("```python\nraise SystemExit(3)\n```\n")
    with pytest.raises(AssertionError, match="exited with 3"):
        manual.outputs(examples, tmp_path, environment)


def test_the_changelog_starts_with_the_version_that_the_command_prints(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["fairseq-plugin", "--version"])
    with pytest.raises(SystemExit):
        cli.main()
    newest = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0]
    assert capsys.readouterr().out == f"fairseq-plugin {newest}\n"


def test_the_lines_that_skip_dependencies_name_every_one():
    project, page = (ROOT / "pyproject.toml").read_text(), (ROOT / "docs/install.md").read_text()
    listed = "".join(re.findall(r"^(?:dependencies|text) = \[(.*?)\]$", project, re.M | re.S))
    (lines,) = (each for each in page.split("```") if "--no-deps ." in each)
    named = {word.strip('"') for word in lines.split()}
    missing = {*re.findall(r'"(.*?)"', listed)} - named
    assert missing == {"fairseq>=0.12.2,<0.13", "omegaconf"}  # These have narrower versions there.


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_list_of_flags_is_current():
    advice = "run: python scripts/flag_reference.py > docs/flags.md"
    assert (ROOT / "docs/flags.md").read_text() == flag_reference.page() + "\n", advice
