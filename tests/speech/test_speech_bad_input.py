"""Bad audio, tables and flags end in one line, and leave no archive behind."""

import copy
import signal
import sys

import numpy as np
import pytest
import soundfile
import torch
from speech_zoo import KEYS, WIDTH, lines_of, read_archive, speech_zoo

from fairseq_plugin.errors import UsageError
from fairseq_plugin.pipeline.writers.kaldi import KaldiWriter
from fairseq_plugin.speech.audio.reader import AudioReader, Clip
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices
from fairseq_plugin.speech.kaldi.data_folders import DataFolder
from fairseq_plugin.speech.kaldi.tables import Wspecifier, open_table


@pytest.fixture
def speech(tmp_path_factory, monkeypatch):
    return speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)


@pytest.fixture
def fails(speech, run, tmp_path):
    """Runs logprobs over an earlier archive, which has to survive."""

    def run_and_fail(message, names, *flags, **tables):
        (out := tmp_path / "out").mkdir(exist_ok=True)
        (out / "a.ark").write_text("earlier")
        table = ("--generator", "logprobs", "--wspecifier", f"ark,scp:{out}/a.ark,{out}/a.scp")
        data = speech.data(tmp_path / "data", **tables)
        with pytest.raises(UsageError, match=message):
            run("generate", data, *speech.flags(names), *table, "--batch-size", 1, *flags)
        assert {path.name: path.read_text() for path in out.iterdir()} == {"a.ark": "earlier"}

    return run_and_fail


def cut_short(path, kind):
    soundfile.write(path, np.random.default_rng(0).uniform(-1, 1, 20000), 16000, format=kind)
    path.write_bytes(path.read_bytes()[:25000])


BAD_AUDIO = {
    "No such file": lambda path: None,
    "is of a kind that libsndfile cannot read": lambda path: path.write_text("words"),
    "ends before its header says": lambda path: cut_short(path, "WAV"),
    "is damaged": lambda path: cut_short(path, "FLAC"),
    "8000 Hz, but the model needs 16000": lambda path: soundfile.write(path, np.zeros(900), 8000),
    "has 2 channels": lambda path: soundfile.write(path, np.zeros((900, 2)), 16000),
    "399 samples, and the model needs 400": lambda path: soundfile.write(path, [0.0] * 399, 16000),
    "NaN": lambda path: soundfile.write(path, np.full(900, np.nan), 16000, "FLOAT"),
}


@pytest.mark.parametrize("message", BAD_AUDIO)
def test_bad_audio_names_the_utterance(speech, fails, tmp_path, message):
    BAD_AUDIO[message](tmp_path / "bad.wav")
    recordings = {**speech.files, "zz": tmp_path / "bad.wav"}
    fails(f"^utterance zz.*{message}", "wav2vec", wav_scp=recordings)


def test_short_clips_can_be_left_out(speech, run, tmp_path, caplog):
    data = speech.data(tmp_path, segments={"long": "c-1 0 0.1", "short": "c-1 0 0.01"})
    lines = run("generate", data, *speech.flags("wav2vec"), "--skip-invalid-size-inputs-valid-test")
    assert list(lines_of("H", lines)) == ["long"]
    assert "utterance short is too short" in caplog.text


def test_a_segment_past_its_recording_can_be_left_out(speech, run, tmp_path, caplog):
    segments = {"in": "c-1 0 0.1", "past": "c-1 0.1 0.7", "piped": "pipe 0.2 0.3"}
    recordings = {**speech.files, "pipe": f"cat {speech.files['c-1']} |"}
    data = speech.data(tmp_path, wav_scp=recordings, segments=segments)
    command = ("generate", data, *speech.flags("wav2vec"), "--allow-pipes")
    with pytest.raises(UsageError, match=r"^utterance past.*ends at 0\.12 s.*--skip-invalid"):
        run(*command)
    assert list(lines_of("H", run(*command, "--skip-invalid-size-inputs-valid-test"))) == ["in"]
    assert caplog.text.count("before the segment does; it is left out") == 2


