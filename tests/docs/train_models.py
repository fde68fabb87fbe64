"""Write tests/docs/files, which the manual's examples read: `python tests/docs/train_models.py`.

The files are committed, since training gives other weights on another processor, and the manual
shows scores. The translation models know only the small grammar below, in lower and mixed case.
The speech model hears each letter as a tone.
"""

import gzip
import io
import random
import shutil
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch
from subword_nmt import apply_bpe, learn_bpe

FILES = Path(__file__).with_name("files")


def choices(text):
    """Parse `english=German/other German, ...`. A phrase's first translation is the likeliest."""
    pairs = (each.strip().split("=") for each in text.split(","))
    return [(english, german.split("/")) for english, german in pairs]


SUBJECTS = choices("""
    a dog=ein Hund, a man=ein Mann, a woman=eine Frau, a child=ein Kind, a cat=eine Katze,
    a girl=ein Mädchen, a boy=ein Junge, the dog=der Hund, the man=der Mann, the woman=die Frau,
    a small dog=ein kleiner Hund, an old man=ein alter Mann, a young woman=eine junge Frau,
    a cyclist=ein Radfahrer
""")
VERBS = choices("""
    runs=rennt/läuft, sings=singt, sleeps=schläft, plays=spielt, waits=wartet, jumps=springt/hüpft,
    rides a bike=fährt auf einem Fahrrad/fährt auf einem Rad, reads a book=liest ein Buch,
    rides a motorcycle=fährt auf einem Motorrad, eats an apple=isst einen Apfel,
    wears a hat=trägt einen Hut, throws a ball=wirft einen Ball, drinks water=trinkt Wasser
""")
PLACES = choices("""
    in the park=im Park, on the beach=am Strand, in the snow=im Schnee, at home=zu Hause/daheim,
    on the street=auf der Straße, in the garden=im Garten
""")
SPLIT_WORDS = {"cyclist", "radfahrer"}  # The BPE codes keep every other word in one piece.
TEST = [
    ("a man reads a book in the park .", "ein mann liest ein buch im park ."),
    ("a small dog runs on the beach .", "ein kleiner hund rennt am strand ."),
]
TRAINING = """
    -s en -t de --share-all-embeddings --dropout 0 --label-smoothing 0.02
    --encoder-layers 2 --encoder-embed-dim 32 --encoder-ffn-embed-dim 64
    --decoder-layers 2 --decoder-embed-dim 32 --decoder-ffn-embed-dim 64
    --encoder-attention-heads 2 --encoder-normalize-before
    --decoder-attention-heads 2 --decoder-normalize-before
    --optimizer adam --lr 0.01 --clip-norm 1 --warmup-updates 30 --lr-scheduler polynomial_decay
    --max-tokens 400 --cpu --distributed-world-size 1 --num-workers 0 --disable-validation
    --no-epoch-checkpoints --no-save-optimizer-state --log-format none
"""
TRANSFORMER = "--arch transformer --criterion label_smoothed_cross_entropy"
CMLM = "--arch cmlm_transformer --task translation_lev --noise random_mask --criterion nat_loss"
MODELS = {
    "model": (TRANSFORMER, 600),
    "other": (f"{TRANSFORMER} --seed 2", 400),
    "cmlm": (CMLM, 800),
}
LETTERS = "|ABCDEFGHIJKLMNOPQRSTUVWXYZ"
CLIPS = {"dog": "A DOG RUNS IN THE PARK", "woman": "THE WOMAN SINGS"}


def sentence_pair(draw, is_cased):
    phrases = [draw.choice(each) for each in (SUBJECTS, VERBS, PLACES)][: draw.choice([2, 3])]
    english = " ".join(phrase for phrase, _ in phrases)
    german = " ".join(each[-(draw.random() < 0.25)] for _, each in phrases)
    lines = (f"{english} .", f"{german} .")
    return tuple(line[0].upper() + line[1:] if is_cased else line.lower() for line in lines)


def fairseq(command):
    sys.argv = command.split()
    import_module(f"fairseq_cli.{sys.argv[0]}").cli_main()


