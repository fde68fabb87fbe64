"""A few clips of noise, and tiny acoustic models with random weights."""

import functools
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import soundfile
import torch
from fairseq import checkpoint_utils, models
from fairseq.data import Dictionary
from fairseq.models import FairseqEncoder, FairseqEncoderModel, register_model
from fairseq.models import register_model_architecture as register_architecture
from omegaconf import OmegaConf
from zoo import randomise

from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices

LETTERS = "|ABCDE"
OUTPUTS = 4 + len(LETTERS)
WIDTH = 23  # of features
# Not in the order of their keys, nor of their lengths. Two are equally long.
SAMPLES = {"b-2": 3300, "a-10": 5000, "B-1": 400, "a-9": 3300, "é-1": 7013, "c-1": 1999}
KEYS = ["B-1", "a-10", "a-9", "b-2", "c-1", "é-1"]
SIZES = {"encoder_layers": 2, "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 24}
SIZES |= {"encoder_attention_heads": 2}
TRUNK = {**SIZES, "conv_pos": 4, "conv_pos_groups": 2}
TRUNK |= {"conv_feature_layers": "[(8, 10, 5), (8, 7, 8), (8, 10, 8)]"}  # 400 samples, by 320
S2T = {**SIZES, **{key.replace("encoder", "decoder"): size for key, size in SIZES.items()}}
S2T |= {"conv_channels": 16, "input_feat_per_channel": WIDTH, "input_channels": 1}
S2T |= {"max_source_positions": 6000, "max_target_positions": 1024}


class ConvolutionEncoder(FairseqEncoder):
    """As Espresso's encoders are: time first, with scores for output. It hears 3 frames a side."""

    def __init__(self, outputs):
        super().__init__(None)
        self.first = torch.nn.Conv1d(WIDTH, 8, 3, padding=1)
        self.second = torch.nn.Conv1d(8, outputs, 5, stride=3, padding=2)

    def forward(self, src_tokens, src_lengths):
        scores = self.second(self.first(src_tokens.transpose(1, 2)).tanh()).permute(2, 0, 1)
        padding = torch.arange(len(scores))[:, None] * 3 >= src_lengths
        return {"encoder_out": [scores], "encoder_padding_mask": [padding]}


@register_model("tiny_tdnn")
class TinyTdnn(FairseqEncoderModel):
    @classmethod
    def build_model(cls, args, task):
        model = cls(ConvolutionEncoder(OUTPUTS))
        model.register_buffer("state_prior", torch.arange(OUTPUTS).float())
        return model


register_architecture("tiny_tdnn", "tiny_tdnn")(lambda args: None)


def fine_tuned(name, normalize=False, head=(), **trunk):
    is_hubert = name == "hubert_ctc"
    audio = {"data": "/gone", "normalize": normalize, "sample_rate": 16000}
    task = {"_name": "hubert_pretraining" if is_hubert else "audio_pretraining", **audio}
    model = {"_name": "hubert" if is_hubert else "wav2vec2", **TRUNK, **trunk}
    model |= {"label_rate": 50} if is_hubert else {}
    settings = {"_name": name, "w2v_path": "/gone/pretrained.pt", "data": "/gone", **dict(head)}
    settings |= {"normalize": normalize, "w2v_args": {"task": task, "model": model}}
    return settings, {**audio, "_name": "audio_finetuning", "labels": "ltr"}


def legacy(name, **settings):
    return Namespace(_name=name, arch=name, **settings), {"_name": "speech_to_text"}


DECODER = {"decoder_embed_dim": 16, "decoder_ffn_embed_dim": 16, "decoder_layers": 1}
DECODER |= {"encoder_embed_dim": 16}
CONFORMER = {"attn_type": "espnet", "pos_enc_type": "rel_pos", "fp16": False}
CONFORMER |= {"depthwise_conv_kernel_size": 3}
RECURRENT = {"input_layers": "[8]", "conv_layers": "[(2, 3, 2)]", "num_blstm_layers": 1}
RECURRENT |= {"lstm_size": 8, "decoder_hidden_dim": 16, "attention_dim": 8, "output_layer_dim": 8}
MODELS = {
    "wav2vec": fine_tuned("wav2vec_ctc"),
    "large": fine_tuned(
        "wav2vec_ctc",
        normalize=True,
        head={"blank_weight": 0.5},
        extractor_mode="layer_norm",
        layer_norm_first=True,
    ),
    "data2vec": fine_tuned("wav2vec_ctc", pos_conv_depth=2),
    "hubert": fine_tuned("hubert_ctc"),
    "seq2seq": fine_tuned("wav2vec_seq2seq", head={**DECODER, "autoregressive": True}),
    "s2t": legacy("s2t_transformer", **S2T, ctc_weight=0.5),
    "headless": legacy("s2t_transformer", **S2T),
    "tdnn": legacy("tiny_tdnn"),
    "conformer": legacy("s2t_conformer", **S2T, **CONFORMER),
    "recurrent": legacy("s2t_berard", **S2T, **RECURRENT),
}


class SpeechZoo:
    def __init__(self, folder):
        self.folder = folder
        self.dictionary_path = folder / "dict.ltr.txt"
        self.dictionary_path.write_text("".join(f"{letter} 1\n" for letter in LETTERS))
        self.dictionary = Dictionary.load(str(self.dictionary_path))
        chance = np.random.default_rng(0)
        self.audio, self.files, self.features, self.feature_places = {}, {}, {}, {}
        with open(folder / "feats.ark", "wb") as archive:
            for number, (key, size) in enumerate(SAMPLES.items()):
                loudness = np.repeat(chance.uniform(0, 1, size // 200 + 1) ** 3, 200)[:size]
                samples = (chance.uniform(-2e4, 2e4, size) * loudness).astype(np.int16)
                self.files[key] = folder / f"{key}.{('wav', 'flac')[number % 2]}"
                soundfile.write(self.files[key], samples, 16000)
                self.audio[key] = torch.from_numpy(samples / np.float32(2**15))
                self.features[key] = torch.tensor(chance.normal(1, 2, (size // 99, WIDTH))).float()
                self.feature_places[key] = f"{archive.name}:{archive.tell()}"
                archive.write(kaldi_matrices.as_binary(self.features[key].numpy()))

    def data(self, folder, **tables):
        """A data folder. A table is a dictionary, or None to leave it out."""
        folder.mkdir(exist_ok=True)
        for name, table in {
            "wav_scp": self.files,
            "feats_scp": self.feature_places,
            **tables,
        }.items():
            if table is not None:
                lines = "".join(f"{key} {value}\n" for key, value in table.items())
                (folder / name.replace("_", ".")).write_text(lines, encoding="utf-8")
        return folder

    @functools.cache  # noqa: B019 (one object, for the whole run)
    def model(self, name):
        settings, task = MODELS[name]
        if isinstance(settings, dict):
            settings = OmegaConf.create({"model": settings, **self._groups(task)}).model
        stand_in = SimpleNamespace(target_dictionary=self.dictionary, source_dictionary=None)
        stand_in.state_dict = lambda: {"dictionaries": [self.dictionary]}
        torch.manual_seed(list(MODELS).index(name))
        model = models.build_model(settings, stand_in)
        randomise(model)
        return model.eval()

    def _groups(self, task):
        return {
            "task": task,
            "common": {"tpu": False, "fp16": False},
            "distributed_training": {"ddp_backend": "c10d"},
            "generation": {"print_alignment": None},
        }

    def state(self, name):
        weights, (settings, task) = self.model(name).state_dict(), MODELS[name]
        return {
            "cfg": {"model": settings, **self._groups(task)},
            "model": weights,
            "optimizer_history": [{"lr_scheduler_state": {}}],
            "extra_state": {},
        }

    @functools.cache  # noqa: B019
    def path(self, names):
        if ":" in names:
            return ":".join(map(self.path, names.split(":")))
        checkpoint_utils.torch_persistent_save(self.state(names), str(self.folder / f"{names}.pt"))
        return str(self.folder / f"{names}.pt")

    def flags(self, names):
        words = ["--task", "kaldi_speech", "--path", self.path(names)]
        return [*words, "--dictionary", self.dictionary_path]

    @torch.no_grad()
    def logits(self, name, key=None, values=None):
        """From fairseq's own model, on one utterance alone."""
        model = self.model(name)
        if name in ("s2t", "tdnn"):
            values = self.features[key] if values is None else values
            hidden = model.encoder(values[None], torch.tensor([len(values)]))["encoder_out"][0]
            return (model.encoder.ctc_proj(hidden) if name == "s2t" else hidden)[:, 0]
        values = self.audio[key] if values is None else values
        if name == "large":
            values = torch.nn.functional.layer_norm(values, values.shape)
        return model.get_logits(model(source=values[None], padding_mask=None))[:, 0]

    def words(self, name, key):
        path = self.logits(name, key).argmax(1).unique_consecutive()
        return " ".join(self.dictionary.string(path[path != 0], "letter").split())


def speech_zoo(folder, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # after each checkpoint, and slower than it
    return _zoo_in(folder)


@functools.cache
def _zoo_in(folder):
    (folder / "speech").mkdir()
    return SpeechZoo(folder / "speech")


def read_archive(path):
    matrices = {}
    with open(path, "rb") as archive:
        while key := b"".join(iter(lambda: archive.read(1).strip(), b"")):
            matrices[key.decode()] = torch.from_numpy(kaldi_matrices.parse(archive)).float()
    return matrices


def lines_of(letter, lines):
    """The text of fairseq's `H-` or `T-` lines, by key."""
    rows = (line.split("\t") for line in lines if line.startswith(f"{letter}-"))
    return {row[0][2:]: row[-1] for row in rows}
