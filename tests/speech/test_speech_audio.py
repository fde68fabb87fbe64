"""Ordinary audio in, and words with times out."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import soxr
import torch
from speech_zoo import KEYS, lines_of, read_archive, speech_zoo

import fairseq_plugin
from fairseq_plugin import cli
from fairseq_plugin.errors import UsageError
from fairseq_plugin.pipeline.sources.audio import front_end
from fairseq_plugin.speech.acoustic import chunks, fast
from fairseq_plugin.speech.audio import files as audio_files
from fairseq_plugin.speech.ctc.paths import Alphabet, Tokens
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices


@pytest.fixture
def speech(tmp_path_factory, monkeypatch):
    return speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)


@pytest.fixture
def folder(speech, tmp_path):
    (folder := tmp_path / "audio").mkdir()
    for path in speech.files.values():
        shutil.copy(path, folder)
    return folder


@pytest.fixture
def generate(speech, run):
    """Runs the command with no `--task`."""
    return lambda data, *flags, name="large": run("generate", data, *speech.flags(name)[2:], *flags)


@pytest.fixture
def records(generate):
    def run_for_json(*words, **how):
        return list(map(json.loads, generate(*words, "--output-format", "jsonl", **how)))

    return run_for_json


def test_a_folder_is_converted_keyed_by_path_and_scored(speech, generate, tmp_path, caplog):
    wide = soxr.resample(speech.audio["é-1"].numpy(), 16000, 44100)
    (tmp_path / "day 1").mkdir()
    names, expected = ["a.wav", "b.FLAC", "day 1/c.mp3", "day 1/d.ogg"], {}
    for name in names:
        soundfile.write(tmp_path / name, np.stack([wide, wide / 2], 1), 44100)
        mono = soundfile.read(tmp_path / name, dtype="float32")[0].mean(1)
        values = torch.from_numpy(soxr.resample(mono, 44100, 16000))
        path = speech.logits("wav2vec", values=values).argmax(1).unique_consecutive()
        expected[name.partition(".")[0]] = speech.dictionary.string(path[path != 0], "letter")
    (tmp_path / "text").write_text(f"day_1/c {expected['day 1/c']}\n")
    lines = generate(tmp_path, name="wav2vec")
    assert lines_of("H", lines) == expected
    assert lines[-1].startswith("Scored 1 utterances: WER 0.00")
    assert caplog.text.count("audio is converted") == 1


def test_no_audio_in_a_folder_is_passed_over(speech, generate, tmp_path):
    for name, kind in {"a.wav": "WAV", "b.aiff": "AIFF", "c.sph": "NIST", "d.au": "AU"}.items():
        soundfile.write(tmp_path / name, speech.audio["é-1"], 16000, format=kind)
    for name in ("a.mp4", "e.webm"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypmp42" + bytes(500))
    with pytest.raises(UsageError, match="2 of 6 utterances failed"):
        generate(tmp_path, "--output-file", output := tmp_path / "out.jsonl")
    found = {each["id"]: each for each in map(json.loads, output.read_text().splitlines())}
    assert [found[key]["text"] for key in "bcd"] == [found["a"]["text"]] * 3 != [""] * 3
    assert "a.mp4 is damaged, or is of a kind" in found["a.mp4"]["error"]
    assert "e.webm" in found["e"]["error"]


def test_a_kaldi_folder_converts_only_on_request(speech, generate, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([speech.audio["é-1"]] * 2, 1), 16000, "FLOAT")
    data = speech.data(tmp_path, wav_scp={"a": tmp_path / "a.wav"})
    with pytest.raises(UsageError, match=r"has 2 channels.*--convert-audio"):
        generate(data)
    found = lines_of("H", generate(data, "--convert-audio"))
    assert found["a"].split() == speech.words("large", "é-1").split()


def test_a_checkpoint_with_its_dictionary_needs_no_flag(speech, run, tmp_path):
    state = speech.state("large") | {"task_state": {"target_dictionary": speech.dictionary}}
    torch.save(state, tmp_path / "model.pt")
    found = lines_of("H", run("generate", speech.files["é-1"], "--path", tmp_path / "model.pt"))
    assert found["é-1"].split() == speech.words("large", "é-1").split()


@pytest.mark.parametrize(
    ("symbols", "words"),
    [
        ("_ | A B", [("AB", 1, 5), ("A", 7, 8)]),
        ("_ ▁x ▁a b", [("ab", 1, 5), ("x", 5, 6), ("a", 7, 8)]),
        ("_ x a@@ b", [("ab", 1, 5), ("x", 5, 6), ("a", 7, 8)]),
        ("_ x a b", [("a", 1, 3), ("b", 4, 5), ("x", 5, 6), ("a", 7, 8)]),
    ],
)
def test_a_word_runs_from_its_first_token_to_its_last(symbols, words):
    path, chances = np.array([0, 2, 2, 0, 3, 1, 0, 2]), np.array([1, 0.2, 0.5, 1, 0.5, 1, 1, 0.9])
    found = list(Alphabet(symbols.split(), 0).words(Tokens.of(path, np.log(chances), 0)))
    assert [word[:3] for word in found] == words
    assert found[0].confidence == pytest.approx(0.25 if len(words) < 4 else 0.5)


def test_json_and_ctm_give_times_in_seconds(speech, generate, records, folder, tmp_path):
    found = records(folder)
    assert [list(record) for record in found] == [["id", "text", "score", "words"]] * len(KEYS)
    assert [(each["id"], each["text"]) for each in found] == [
        (key, speech.words("large", key)) for key in KEYS
    ]
    frames = (speech.logits("large", "é-1").argmax(1) > 4).nonzero()
    words = found[-1]["words"]
    assert " ".join(word["word"] for word in words) == found[-1]["text"]
    assert words[0]["start"] == pytest.approx(0.02 * int(frames[0]))
    assert words[-1]["end"] == pytest.approx(0.02 * int(frames[-1] + 1))
    (folder / "é-1.wav").rename(folder / "é 1.wav")
    generate(folder, "--output-file", tmp_path / "out.ctm")
    rows = [line.split(" ") for line in (tmp_path / "out.ctm").read_text().splitlines()]
    assert len(rows) == sum(len(each["words"]) for each in found)
    for row, word in zip(rows[-len(words) :], words, strict=True):
        assert [*row[:2], row[4]] == ["é_1", "1", word["word"]]
        numbers = [word["start"], word["end"] - word["start"], word["confidence"]]
        assert list(map(float, [*row[2:4], row[5]])) == pytest.approx(numbers)


def test_a_decoder_has_no_times(records, generate, folder):
    found = records(folder, "--max-len-b", 3, name="seq2seq")
    assert [record["words"] for record in found] == [None] * len(KEYS)
    with pytest.raises(UsageError, match="CTM needs the times of words"):
        generate(folder, "--output-format", "ctm", name="seq2seq")


def test_bad_files_get_error_records_and_fail_the_run(speech, generate, folder, tmp_path, caplog):
    (folder / "0-empty.mp3").touch()
    (folder / "b-cut.flac").write_bytes(speech.files["a-10"].read_bytes()[:3000])
    soundfile.write(folder / "z-short.wav", np.zeros(10), 16000)
    with pytest.raises(UsageError, match="3 of 9 utterances failed"):
        generate(folder, "--output-file", tmp_path / "out.jsonl")
    found = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    errors = {each["id"]: each["error"] for each in found if "error" in each}
    for key, cause in {"0-empty": "is empty", "b-cut": "damaged", "z-short": "too short"}.items():
        assert cause in errors[key]
        assert f"utterance {key}: " in caplog.text
    texts = [each["text"] for each in found if each["id"] not in errors]
    assert texts == [speech.words("large", key) for key in KEYS]
    with pytest.raises(UsageError, match=r"^utterance 0-empty: .* is empty"):
        generate(folder / "0-empty.mp3")


@pytest.mark.parametrize(("name", "rate"), [("large", 50), ("hubert:large", 50), ("s2t", 25)])
def test_a_long_recording_is_streamed_in_chunks(
    speech, generate, tmp_path, monkeypatch, name, rate
):
    """It equals the same chunks cut from the whole input, which has the same statistics."""
    soundfile.write(tmp_path / "long.wav", torch.cat([*speech.audio.values()] * 3), 16000)

    def scores(*flags):
        table = ("--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/a")
        generate(tmp_path / "long.wav", *table, *flags, name=name)
        return read_archive(tmp_path / "a")["long"]

    frames = len(scores())
    contexts = ("--chunk-left-context", rate // 5, "--chunk-right-context", rate // 5)
    expected = scores("--chunk-width", -(-frames // 4), *contexts)
    monkeypatch.setattr(front_end, "LONGEST_WHOLE_SECONDS", 2)
    monkeypatch.setattr(chunks, "CHUNK_SECONDS", 1)
    monkeypatch.setattr(chunks, "CONTEXT_SECONDS", 0.2)
    monkeypatch.setattr(audio_files, "BLOCK", 3001)
    held, slide = [], chunks._Window.slide_to
    monkeypatch.setattr(
        chunks._Window, "slide_to", lambda w, *a: held.append(len(w.held)) or slide(w, *a)
    )
    torch.testing.assert_close(scores(), expected, atol=2e-3, rtol=1e-3)
    assert 0 < max(held) < 1.6 * (16000 if rate == 50 else 100)  # of 3.9 s


def test_long_features_get_their_speakers_statistics(speech, generate, tmp_path, monkeypatch):
    stats = np.random.default_rng(0).uniform(1, 2, (2, 24)) * [[1], [9]]
    (tmp_path / "stats").write_bytes(kaldi_matrices.as_binary(stats))
    flags = ("--cmvn", tmp_path / "stats", "--norm-vars", "--generator", "logprobs")
    results = []
    for seconds in (40, 0.1):
        monkeypatch.setattr(front_end, "LONGEST_WHOLE_SECONDS", seconds)
        generate(speech.data(tmp_path), *flags, "--wspecifier", f"ark:{tmp_path}/a", name="tdnn")
        results.append(read_archive(tmp_path / "a"))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("suffix", ["jsonl", "ctm"])
def test_resumed_shards_merge_into_the_whole(generate, folder, tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("WORLD_SIZE", "2")  # as a cluster's launcher leaves it
    whole, merged, *shards = (tmp_path / f"{name}.{suffix}" for name in "wm01")
    flags = ("--batch-size", 1, "--window-lines", 1, "--resume")
    generate(folder, *flags, "--output-file", whole)
    calls, scores = [], fast.FastEncoder.scores

    def interrupted_once(*args):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return scores(*args)

    monkeypatch.setattr(fast.FastEncoder, "scores", interrupted_once)
    first, second = (
        (*flags, "--num-shards", 2, "--shard-id", number, "--output-file", shard)
        for number, shard in enumerate(shards)
    )
    with pytest.raises(KeyboardInterrupt):
        generate(folder, *first)
    generate(folder, *first)
    generate(folder, *second)
    assert len(calls) == len(KEYS) + 1
    monkeypatch.setattr("sys.argv", ["x", "merge", *map(str, shards), "-o", str(merged)])
    cli.main()
    assert merged.read_text() == whole.read_text() != ""


def test_a_recording_that_was_replaced_at_the_same_length_is_another_job(generate, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 16000))
    soundfile.write(path := tmp_path / "a.wav", noise[0], 16000)
    generate(path, *(flags := ("--output-file", tmp_path / "out", "--resume")))
    soundfile.write(path, noise[1], 16000)
    with pytest.raises(UsageError, match="changed: the recordings"):
        generate(path, *flags)


def test_the_words_of_a_failed_utterance_count_as_errors(speech, generate, tmp_path):
    shutil.copy(speech.files["é-1"], tmp_path / "a.wav")
    (tmp_path / "b.wav").write_text("damaged")
    words = speech.words("large", "é-1").split()
    (tmp_path / "text").write_text(f"a {' '.join(words)}\nb THREE LOST WORDS\n")
    with pytest.raises(UsageError, match="1 of 2 utterances failed"):
        generate(tmp_path, "--report-file", tmp_path / "report")
    rate = json.loads((tmp_path / "report").read_text())["scores"][0]
    assert rate["text"].endswith(f"(3/{len(words) + 3})")


def test_a_shard_never_replaces_anothers_table(generate, folder, tmp_path):
    flags = ("--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/ark", "--num-shards", 2)
    generate(folder, *flags)
    with pytest.raises(UsageError, match="holds shard 0"):
        generate(folder, *flags, "--shard-id", 1)
    assert list(read_archive(tmp_path / "ark")) == KEYS[: len(KEYS) // 2]


def test_transcribe_equals_the_command(speech, records, folder, tmp_path):
    stereo = (np.random.default_rng(0).normal(0, 3000, (9000, 2))).astype(np.int16)
    soundfile.write(path := folder / "stereo.wav", stereo, 22050)
    expected = records(folder, "--batch-size", 1)
    model = fairseq_plugin.load(speech.path("large"), dictionary=speech.dictionary_path, cpu=True)
    found = model.transcribe(folder, batch_size=1)
    assert [each.to_dict() for each in found] == expected
    wanted = found[-2]
    assert wanted.words[0] == fairseq_plugin.Word(**expected[-2]["words"][0])
    given = [path, str(path), soundfile.read(path), stereo, torch.tensor(stereo.T / 2**15)]
    found = model.transcribe(given, sample_rate=22050, batch_size=1)
    assert [each.id for each in found] == ["stereo", "stereo", 2, 3, 4]
    assert {(each.text, each.score, *each.words) for each in found} == {
        (wanted.text, wanted.score, *wanted.words)
    }
    assert model.transcribe([]) == []
    bad = model.transcribe([np.zeros(0), np.full(900, np.nan)], 16000)
    assert ["too short" in bad[0].error, "NaN" in bad[1].error] == [True, True]
    for audio, message in [
        (stereo, "needs its rate"),
        ([b"RIFF"], "is a bytes"),
        ((np.zeros((2, 2, 900)), 16000), "2 x 2 x 900"),
        ((np.zeros(900, np.int64), 16000), "holds int64"),
        (tmp_path / "gone.wav", "there is no audio file"),
    ]:
        with pytest.raises(UsageError, match=message):
            model.transcribe(audio)
    with pytest.raises(UsageError, match="call transcribe"):
        model.translate(["words"])
