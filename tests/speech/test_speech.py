"""Frame scores and transcripts, against fairseq's own models on one utterance at a time."""

import argparse
import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from fairseq.sequence_generator import SequenceGenerator
from speech_zoo import KEYS, OUTPUTS, SAMPLES, WIDTH, lines_of, read_archive, speech_zoo

from fairseq_plugin.generators import ctc
from fairseq_plugin.hooks import tasks
from fairseq_plugin.kernels import native
from fairseq_plugin.pipeline.sources.audio.corpora import KaldiCorpus
from fairseq_plugin.pipeline.writers.kaldi import KaldiWriter
from fairseq_plugin.speech.acoustic import acoustic


@pytest.fixture
def speech(tmp_path_factory, monkeypatch):
    return speech_zoo(tmp_path_factory.getbasetemp(), monkeypatch)


@pytest.fixture
def scores(speech, run, tmp_path):
    def run_logprobs(names, *flags, **tables):
        data, archive = speech.data(tmp_path / "data", **tables), tmp_path / "scores.ark"
        flags = ("--generator", "logprobs", "--wspecifier", f"ark:{archive}", *flags)
        run("generate", data, *speech.flags(names), *flags)
        return read_archive(archive)

    return run_logprobs


def assert_scores(found, expected, keys=KEYS):
    assert list(found) == keys
    for key in keys:
        torch.testing.assert_close(found[key], expected(key), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("wav2vec", "--engine fast"),
        ("wav2vec", "--batch-size 1"),
        ("wav2vec", "--engine generic"),
        ("large", "--engine fast --max-tokens 4000"),
        ("data2vec", "--engine fast"),
        ("hubert", "--engine fast"),
        ("hubert", "--engine generic"),
        ("s2t", "--engine fast"),
        ("s2t", "--engine generic"),
        ("tdnn", ""),
    ],
)
def test_scores_are_sorted_trimmed_and_free_of_the_batch(speech, scores, name, flags):
    found = scores(name, *flags.split())
    assert_scores(found, lambda key: speech.logits(name, key).log_softmax(1))


def test_ensembles_mix_every_member_on_its_own_kind_of_audio(speech, scores):
    def members(key):
        return torch.stack([speech.logits(name, key) for name in ("hubert", "large")], dim=-1)

    weights, both = torch.tensor([0.75, 0.25]), ("hubert:large", "--ensemble-weights", "3,1")
    assert_scores(scores(*both), lambda key: (members(key).softmax(1) @ weights).log())
    found = scores(*both, "--ensemble-mode", "logprobs", "--temperature", 2)
    assert_scores(found, lambda key: (members(key) / 2).log_softmax(1) @ weights)
    assert_scores(scores(*both, "--raw-scores"), lambda key: members(key) @ weights)


def test_a_prior_is_normalised_floored_and_subtracted(speech, scores, tmp_path):
    prior = (torch.arange(OUTPUTS) / sum(range(OUTPUTS))).clamp(min=5e-6)
    path = tmp_path / "counts"
    path.write_bytes(f"\ufeff\r\n [ {' '.join(map(str, range(OUTPUTS)))} ]\r\n".encode())
    for source in (path, "model"):
        found = scores("tdnn", "--state-prior", source)
        assert_scores(found, lambda key: speech.logits("tdnn", key).log_softmax(1) - prior.log())


@pytest.mark.parametrize("name", ["wav2vec", "s2t", "tdnn"])
def test_chunks_lose_no_frames_and_enough_context_gives_the_whole(speech, scores, name):
    bare = scores(name, "--chunk-width", 3, "--raw-scores")
    assert [len(bare[key]) for key in KEYS] == [len(speech.logits(name, key)) for key in KEYS]
    assert not torch.allclose(bare["é-1"], speech.logits(name, "é-1"), atol=0.01)
    context = 1 if name == "tdnn" else 30
    contexts = ("--chunk-left-context", context, "--chunk-right-context", context)
    found = scores(name, "--chunk-width", 3, "--raw-scores", *contexts)
    assert_scores(found, lambda key: speech.logits(name, key))


@pytest.mark.parametrize("delay", [2, -2])
@pytest.mark.parametrize(
    "chunks", ["", "--chunk-width 4 --chunk-left-context 1 --chunk-right-context 1"]
)
def test_label_delay_shifts_the_rows_and_keeps_their_number(speech, scores, delay, chunks):
    def expected(key):
        values = speech.features[key]
        if delay > 0:
            return speech.logits("tdnn", values=torch.cat([values, values[[-1] * 6]]))[2:]
        return speech.logits("tdnn", values=torch.cat([values[[0] * 6], values]))[:-2]

    assert_scores(
        scores("tdnn", "--raw-scores", f"--label-delay={delay}", *chunks.split()), expected
    )


