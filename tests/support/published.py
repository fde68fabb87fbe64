"""Tiny stand-ins for Meta's published models, under the file names of docs/models.md."""

import copy
import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from fairseq.data import Dictionary
from speech_zoo import WIDTH

LETTERS = "abcdefghijklmnopqrs"  # with the mark for a space, as many symbols as the zoo has words
INPUT = ["a bad cab", "rain falls on a green field"]
TABLES = ("encoder.embed_tokens", "decoder.embed_tokens", "decoder.output_projection")
NLLB_LANGUAGES = ["ace_Arab", "deu_Latn", "eng_Latn", "fra_Latn"]
# Some of the settings that the `nllb` branch stores for a dense model.
NLLB_SETTINGS = {"moe_freq": 0, "moe_expert_count": 0, "moe_second_expert_policy": "sampling"}
NLLB_SETTINGS |= {"alibi": False, "use_stable_embedding": False, "moe_eom": 0.0, "world_size": 8}
MMS_LETTERS = {"eng": "|abcdefg", "fra": "|éxyz"}


def write(path, lines):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_dictionary(path, symbols):
    write(path, [f"{symbol} 1" for symbol in symbols])


def write_sentencepiece(path):
    """Write a model whose pieces are single letters, and return those."""
    with open(path, "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([LETTERS]), model_writer=file, model_type="char", minloglevel=2
        )
    return ["▁", *LETTERS]


def text_model(zoo, name, more_rows=0, model=(), **task):
    """Return a checkpoint of the zoo, with more symbols and other settings."""
    state = torch.load(zoo.path(name), weights_only=False)
    chance = torch.Generator().manual_seed(0)
    for table in TABLES:
        weights = state["model"][f"{table}.weight"]
        rows = torch.randn(more_rows, weights.size(1), generator=chance) * weights.std()
        state["model"][f"{table}.weight"] = torch.cat([weights, rows])
    stored = state["cfg"]["task"]
    (vars(stored) if isinstance(stored, Namespace) else stored).update(data="/gone", **task)
    vars(state["cfg"]["model"]).update(model)
    return state


def nllb(zoo, **settings):
    task = {"langs": NLLB_LANGUAGES, "lang_pairs": ["eng_Latn-deu_Latn"]}
    task |= {"add_data_source_prefix_tags": True, "source_lang": None, "target_lang": None}
    return text_model(zoo, "multilingual", 2 + 3, NLLB_SETTINGS | settings, **task)


def mbart_50(zoo):
    """Return a checkpoint in the old format, whose flags name an architecture of Meta's own."""
    state = text_model(zoo, "mbart")
    flags = vars(text_model(zoo, "multilingual")["cfg"]["task"]) | {"_name": None}
    model = vars(state["cfg"]["model"])
    flags |= {key: model[key] for key in model if "langtok" not in key and key != "lang_pairs"}
    flags |= {"task": "translation_multi_simple_epoch", "arch": "denoising_large"}
    flags |= {"langs": None, "lang_dict": "/gone/langs.txt", "lang_tok_style": "mbart"}
    del flags["_name"]
    return state | {"args": Namespace(**flags), "cfg": None}


def mms(speech, adapters=1):
    """Return wav2vec 2.0 as git main stores it with adapters, and weights for each language."""
    state = copy.deepcopy(speech.state("large"))
    state["cfg"]["model"] |= {"layer_type": "trf_adp", "adp_num": adapters, "adp_dim": 4}
    state["cfg"]["task"] |= {"multi_corpus_keys": "all", "rebuild_batches": True}
    shapes = {"ln_W": [16], "ln_b": [16], "W_a": [4, 16], "b_a": [4], "W_b": [16, 4], "b_b": [16]}
    torch.manual_seed(0)

    def random_adapters():
        layers = [f"w2v_encoder.w2v_model.encoder.layers.{n}.adapter_layer" for n in range(2)]
        return {
            f"{layer}.{name}": torch.randn(adapters, *shape) / 2
            for layer in layers
            for name, shape in shapes.items()
        }

    state["model"] |= random_adapters()
    state["task_state"], state["adapter"] = {"target_dictionary": speech.dictionary}, {}
    for language, letters in MMS_LETTERS.items():
        dictionary = Dictionary()
        for letter in letters:
            dictionary.add_symbol(letter)
        bias = torch.tensor([0, -99, -99, -99.0] + [0] * len(letters))  # no pad, EOS or unk
        output = {"weight": torch.randn(len(dictionary), 16), "bias": bias}
        weights = random_adapters() | {f"w2v_encoder.proj.{key}": output[key] for key in output}
        state["adapter"][language] = {
            "model": weights,
            "task_state": {"target_dictionary": dictionary},
        }
    return state