def write_text(work):
    draw = random.Random(1)
    subsets = {
        "train": [sentence_pair(draw, is_cased=bool(n % 2)) for n in range(6000)],
        "valid": [sentence_pair(draw, is_cased=False) for _ in range(20)],
        "test": TEST + [sentence_pair(draw, is_cased=False) for _ in range(38)],
    }
    words = {word for pair in subsets["train"] for line in pair for word in line.split()}
    whole = "\n".join(sorted(word for word in words if word.lower() not in SPLIT_WORDS))
    learn_bpe.learn_bpe(io.StringIO(whole), codes := io.StringIO(), 1000, min_frequency=1)
    (FILES / "bpe.codes").write_text(codes.getvalue())
    bpe = apply_bpe.BPE(codes)
    for side, language in enumerate(["en", "de"]):
        for subset, pairs in subsets.items():
            lines = [f"{bpe.segment(pair[side])}\n" for pair in pairs]
            (work / f"{subset}.{language}").write_text("".join(lines))
            if subset == "train":
                packed = gzip.compress("".join(lines[:1000]).encode(), mtime=0)
                (FILES / f"train.{language}.gz").write_bytes(packed)
    (FILES / "text.en").write_text("".join(f"{english}\n" for english, _ in subsets["test"]))
    shutil.copy(work / "test.en", FILES / "input.en")
    shutil.copy(work / "test.de", FILES / "reference.de")
    prefixes = " ".join(f"--{subset}pref {work / subset}" for subset in subsets)
    fairseq(f"preprocess -s en -t de --joined-dictionary {prefixes} --destdir {work}/bin")
    unwanted = shutil.ignore_patterns("train.*", "*.log")
    shutil.copytree(work / "bin", FILES / "DATA", ignore=unwanted, dirs_exist_ok=True)


def train_translation(work, name, flags, updates):
    flags += f" --max-update {updates} --total-num-update {updates} --save-dir {work / name}"
    fairseq(f"train {work}/bin {TRAINING} {flags}")
    full = torch.load(work / name / "checkpoint_last.pt", weights_only=False)
    state = {"cfg": full["cfg"], "optimizer_history": full["optimizer_history"], "extra_state": {}}
    state["cfg"]["task"]["data"] = state["cfg"]["model"].data = "DATA"
    state["cfg"]["checkpoint"]["save_dir"] = state["cfg"]["model"].save_dir = "."
    state["model"] = {key: weights.half() for key, weights in full["model"].items()}
    torch.save(state, FILES / f"{name}.pt")


def as_tones(words):
    """Give each letter 60 ms of its own pitch, and 20 ms of silence."""
    times = np.arange(1280) / 16000
    pitches = [300 + 250 * LETTERS.index(letter) for letter in words.replace(" ", "|") + "|"]
    tones = [np.sin(2 * np.pi * pitch * times) * (times < 0.06) / 2 for pitch in pitches]
    return np.concatenate(tones).astype(np.float32)


def train_speech(work):
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    import speech_zoo

    speech_zoo.LETTERS = LETTERS
    zoo = speech_zoo.SpeechZoo(work)
    model = zoo.model("wav2vec")
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    model.w2v_encoder.freeze_finetune_updates = model.w2v_encoder.num_updates = 0
    for _ in range(400):
        for words in CLIPS.values():
            output = model(source=torch.from_numpy(as_tones(words))[None], padding_mask=None)
            scores = model.get_logits(output)[:, 0]
            letters = [zoo.dictionary.index(each) for each in words.replace(" ", "|") + "|"]
            frames = torch.tensor([[each, each, each, 0] for each in letters]).flatten()
            torch.nn.functional.cross_entropy(scores, frames[: len(scores)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(zoo.state("wav2vec"), FILES / "speech.pt")
    shutil.copy(zoo.dictionary_path, FILES)
    (FILES / "audio").mkdir(exist_ok=True)
    for key, words in CLIPS.items():
        soundfile.write(FILES / f"audio/{key}.flac", as_tones(words), 16000)
    (FILES / "audio/text").write_text("".join(f"{key} {words}\n" for key, words in CLIPS.items()))
    known = ["<s>", "</s>", *sorted({*" ".join(CLIPS.values()).split()})]
    unigrams = "".join(f"-1 {word}\n" for word in known)
    arpa = f"\\data\\\nngram 1={len(known)}\n\n\\1-grams:\n{unigrams}\n\\end\\\n"
    (FILES / "lm.arpa").write_text(arpa)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write_text(Path(scratch))
        for name, (flags, updates) in MODELS.items():
            train_translation(Path(scratch), name, flags, updates)
        train_speech(Path(scratch))