def test_retained_dropout_follows_the_seed(speech, scores):
    flags = ("wav2vec", "--retain-dropout", "--retain-dropout-modules")
    flags += ("['TransformerSentenceEncoderLayer']", "--seed")
    first, again, other = (scores(*flags, seed)["é-1"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other, atol=0.01)


def test_shards_join_in_order(scores, tmp_path):
    shards = []
    for shard in range(4):
        shards.append(list(scores("tdnn", "--num-shards", 4, "--shard-id", shard)))
        (tmp_path / "scores.ark").unlink()
    assert all(shards)
    assert [key for shard in shards for key in shard] == KEYS


def test_segments_commands_and_channels(speech, scores, tmp_path):
    whole = speech.audio["é-1"]
    soundfile.write(tmp_path / "two channels.wav", torch.stack([-whole, whole], 1), 16000, "FLOAT")
    recordings = {"file": speech.files["é-1"], "pipe": f"cat {speech.files['é-1']} |"}
    recordings["stereo"] = tmp_path / "two channels.wav"
    segments = {"a": "file 0.1 0.3", "b": "pipe 0.2 -1", "c": "pipe 0 0.6", "d": "stereo 0 0.1 1"}
    parts = {"a": whole[1600:4800], "b": whole[3200:], "c": whole, "d": whole[:1600]}
    flags = ("wav2vec", "--allow-pipes", "--raw-scores")
    found = scores(*flags, wav_scp=recordings, segments=segments)
    assert_scores(found, lambda key: speech.logits("wav2vec", values=parts[key]), list(parts))


@pytest.mark.skipif(not native.is_available(), reason="needs the native kernels")
def test_narrow_weights_stay_close(speech, scores):
    found = scores("wav2vec", "--quantize=int8")["é-1"].exp()
    error = (found - speech.logits("wav2vec", "é-1").softmax(1)).abs().max()
    assert 1e-5 < error < 0.1


def test_best_path_gives_words_and_error_rates(speech, run, tmp_path):
    words = {key: speech.words("large", key) for key in KEYS}
    assert len(set(words.values())) > 3
    references = {**words, "é-1": f"{words['é-1']} XYZ"}
    del references["a-9"]
    data = speech.data(tmp_path, text=references)
    for table in ("wav.scp", "text"):  # as an editor on Windows saves them
        lines = [line.replace(" ", "\t", 1) for line in (data / table).read_text().splitlines()]
        (data / table).write_bytes(("\ufeff" + " \r\n\r\n".join(lines)).encode())
    table = tmp_path / "words"
    lines = run("generate", data, *speech.flags("large"), "--wspecifier", f"ark,t:{table}")
    assert table.read_text() == "".join(f"{key} {words[key]}\n" for key in KEYS)
    assert lines_of("T", lines) == references
    count = sum(len(each.split()) for each in references.values())
    letters = sum(map(len, references.values()))
    assert lines[-1] == (
        f"Scored 5 utterances: WER {100 / count:.2f} (1/{count}), "
        f"CER {400 / letters:.2f} (4/{letters})"
    )


def test_a_repeated_token_needs_a_blank_between(speech):
    task = SimpleNamespace(target_dictionary=speech.dictionary)
    options = argparse.Namespace(print_alignment="hard")
    generator = tasks.build_generator(task, [speech.model("wav2vec")], options)
    generator.scorer.in_blocks = lambda _: [torch.eye(OUTPUTS)[[5, 5, 0, 5, 6, 6, 0, 0]].split(5)]
    ((best,),) = generator.generate([], {"net_input": {"source": torch.zeros(1, 1)}})
    assert best["tokens"].tolist() == [5, 5, 6]
    assert best["alignment"] == [(0, 0), (3, 1), (4, 2)]


def test_only_models_with_frame_scores_and_no_decoder_are_ctc(speech, zoo):
    names = ["wav2vec", "hubert", "tdnn", "s2t", "headless", "seq2seq"]
    assert [name for name in names if ctc.is_ctc(speech.model(name))] == names[:3]
    assert not ctc.is_ctc(speech.model("wav2vec").w2v_encoder.w2v_model)
    assert "reads text" in acoustic.unsupported_reason(zoo.load("postnorm")[1][0])


def test_counted_outputs_are_printed_as_numbers(speech, run, tmp_path):
    flags = (*speech.flags("tdnn")[:-2], "--num-targets", OUTPUTS)
    found = lines_of("H", run("generate", speech.data(tmp_path), *flags))
    for key in KEYS:
        path = speech.logits("tdnn", key).argmax(1).unique_consecutive().tolist()
        assert found[key].split() == [str(token) for token in path if token]


def test_a_checkpoint_brings_its_dictionary_and_newer_settings(speech, run, tmp_path):
    state = copy.deepcopy(speech.state("wav2vec"))
    state["task_state"] = {"target_dictionary": speech.dictionary}
    state["cfg"]["model"]["w2v_args"]["task"]["multi_corpus_keys"] = None
    torch.save(state, tmp_path / "model.pt")
    flags = ("--task", "kaldi_speech", "--path", tmp_path / "model.pt")
    found = lines_of("H", run("generate", speech.data(tmp_path), *flags))
    assert found["é-1"].split() == speech.words("wav2vec", "é-1").split()


def test_a_checkpoint_from_before_hydra(speech, run, tmp_path):
    """As the first wav2vec 2.0 releases are stored."""
    state = speech.state("large")
    settings = state.pop("cfg")["model"]
    common = {"task": "audio_pretraining", "data": "/gone", "normalize": True, "sample_rate": 16000}
    trunk = {**settings["w2v_args"]["model"], **common, "arch": "wav2vec2", "criterion": "wav2vec"}
    del trunk["_name"]
    state["args"] = argparse.Namespace(**common, arch="wav2vec_ctc", criterion="ctc", labels="ltr")
    vars(state["args"]).update(w2v_path="/gone/pretrained.pt", blank_weight=0.5)
    state["args"].w2v_args = argparse.Namespace(**trunk)
    torch.save(state, tmp_path / "model.pt")
    flags = (*speech.flags("large"), "--path", tmp_path / "model.pt")
    found = lines_of("H", run("generate", speech.data(tmp_path), *flags))
    assert found["é-1"].split() == speech.words("large", "é-1").split()


@pytest.mark.parametrize(
    ("name", "task"), [("large", "audio_finetuning"), ("hubert", "hubert_pretraining")]
)
def test_fairseqs_manifests_need_no_labels_or_flags(speech, run, tmp_path, name, task):
    rows = [f"{speech.files[key].name}\t{size}\n" for key, size in SAMPLES.items()]
    (tmp_path / "test.tsv").write_text(f"{speech.folder}\n{''.join(rows)}")
    (tmp_path / "dict.ltr.txt").symlink_to(speech.dictionary_path)
    command = ("generate", tmp_path, "--task", task, "--path", speech.path(name))
    run(*command, "--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/a", "--raw-scores")
    assert_scores(read_archive(tmp_path / "a"), lambda key: speech.logits(name, key))
    (tmp_path / "test.ltr").write_text("A B | C |\n" * len(rows))
    lines = run(*command)
    assert lines_of("T", lines) == {str(number): "AB C" for number in range(len(rows))}
    found = [" ".join(text.split()) for text in lines_of("H", lines).values()]
    assert found == [speech.words(name, key) for key in SAMPLES]


def test_speech_to_text_keeps_its_own_data(speech, run, tmp_path):
    rows = ["id\taudio\tn_frames\ttgt_text"]
    for key, values in speech.features.items():
        np.save(tmp_path / f"{key}.npy", values.numpy())
        rows.append(f"{key}\t{tmp_path}/{key}.npy\t{len(values)}\tA")
    (tmp_path / "test.tsv").write_text("\n".join(rows))
    config = f"vocab_filename: {speech.dictionary_path}\ninput_feat_per_channel: {WIDTH}\n"
    (tmp_path / "config.yaml").write_text(config)
    flags = ("--generator", "logprobs", "--wspecifier", f"ark:{tmp_path}/a", "--raw-scores")
    run("generate", tmp_path, "--task", "speech_to_text", "--path", speech.path("s2t"), *flags)
    assert_scores(read_archive(tmp_path / "a"), lambda key: speech.logits("s2t", key))
    (tmp_path / "own").mkdir()
    own = (tmp_path / "config.yaml").rename(tmp_path / "own/data.yml")
    flags += ("--path", speech.path("s2t"), "--config-yaml", "own/data.yml", "--report-file", own)
    with pytest.raises(ValueError, match=r"would overwrite .*data\.yml"):
        run("generate", tmp_path, "--task", "speech_to_text", *flags)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("s2t", ""),
        ("s2t", "--engine generic"),
        ("s2t", "--generator stock"),
        ("seq2seq", ""),
        ("conformer", ""),
        ("recurrent", ""),
    ],
)
def test_a_decoder_searches_as_fairseq_does_on_one_utterance(speech, run, tmp_path, name, flags):
    flags = f"--generator beam --beam 2 --max-len-b 6 --min-len 4 --post-process none {flags}"
    lines = run("generate", speech.data(tmp_path), *speech.flags(name), *flags.split())
    model = speech.model(name)
    stock = SequenceGenerator([model], speech.dictionary, beam_size=2, max_len_b=6, min_len=4)
    rows = [line[2:].split("\t") for line in lines if line.startswith("H-")]
    for key, score, text in rows:
        values = speech.audio[key] if name == "seq2seq" else speech.features[key]
        best = stock.generate([model], {"net_input": acoustic.net_input(model, [values])})[0][0]
        assert text == speech.dictionary.string(best["tokens"])
        assert float(score) == pytest.approx(float(best["score"]) / np.log(2), abs=1e-4)
    assert [row[0] for row in rows] == KEYS