def write_all(zoo, speech):
    """Write every stand-in into the working directory."""
    write("input.txt", INPUT)
    texts = ("nllb", "m2m", "wmt19", "mbart", "mbart50", "bart.large.cnn")
    for folder in (*texts, "wav2vec", "hubert", "mms", "s2t"):
        Path(folder).mkdir()

    pieces = write_sentencepiece("nllb/flores200_sacrebleu_tokenizer_spm.model")
    write_dictionary("nllb/dictionary.txt", pieces)
    torch.save(nllb(zoo), "nllb/checkpoint.pt")

    write_sentencepiece("m2m/spm.128k.model")
    fillers = [f"madeupwordforbt{number}" for number in range(8)]
    write_dictionary("m2m/model_dict.128k.txt", [*pieces, "__de__", "__en__", *fillers])
    task = {"langs": None, "lang_dict": "/gone/langs.txt", "lang_pairs": "en-de,de-en"}
    task |= {"fixed_dictionary": "/gone/dict.txt", "source_lang": None, "target_lang": None}
    torch.save(text_model(zoo, "multilingual", 8, **task), "m2m/418M_last_checkpoint.pt")

    write("wmt19/bpecodes", ["x y 7"])
    for language in ("en", "de"):
        words = [letter + mark for letter in "abcdefglnr" for mark in ("", "@@")]
        write_dictionary(f"wmt19/dict.{language}.txt", words)
    for number, name in enumerate(("postnorm", "prenorm"), 1):
        state = text_model(zoo, name, source_lang="en", target_lang="de")
        torch.save(state, f"wmt19/model{number}.pt")

    write_sentencepiece("mbart/sentence.bpe.model")
    write_dictionary("mbart/dict.txt", pieces)
    torch.save(text_model(zoo, "mbart", langs="en_XX,ro_RO"), "mbart/model.pt")

    write_sentencepiece("mbart50/sentence.bpe.model")
    write("mbart50/ML50_langs.txt", ["en_XX", "ro_RO"])
    for language in ("en_XX", "ro_RO"):
        write_dictionary(f"mbart50/dict.{language}.txt", pieces)
    torch.save(mbart_50(zoo), "mbart50/model.pt")

    # GPT-2 writes a space as Ġ, and fairseq's dictionary lists GPT-2's ids.
    numbers = {each: number for number, each in enumerate("Ġ" + LETTERS)}
    write("bart.large.cnn/encoder.json", [json.dumps(numbers)])
    write("bart.large.cnn/vocab.bpe", ["#version: 0.2"])
    for language in ("xx", "yy"):
        write_dictionary(f"bart.large.cnn/dict.{language}.txt", range(20))
    bart = text_model(zoo, "bart")
    for table in TABLES:  # the hub can decode only GPT-2's ids
        bart["model"][f"{table}.weight"][[0, 3]] = 0
    torch.save(bart, "bart.large.cnn/model.pt")

    speech.data(Path("audio"), feats_scp=None)
    for name in ("wav2vec", "hubert"):
        write_dictionary(f"{name}/dict.ltr.txt", speech.dictionary.symbols[4:])
        torch.save(speech.state(name), f"{name}/model.pt")
    torch.save(mms(speech), "mms/mms1b_all.pt")

    write_dictionary("s2t/spm_unigram.txt", speech.dictionary.symbols[4:])
    rows = ["id\taudio\tn_frames\ttgt_text"]
    for key, features in list(speech.features.items())[:2]:
        np.save(f"s2t/{key}.npy", features.numpy())
        rows.append(f"{key}\ts2t/{key}.npy\t{len(features)}\tA")
    write("s2t/test.tsv", rows)
    vocabulary = f"vocab_filename: {speech.dictionary_path}"
    write("s2t/config.yaml", [vocabulary, f"input_feat_per_channel: {WIDTH}"])
    torch.save(speech.state("headless"), "s2t/checkpoint.pt")
