"""Against Kaldi's own programs, which `make test-kaldi` installs."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import numpy as np
import pytest
import torch
from speech_zoo import KEYS, OUTPUTS, WIDTH, lines_of, read_archive, speech_zoo

from fairseq_plugin.speech.audio.reader import AudioReader, Clip
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices

pytestmark = pytest.mark.kaldi

ROOT = Path(__file__).parents[2]
GRAPH = shlex.join([sys.executable, str(ROOT / "scripts" / "kaldi_graph.py")])
DECODE = "decode-faster --acoustic-scale=1 graph.fst"


@pytest.fixture
def speech(tmp_path_factory, monkeypatch):
    return speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kaldi(command):
    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def symbols(table):
    names = Path("words.txt").read_text().split()[::2]
    rows = map(str.split, table.splitlines())
    return {key: [names[int(number)] for number in numbers] for key, *numbers in rows}


def logprobs(run, speech, name, wspecifier, *flags, **tables):
    flags = ("--generator", "logprobs", "--wspecifier", wspecifier, *flags)
    run("generate", speech.data(Path("data"), **tables), *speech.flags(name), *flags)


@pytest.mark.parametrize("name", ["wav2vec", "hubert"])
def test_the_bare_topology_decodes_to_the_best_path(speech, run, name):
    kaldi(f"{GRAPH} {speech.dictionary_path} .")
    lines = run("generate", speech.data(Path("data")), *speech.flags(name), "--post-process=none")
    best = {key: text.split() for key, text in lines_of("H", lines).items()}
    assert sum(map(len, best.values())) > 10
    for size in (1, 8):
        pipe = f"ark:| {DECODE} ark:- ark,t:words.int"
        logprobs(run, speech, name, pipe, "--batch-size", size)
        found = symbols(Path("words.int").read_text())
        assert {key: [each for each in found[key] if each != "</s>"] for key in found} == best


def test_nothing_else_reaches_standard_output(speech):
    Path("noisy").mkdir()
    Path("noisy/__init__.py").write_text(
        "import logging, sys, fairseq_plugin\n"
        "logging.basicConfig(stream=sys.stdout, level='INFO', force=True)\n"
        "fairseq_plugin.enable()\n"
    )
    words = [sys.executable, "-m", "fairseq_cli.generate", speech.data(Path("data"))]
    words += [*speech.flags("wav2vec"), "--user-dir", "noisy", "--cpu", "--generator", "logprobs"]
    kaldi(f"{shlex.join(map(str, words))} --wspecifier ark:- | copy-matrix ark,s,cs:- ark:copy")
    assert list(read_archive("copy")) == KEYS


@pytest.mark.parametrize(
    ("wspecifier", "rspecifier", "flags"),
    [
        ("ark,t:a", "ark:a", []),
        ("ark,scp:a,b", "scp:b", []),
        ("ark,t,scp:a,b", "scp:b", []),
        ("ark,scp:a,b", "scp:b", ["--compress"]),
    ],
)
def test_kaldi_reads_each_kind_of_table(speech, run, wspecifier, rspecifier, flags):
    logprobs(run, speech, "tdnn", wspecifier, "--raw-scores", *flags)
    kaldi(f"copy-matrix {rspecifier} ark:copy")
    found = read_archive("copy")
    assert list(found) == KEYS
    for key in KEYS:
        expected = speech.logits("tdnn", key)
        tolerance = float(expected.max() - expected.min()) / 126 if flags else 1e-5
        torch.testing.assert_close(found[key], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("values", [np.zeros((20, 3)), np.eye(20, 3), np.ones((1, 1))])
def test_flat_columns_survive_compression(values):
    Path("a").write_bytes(b"key " + kaldi_matrices.as_compressed(values))
    kaldi("copy-matrix ark:a ark:copy")
    np.testing.assert_allclose(read_archive("copy")["key"], values, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "mode"),
    [("", ",t"), *((f"--compress --compression-method={n}", "") for n in (2, 3, 5))],
)
def test_we_read_each_kind_of_matrix_as_kaldi_does(speech, flags, mode):
    kaldi(f"copy-feats {flags} scp:{speech.data(Path('data'))}/feats.scp ark,scp{mode}:a,b")
    places = dict(line.split() for line in Path("b").read_text().splitlines())
    places["part"] = places["é-1"] + "[3:9,2:4]"
    Path("b").write_text("".join(f"{key} {place}\n" for key, place in places.items()))
    kaldi("copy-feats scp:b ark:copy")
    expected = read_archive("copy")
    for key, place in places.items():
        np.testing.assert_allclose(kaldi_matrices.read(place, key), expected[key], atol=1e-5)


def assert_scores_of(speech, name, features, tolerance=1e-4):
    found, features = read_archive("scores"), read_archive(features)
    assert sorted(found) == sorted(features)
    for key, values in features.items():
        expected = speech.logits(name, values=values).log_softmax(1)
        torch.testing.assert_close(found[key], expected, atol=tolerance, rtol=0)


def test_cmvn_is_apply_cmvn(speech, run):
    data = speech.data(Path("data"), utt2spk={key: "st"[n % 2] for n, key in enumerate(KEYS)})
    speech.data(data, feats_scp={key: speech.feature_places[key] for key in KEYS})
    (data / "spk2utt").write_text(f"s {' '.join(KEYS[::2])}\nt {' '.join(KEYS[1::2])}\n")
    features = "scp:data/feats.scp"
    kaldi(f"compute-cmvn-stats --spk2utt=ark:data/spk2utt {features} ark,scp:stats,data/cmvn.scp")
    kaldi(f"compute-cmvn-stats --binary=false {features} global")
    kaldi(f"apply-cmvn --utt2spk=ark:data/utt2spk scp:data/cmvn.scp {features} ark:by_speaker")
    kaldi(f"apply-cmvn --norm-vars=true global {features} ark:globally")
    logprobs(run, speech, "tdnn", "ark:scores")
    assert_scores_of(speech, "tdnn", "by_speaker")
    logprobs(run, speech, "tdnn", "ark:scores", "--cmvn", "global", "--norm-vars")
    assert_scores_of(speech, "tdnn", "globally")


def test_segments_and_filterbanks_are_kaldis(speech, run):
    tables = {"wav_scp": {"r": speech.files["é-1"]}, "feats_scp": None}
    speech.data(Path("data"), **tables, segments={"a": "r 0.05 0.25", "b": "r 0.2 0.5"})
    kaldi("extract-segments scp:data/wav.scp data/segments ark,scp:cut,cut.scp")
    kaldi(f"compute-fbank-feats --dither=0 --num-mel-bins={WIDTH} ark:cut ark:fbank")
    kaldi(
        "compute-cmvn-stats ark:fbank ark:- | apply-cmvn --norm-vars ark:- ark:fbank ark:features"
    )
    logprobs(run, speech, "s2t", "ark:scores", **tables)
    assert_scores_of(speech, "s2t", "features", tolerance=2e-3)
    in_archive = Clip(Path("cut.scp").read_text().split()[1])
    assert (
        AudioReader(16000).read(in_archive, "a").tolist() == speech.audio["é-1"][800:4000].tolist()
    )


def test_a_language_model_mends_the_spelling(speech):
    Path("lm.arpa").write_text(
        "\\data\\\nngram 1=6\nngram 2=1\n\n\\1-grams:\n-1 </s>\n-99 <s> 0\n-1 ADD 0\n-3 BAD 0\n"
        "-1 BED 0\n-1 ZED 0\n\n\\2-grams:\n-0.01 ADD BAD\n\n\\end\\\n"
    )
    kaldi(f"{GRAPH} {speech.dictionary_path} . --arpa lm.arpa")
    with open("scores", "wb") as archive:
        for key, frames in {"alone": "BCD|", "in_context": "AD_D|BBCD|"}.items():
            columns = [0 if each == "_" else speech.dictionary.index(each) for each in frames]
            scores = (8 * torch.eye(OUTPUTS)[columns]).log_softmax(1)
            archive.write(f"{key} ".encode() + kaldi_matrices.as_binary(scores.numpy()))
    found = symbols(kaldi(f"{DECODE} ark:scores ark,t:-"))
    assert found == {"alone": ["BED"], "in_context": ["ADD", "BAD"]}


def test_the_error_rate_is_compute_wers(speech, run):
    data = speech.data(
        Path("data"), text={key: "A B " + speech.words("large", key) for key in KEYS}
    )
    lines = run("generate", data, *speech.flags("wav2vec"), "--wspecifier", "ark,t:words")
    _, rate, _, errors, _, total = kaldi("compute-wer --text ark:data/text ark:words").split()[:6]
    assert f"WER {rate} ({errors}/{total.strip(',')})" in lines[-1]


def test_the_manuals_example_prints_what_is_shown(tmp_path):
    page = (ROOT / "docs/kaldi.md").read_text().replace("<!-- needs: Kaldi -->", "")
    folder = shutil.copytree(ROOT / "tests/docs/files", tmp_path / "files")
    (folder / "scripts").symlink_to(ROOT / "scripts")
    examples = manual.examples(page)
    printed = manual.outputs(examples, folder, os.environ)[-1]
    assert manual.matches(examples[-1].shown, printed), printed