def test_each_utterance_draws_its_own_samples_in_any_batch_or_shard(speech, run, tmp_path):
    data = speech.data(tmp_path, feats_scp=dict.fromkeys("abcd", speech.feature_places["c-1"]))
    command = ("generate", data, *speech.flags("s2t"), "--sampling", "--beam", 1, "--min-len", 8)
    command += ("--max-len-b", 9, "--temperature", 5)
    whole = lines_of("H", run(*command))
    assert len(set(whole.values())) == 4
    half = lines_of("H", run(*command, "--batch-size", 1, "--num-shards", 2, "--shard-id", 1))
    assert half == {key: whole[key] for key in "cd"}


def test_lattices_are_numbered_by_utterance(speech, run, tmp_path):
    flags = ("--search-style", "caffe2", "--num-steps", 3, "--lattice-file", tmp_path / "lattices")
    run("generate", speech.data(tmp_path), *speech.flags("s2t"), *flags, "--batch-size", 2)
    lines = (tmp_path / "lattices").read_text().splitlines()
    assert sorted(json.loads(line)["id"] for line in lines) == list(range(len(KEYS)))


def test_espressos_letters_join_in_references_and_can_be_avoided(speech, run, tmp_path):
    letters = tmp_path / "dict.ltr.txt"
    letters.write_text(speech.dictionary_path.read_text().replace("|", "<space>"))
    (tmp_path / "test.tsv").write_text(f"{speech.folder}\n{speech.files['c-1'].name}\t1999\n")
    (tmp_path / "test.ltr").write_text("A B <space> C\n")
    flags = ("--task", "audio_finetuning", "--path", speech.path("wav2vec"))
    assert lines_of("T", run("generate", tmp_path, *flags)) == {"0": "AB C"}
    (tmp_path / "avoid").write_text("D\n")
    command = ("generate", speech.data(tmp_path), *speech.flags("s2t"), "--dictionary", letters)
    command += ("--min-len", 4, "--max-len-b", 6)
    for flags, has_it in (((), True), (("--avoid-list", tmp_path / "avoid"), False)):
        assert ("D" in "".join(lines_of("D", run(*command, *flags)).values())) == has_it