@pytest.mark.parametrize(
    ("recordings", "segments", "message"),
    [
        ("a x.wav\n\na y.wav", None, "line 3: the key a is repeated"),
        ("a", None, "line 1: a has nothing after it"),
        ("a x.wav\rb y.wav", None, "a lone CR"),
        ("a\x1b x.wav", None, "control character"),
        ("a cat x.wav |", None, "a is a command, which only --allow-pipes runs"),
        ("a x.wav", "u b 0 1", "u is in the recording b, which wav.scp lacks"),
        ("a x.wav", "u a 0,5 1,5", "u needs a recording, a start and an end"),
        ("a x.wav", "u a 2 1", "u cannot run from 2 s to 1 s"),
        ("a x.wav", "u a 0 nan", "u cannot run"),
    ],
)
def test_bad_tables(tmp_path, recordings, segments, message):
    (tmp_path / "wav.scp").write_text(recordings)
    if segments:
        (tmp_path / "segments").write_text(segments)
    with pytest.raises(UsageError, match=message):
        DataFolder(str(tmp_path), allow_pipes=False).clips()


def test_bad_clips(speech, monkeypatch):
    reader = AudioReader(16000)
    with pytest.raises(UsageError, match=r"^u: .* exited with 3: sorry"):
        reader.read(Clip("echo sorry >&2; exit 3 |", is_command=True), "u")
    with pytest.raises(UsageError, match=r"ends at 0.12 s, before the segment does"):
        reader.read(Clip(str(speech.files["c-1"]), end=0.7), "u")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(UsageError, match=r"fairseq-plugin\[speech\]"):
        AudioReader(16000)


@pytest.mark.parametrize("encode", ["as_binary", "as_compressed", "as_text"])
def test_a_matrix_that_is_cut_anywhere_is_refused(tmp_path, encode):
    whole = getattr(kaldi_matrices, encode)(np.arange(18.0).reshape(9, 2)).rstrip(b"\n")
    for size in range(len(whole)):
        (tmp_path / "m").write_bytes(whole[:size])
        with pytest.raises(UsageError, match=r"^u: .* is damaged"):
            kaldi_matrices.read(str(tmp_path / "m"), "u")


def test_bad_features_name_the_utterance(speech, fails, tmp_path):
    (tmp_path / "narrow").write_text("[ 1 2\n 3 4 ]")
    table = {**speech.feature_places, "zz": tmp_path / "narrow"}
    fails("utterance zz has 2 features a frame, but the model has 23", "s2t", feats_scp=table)
    fails("utterance zz: the model fails on its 2 x 2", "tdnn", "--batch-size", 8, feats_scp=table)
    fails("utterance B-1 is not in utt2spk", "tdnn", cmvn_scp={"s": "x"}, utt2spk={"c-1": "s"})
    fails("has no statistics of 23 features", "tdnn", "--cmvn", tmp_path / "narrow")


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("headless", "", "has a decoder and no CTC head"),
        ("wav2vec:tdnn", "", "waveforms and models of features"),
        ("s2t:tdnn", "", "differ in frame rate"),
        ("wav2vec", "--sample-rate 8000", "the checkpoints need 16000 Hz"),
        ("wav2vec", "--dictionary= --num-targets 9", "has 10 outputs, but --num-targets is 9"),
        ("tdnn", "--dictionary= --num-targets 9", "gives 10 numbers a frame"),
        ("wav2vec", "--dictionary=", "stores no dictionary.*--num-targets 10"),
        ("wav2vec", "--state-prior model", "stores no prior"),
        ("tdnn", "--engine fast", "its encoder is a ConvolutionEncoder"),
        ("tdnn", "--quantize int8", "needs a model on the fast engine"),
        ("tdnn", "--chunk-left-context 2", "needs --chunk-width"),
        ("tdnn", "--generator ctc --raw-scores", "needs --generator logprobs"),
        ("s2t", "--generator beam --chunk-width 5", "needs frame scores"),
        ("wav2vec", "--generator beam", "no decoder to search"),
        ("seq2seq:wav2vec", "--generator auto", "no decoder to search"),
        ("tdnn", "--prefix-size 1", "is for text"),
        ("tdnn", "--input-file lines.txt", "--input-file is for text"),
        ("tdnn", "--resume --output-file lines.txt", "is for text"),
        ("tdnn", "--compress --wspecifier ark,t:-", "needs a binary archive"),
    ],
)
def test_refusals(fails, names, flags, message):
    fails(message, names, *flags.split())


