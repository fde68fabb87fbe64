"""A file's version changes with any edit, so nothing that is kept between calls goes stale."""

import os
from pathlib import Path

import pytest

from fairseq_plugin.formats import versions
from fairseq_plugin.formats.versions import version_of


@pytest.fixture(params=["just written", "long settled"])
def words(request, tmp_path, monkeypatch):
    if request.param == "long settled":
        monkeypatch.setattr(versions, "COARSEST_TICK", 0)
    monkeypatch.chdir(tmp_path)
    return write("words", "one")


def write(name, text):
    Path(name).write_text(text)
    os.utime(name, (1, 1))
    return name


def test_an_edit_that_leaves_the_status_as_it_was(tmp_path, monkeypatch):
    before, status = version_of(path := write(tmp_path / "words", "one")), os.stat(path)
    write(path, "two")
    monkeypatch.setattr(os, "stat", lambda *_, **how: status)
    monkeypatch.setattr("time.time_ns", lambda: status.st_ctime_ns)
    assert version_of(path) != before


def test_a_file_that_is_replaced_by_renaming(words):
    before = version_of(words)
    assert version_of(words) == before
    os.replace(write("draft", "two"), words)
    assert version_of(words) != before


def test_a_relative_path_in_another_folder(words):
    before = version_of(words)
    os.mkdir("other")
    os.chdir("other")
    assert version_of(words) is None
    assert version_of(write(words, "two")) not in (before, None)
