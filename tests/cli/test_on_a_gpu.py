"""The real commands give a CPU's results on a GPU, which is imitated if there is none."""

import sys

import pytest
import torch
from device_fixtures import HAS_GPU
from fairseq import checkpoint_utils
from fairseq.hub_utils import GeneratorHubInterface
from fairseq_cli import train
from job_runs import Jobs, in_order, lines_of
from speech_zoo import lines_of as by_key
from speech_zoo import speech_zoo
from zoo import ARCHITECTURES

import fairseq_plugin
import imitated_cuda
from fairseq_plugin.cli import user_dir
from fairseq_plugin.speech.acoustic import fast

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def on_both(run):
    return lambda *words: (run(*words), run(*words, cpu=False))


@pytest.mark.parametrize(
    ("command", "name", "flags"),
    [
        ("generate", "postnorm:prenorm", "--batch-size 6 --print-alignment"),
        ("generate", "multilingual", ""),
        ("generate", "prenorm", "--score-reference"),
        ("generate", "lstm", ""),
        ("generate", "cmlm", "--iter-decode-with-beam 3 --iter-decode-max-iter 2"),
        ("interactive", "postnorm", "--buffer-size 8 --batch-size 4"),
    ],
)
def test_text(zoo, on_both, replays, tmp_path, command, name, flags):
    words = [word for word in Jobs(zoo, tmp_path, None).words(name, flags) if word != "--cpu"]
    expected, found = on_both(command, *words, *["--input", zoo.input] * (command != "generate"))
    for letter in "HA":
        assert in_order(found, letter) == in_order(expected, letter)
    scores = [list(map(float, in_order(lines, "H", 1))) for lines in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert len(scores[0]) == 20
    assert bool(replays) == (name not in ("prenorm", "lstm", "cmlm"))


def test_the_hub_and_load(zoo, replays):
    models, cfg, task = checkpoint_utils.load_model_ensemble_and_task([zoo.path("postnorm")])
    hub, lines = GeneratorHubInterface(cfg, task, models), zoo.lines["xx"]
    expected = hub.translate(lines, max_len_b=8, avoid="w3")
    assert hub.cuda().translate(lines, max_len_b=8, avoid="w3") == expected
    assert replays
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, max_len_b=8)
    assert model.translate([{"text": line, "avoid": "w3"} for line in lines]) == expected


def test_eval_bleu(zoo, replays, tmp_path, monkeypatch, caplog):
    flags = f"""{ARCHITECTURES["postnorm"]} --optimizer sgd --lr 0.01 --max-tokens 1000 --no-save
        --max-epoch 2 --eval-bleu --eval-bleu-args {{"max_len_b":6}} --num-workers 0
        --distributed-world-size 1 --log-format simple"""
    monkeypatch.setattr(
        "sys.argv", ["train", str(zoo.data), "--save-dir", str(tmp_path), *flags.split()]
    )
    train.cli_main()
    assert caplog.text.count("| bleu ") == 2
    assert replays


@pytest.mark.parametrize("name", ["wav2vec", "large", "hubert", "seq2seq", "s2t"])
def test_speech_encoders_take_a_batch_and_hear_no_padding(
    on_both, tmp_path, tmp_path_factory, monkeypatch, name
):
    speech = speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)
    batches, padded = [], fast.FastEncoder._padded
    monkeypatch.setattr(
        fast.FastEncoder, "_padded", lambda *a: batches.append(len(a[1])) or padded(*a)
    )
    flags = ["--max-len-b", 4] * (name in ("seq2seq", "s2t"))
    expected, found = on_both("generate", speech.data(tmp_path), *speech.flags(name), *flags)
    assert by_key("H", found) == by_key("H", expected)
    assert batches == [6]


def test_two_ranks(zoo, tmp_path, capsys, two_ranks):
    jobs = Jobs(zoo, tmp_path, capsys)
    words = [word for word in jobs.words() if word != "--cpu"] + ["--user-dir", user_dir()]
    words += ["--input-file", zoo.input, "--output-file", jobs.output]
    imitation = {} if HAS_GPU else imitated_cuda.child_environment(tmp_path)
    # Only the ranks get the imitation, since starting it takes seconds.
    settings = [f"{key}={imitation[key]}" for key in ("PYTHONPATH", "IMITATED_CUDA") if imitation]
    start = ["--no-python", "env", *settings, sys.executable, "-m", "fairseq_cli.generate"]
    finished = two_ranks(*start, *words)
    assert finished.returncode == 0, finished.stderr
    assert lines_of(jobs.output) == jobs.translate(zoo.lines["xx"])
    assert "device: cuda:0" in finished.stdout + finished.stderr
    if not HAS_GPU:
        assert [each["replays"] > 0 for each in imitated_cuda.child_counts(tmp_path)] == [True] * 2