def test_no_input_is_overwritten(speech, fails, tmp_path):
    for path in (tmp_path / "data/text", speech.path("tdnn"), speech.dictionary_path):
        fails("would overwrite", "tdnn", "--wspecifier", f"ark:{path}", text={"c-1": "A"})


def test_no_recording_or_archive_is_overwritten(speech, run, tmp_path):
    clip, archive, stats = tmp_path / "my clip.wav", tmp_path / "feats.ark", tmp_path / "stats"
    soundfile.write(clip, speech.audio["c-1"], 16000)
    archive.write_bytes(b"a " + kaldi_matrices.as_binary(speech.features["c-1"].numpy()))
    stats.write_bytes(kaldi_matrices.as_binary(np.ones((2, WIDTH + 1))))
    (link := tmp_path / "link").symlink_to(clip)
    before = [path.read_bytes() for path in (clip, archive, stats)]
    cases = [
        (clip, "wav2vec", {"wav_scp": {"a": clip}}),
        (link, "wav2vec", {"wav_scp": {"a": f"{clip}:0"}}),
        (clip, "wav2vec", {"wav_scp": {"a": f"cat <'{clip}'|"}}),
        (archive, "tdnn", {"feats_scp": {"a": f"{archive}:2[0:9]"}}),
        (stats, "tdnn", {"feats_scp": {"a": f"{archive}:2"}, "cmvn_scp": {"a": f"{stats}:0"}}),
    ]
    for target, name, tables in cases:
        flags = (*speech.flags(name), "--allow-pipes", "--wspecifier", f"ark:{target}")
        with pytest.raises(UsageError, match="--wspecifier would overwrite"):
            run("generate", speech.data(tmp_path / "data", **tables), *flags)
    for data, flag in ((clip, "--output-file"), (tmp_path, "--report-file")):
        with pytest.raises(UsageError, match=f"{flag} would overwrite"):
            run("generate", data, *speech.flags("wav2vec"), flag, link)
    assert [path.read_bytes() for path in (clip, archive, stats)] == before


@pytest.mark.parametrize(("words", "is_text"), [("t", True), ("t,b", False), ("b,t", True)])
def test_the_last_of_a_wspecifiers_forms_wins(words, is_text):
    assert Wspecifier.parse(f"ark,{words}:a").is_text == is_text


