"""A corpus of two made-up languages, and the tiny models that fairseq-train makes of it."""

import sys
from pathlib import Path

from benchmarks import BUILD
from benchmarks.command import Word, run, script
from benchmarks.inputs.cache import cached
from benchmarks.inputs.sample import write_lines
from benchmarks.inputs.toy_languages import ToyLanguages

SENTENCES = {"train": 10_000, "valid": 100, "test": 1000, "long": 4000}
LONG_WORDS = 15  # the least that a line of the subset `long` has

_LAYERS = """
    --share-decoder-input-output-embed
    --encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128
    --decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 128
    --encoder-attention-heads 4 --decoder-attention-heads 4
"""
_PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
_LSTM = """
    --arch lstm --share-decoder-input-output-embed --encoder-bidirectional
    --encoder-embed-dim 128 --encoder-hidden-size 128
    --decoder-embed-dim 128 --decoder-hidden-size 256 --decoder-out-embed-dim 128
"""
_CMLM = "--arch cmlm_transformer --task translation_lev --noise random_mask --criterion nat_loss"
# Each model's flags, and its number of updates.
RECIPES = {
    "transformer": (f"--arch transformer {_LAYERS} {_PRE_NORM} --lr 0.01", 500),
    "postnorm": (f"--arch transformer {_LAYERS} --lr 0.005", 500),
    "lstm": (f"{_LSTM} --lr 0.01", 300),
    "cmlm": (f"{_CMLM} {_LAYERS} {_PRE_NORM} --lr 0.01", 1000),
}
_TRAINING = """
    --dropout 0 --optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --warmup-updates 50
    --lr-scheduler polynomial_decay --max-tokens 640 --seed 1 --cpu --distributed-world-size 1
    --num-workers 0 --disable-validation --no-epoch-checkpoints --no-save-optimizer-state
    --log-format simple
"""
# This is fairseq-train. A CMLM would share one dictionary by default, which no flag turns off.
_TRAIN = """
from fairseq_cli.train import cli_main
cli_main(lambda parser: parser.set_defaults(share_all_embeddings=False))
"""


def corpus() -> Path:
    """Return a folder with the text, as train.src, train.tgt and so on, and binarised in bin/."""
    return cached("toy-corpus", [], _write_corpus, SENTENCES)


def trained(name: str) -> Path:
    """Return the checkpoint of one of the `RECIPES`."""
    data, (recipe, updates) = corpus() / "bin", RECIPES[name]
    flags = f"{recipe} {_TRAINING} --total-num-update {updates} --max-update {updates}".split()

    def train(out: Path) -> None:
        print(f"Training a tiny {name}, which is kept for later runs ...", file=sys.stderr)
        run([sys.executable, "-c", _TRAIN, data, *flags, "--save-dir", out], BUILD / "train.log")

    return cached(f"toy-{name}", data.glob("train.*"), train, flags) / "checkpoint_last.pt"


def binarise(folder: Path, subsets: list[str]) -> Path:
    """Make bin/ of the subsets' .src and .tgt files. The first gives the dictionaries."""
    data, (first, *others) = folder / "bin", subsets
    command: list[Word] = [script("fairseq-preprocess"), "-s", "src", "-t", "tgt"]
    command += ["--destdir", data, "--trainpref", folder / first]
    run([*command, "--testpref", ",".join(str(folder / each) for each in others)])
    # fairseq calls them test, test1, test2 and so on.
    renamed = {
        file: file.with_name(subset + "".join(file.suffixes))
        for number, subset in enumerate(others)
        for file in data.glob(f"test{number or ''}.*")
    }
    for file, name in renamed.items():
        file.rename(name)
    return data


def _write_corpus(out: Path) -> None:
    languages = ToyLanguages(seed=1)
    for subset, count in SENTENCES.items():
        pairs: list[tuple[str, str]] = []
        while len(pairs) < count:
            source, target = languages.sentence_pair()
            if subset != "long" or len(source.split()) >= LONG_WORDS:
                pairs.append((source, target))
        write_lines(out / f"{subset}.src", [source for source, _ in pairs])
        write_lines(out / f"{subset}.tgt", [target for _, target in pairs])
    binarise(out, ["train", "test", "valid", "long"])