def test_greedy_serves_models_with_and_without_a_decoder(speech, run, tmp_path):
    command = ("generate", speech.data(tmp_path), "--generator", "greedy")
    found = lines_of("H", run(*command, *speech.flags("hubert")))
    assert {key: " ".join(found[key].split()) for key in found} == {
        key: speech.words("hubert", key) for key in KEYS
    }
    flags = (*speech.flags("s2t"), "--max-len-b", 5, "--post-process", "none")
    found = lines_of("H", run(*command, *flags))
    assert any(found.values())
    assert found == lines_of("H", run(*command[:2], *flags, "--generator", "stock", "--beam", 1))


def test_the_default_batch_holds_many_clips(scores, monkeypatch):
    sizes, batch = [], acoustic.net_input
    monkeypatch.setattr(acoustic, "net_input", lambda *a: sizes.append(len(a[1])) or batch(*a))
    scores("wav2vec")
    assert sizes == [len(KEYS)]


def test_a_speech_translation_can_be_scored_by_sacrebleu(speech, run, tmp_path):
    flags = (*speech.flags("s2t"), "--min-len", 5, "--max-len-b", 6, "--post-process", "none")
    found = lines_of("D", run("generate", speech.data(tmp_path), *flags))
    lines = run("generate", speech.data(tmp_path, text=found), *flags, "--sacrebleu")
    assert "WER 0.00" in lines[-1]
    assert "BLEU = 100.00" in lines[-1]


def test_only_a_few_batches_are_read_ahead(speech, scores, monkeypatch):
    events = []
    for owner, method in ((KaldiCorpus, "read"), (KaldiWriter, "_matrix")):
        inner = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, f=inner, m=method: events.append(m) or f(*a))
    table = {f"u{number:02}": speech.feature_places["c-1"] for number in range(40)}
    scores("tdnn", "--batch-size", 2, feats_scp=table)
    assert events == (["read"] * 8 + ["_matrix"] * 8) * 5