def test_a_terminated_run_leaves_no_draft(speech, run, tmp_path, monkeypatch):
    def terminate(*_):
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

    monkeypatch.setattr(KaldiWriter, "_matrix", terminate)
    flags = ("--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/out/a.ark")
    with pytest.raises(SystemExit, match="143"):
        run("generate", speech.data(tmp_path), *speech.flags("tdnn"), *flags)
    assert not list(tmp_path.glob("out/*"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_wspecifiers_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Wspecifier.parse("ark,scp:~/a,~/b")[:2] == (f"{tmp_path}/a", f"{tmp_path}/b")


def test_a_commands_audio_is_too_short_for_a_filterbank(fails, tmp_path):
    soundfile.write(tmp_path / "short.wav", np.zeros(399), 16000)
    tables = {"wav_scp": {"zz": f"cat {tmp_path}/short.wav |"}, "feats_scp": None}
    fails("utterance zz is too short", "s2t", "--allow-pipes", **tables)


def test_a_text_model_is_refused(speech, zoo, run, tmp_path):
    command = ("generate", speech.data(tmp_path), "--path", zoo.path("postnorm"))
    with pytest.raises(UsageError, match="is speech: it needs a speech model"):
        run(*command)
    with pytest.raises(UsageError, match="is a model of text"):
        run(*command, "--dictionary", speech.dictionary_path)


def test_a_decoder_has_a_limit_on_length(speech, run, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(16000 * 301, np.int16), 16000)
    with pytest.raises(UsageError, match=r"^utterance long is too long: the limit is 300 s"):
        run("generate", tmp_path / "long.wav", *speech.flags("seq2seq"))


def test_unused_flags_are_named(speech, run, tmp_path, caplog):
    run("generate", speech.data(tmp_path), *speech.flags("wav2vec"), "--beam", 9, "--norm-vars")
    assert "--beam: no effect on frame scores" in caplog.text
    assert "--norm-vars: no effect on a model of waveforms" in caplog.text
    flags = ("--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/a", "--post-process")
    run("generate", tmp_path, *speech.flags("wav2vec"), *flags)
    assert "--post-process, --bpe, --tokenizer, --scoring: no effect" in caplog.text


def test_references_with_no_utterance_are_named(speech, run, tmp_path, caplog):
    run("generate", speech.data(tmp_path, text={"c-1": "A", "lost": "B"}), *speech.flags("tdnn"))
    assert "1 key(s) in `text` have no utterance to score: lost" in caplog.text


def test_nan_is_not_written(speech, fails, tmp_path):
    state, path = copy.deepcopy(speech.state("wav2vec")), tmp_path / "model.pt"
    state["model"]["w2v_encoder.proj.bias"][0] = torch.nan
    torch.save(state, path)
    fails("utterance .*: the model gave NaN", "wav2vec", "--path", path)


def test_a_checkpoint_without_its_architecture_asks_for_the_file(speech, fails, run, tmp_path):
    state, path = copy.deepcopy(speech.state("wav2vec")), tmp_path / "model.pt"
    trunk = speech.model("wav2vec").w2v_encoder.w2v_model.state_dict()
    pretraining = {**state["cfg"], **state["cfg"]["model"].pop("w2v_args")}
    pretraining |= {"criterion": None, "lr_scheduler": None}
    torch.save({**state, "cfg": pretraining, "model": trunk}, tmp_path / "moved.pt")
    torch.save(state, path)
    fails("left in /gone/pretrained.pt", "wav2vec", "--path", path)
    flags = ("--path", path, "--model-overrides", {"w2v_path": str(tmp_path / "moved.pt")})
    lines = run("generate", speech.data(tmp_path), *speech.flags("wav2vec"), *flags)
    assert lines_of("H", lines)["é-1"].split() == speech.words("wav2vec", "é-1").split()


@pytest.mark.parametrize(
    "text", ["a.ark", "scp:a", "scp,ark:a,b", "ark,scp:a", "ark,scp:-,b", "ark,scp:a,./a", "ark:."]
)
def test_bad_wspecifiers(text):
    with pytest.raises(UsageError, match="--wspecifier"):
        Wspecifier.parse(text)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cat >/dev/null; exit 3", "exited with 3"),
        ("(cat >/dev/null; exit 4) | cat", "exited with 4"),
        ("true", "stopped reading"),
    ],
)
def test_a_reader_that_fails_fails_the_table(command, message):
    table = open_table(Wspecifier.parse(f"ark:| {command}"))
    with pytest.raises(UsageError, match=message), table as write:
        write("key", bytes(2**20))


def test_a_pipe_finishes_only_after_a_whole_run(speech, run, tmp_path):
    pipe = f"ark:| cat > {tmp_path}/draft && mv {tmp_path}/draft {tmp_path}/whole"
    flags = (*speech.flags("tdnn"), "--generator", "logprobs", "--wspecifier", pipe)
    data = speech.data(tmp_path, feats_scp={**speech.feature_places, "zz": "gone.ark:7"})
    with pytest.raises(UsageError, match=r"utterance zz: cannot read gone\.ark"):
        run("generate", data, *flags, "--batch-size", 1)
    assert not (tmp_path / "whole").exists()
    run("generate", speech.data(tmp_path), *flags)
    assert list(read_archive(tmp_path / "whole")) == KEYS
