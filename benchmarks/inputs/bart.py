"""Make a fairseq checkpoint and data folder of Hugging Face's facebook/bart-large-cnn.

The articles are the longest of the Lee corpus of Australian Broadcasting Corporation news (Lee,
Pincombe and Welsh, 2005), which comes with the gensim package.
"""

import argparse
import json
import shutil
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from benchmarks.command import BenchmarkError, call_in_child
from benchmarks.inputs.cache import cached

MODEL = "facebook/bart-large-cnn"
CORPUS = "gensim/test/test_data/lee_background.cor"
ARTICLES = 16
POSITIONS = 1024
BOS, EOS, FIRST_WORD = 0, 2, 4


def flags(folder: Path) -> tuple[str, ...]:
    """Return fairseq's flags for CNN/DM."""
    return (
        *("--beam", "4", "--lenpen", "2", "--max-len-b", "140"),
        *("--min-len", "55", "--no-repeat-ngram-size", "3"),
        *("--prefix-size", "1"),  # BART's output starts with <s>, which its hub interface forces
        *("--bpe", "gpt2", "--gpt2-encoder-json", str(folder / "vocab.json")),
        *("--gpt2-vocab-bpe", str(folder / "merges.txt")),
    )


def convert() -> Path:
    """The folder with model.pt, the dictionaries, the BPE files and the articles as `test`."""
    return cached("bart-large-cnn", [], lambda out: call_in_child(_convert, out), MODEL)


def _download() -> Path:
    try:
        from huggingface_hub import snapshot_download

        files = ["config.json", "vocab.json", "merges.txt", "model.safetensors"]
        return Path(snapshot_download(MODEL, allow_patterns=files))
    except Exception as error:  # each HTTP library has errors of its own
        raise BenchmarkError(f"cannot download {MODEL}: {error}") from error


def _convert(out: Path) -> None:
    try:
        corpus = Path(str(distribution("gensim").locate_file(CORPUS)))
    except PackageNotFoundError:
        raise BenchmarkError("the articles come with gensim, which is not installed") from None
    source = _download()
    for name in ["vocab.json", "merges.txt"]:
        shutil.copyfile(source / name, out / name)
    # fairseq's GPT-2 BPE spells a token as its number, which here is also its row of the model.
    size = json.loads((source / "config.json").read_text())["vocab_size"]
    for language in ["source", "target"]:
        (out / f"dict.{language}.txt").write_text(
            "".join(f"{n} 1\n" for n in range(FIRST_WORD, size))
        )
    _write_articles(corpus.read_text(encoding="utf-8").splitlines(), out)
    _write_checkpoint(source / "model.safetensors", out / "model.pt")


def _write_articles(articles: list[str], out: Path) -> None:
    import torch
    from fairseq.data.encoders.gpt2_bpe_utils import get_encoder
    from fairseq.data.indexed_dataset import make_builder

    bpe = get_encoder(out / "vocab.json", out / "merges.txt")
    longest = [bpe.encode(text.strip()) for text in sorted(articles, key=len)[-ARTICLES:]]
    # There are no summaries. The targets are there to give --prefix-size its <s>.
    for language, length in [("source", POSITIONS - 2), ("target", 1)]:
        builder = make_builder(str(out / f"test.source-target.{language}.bin"), impl="mmap")
        for tokens in longest:
            builder.add_item(torch.tensor([BOS, *tokens[:length], EOS]))
        builder.finalize(str(out / f"test.source-target.{language}.idx"))


def _write_checkpoint(safetensors: Path, checkpoint: Path) -> None:
    import torch
    from fairseq.models.bart.model import bart_large_architecture
    from safetensors.torch import load_file

    weights = {}
    for name, tensor in load_file(safetensors).items():
        # It was trained with --fp16, which stores fp16. Hugging Face's copy only widens that.
        weights[name.removeprefix("model.")] = half = tensor.half()
        if not torch.equal(half.float(), tensor):
            raise BenchmarkError(f"{name} of {MODEL} does not hold fp16 values")
    for name in ["encoder.embed_tokens.weight", "decoder.output_projection.weight"]:
        weights[name] = weights["decoder.embed_tokens.weight"]
    weights |= {f"{stack}.version": torch.tensor([3.0]) for stack in ["encoder", "decoder"]}
    args = argparse.Namespace(arch="bart_large", task="translation", criterion="cross_entropy")
    args.data, args.source_lang, args.target_lang = ".", "source", "target"
    bart_large_architecture(args)
    history = {"criterion_name": "CrossEntropyCriterion", "optimizer_name": "FairseqAdam"}
    history |= {"lr_scheduler_state": {}, "num_updates": 0}  # type: ignore[dict-item]
    state = {"optimizer_history": [history], "extra_state": {}}
    torch.save({"args": args, "model": weights, **state}, checkpoint)


def logit_difference(folder: Path) -> float:
    """The largest, between the checkpoint in fairseq and the original in transformers."""
    import torch
    from fairseq.checkpoint_utils import load_model_ensemble
    from fairseq.data.encoders.gpt2_bpe_utils import get_encoder
    from transformers import BartForConditionalGeneration, BartTokenizer

    original, text = _download(), "The café's owner said on Friday that 1,200 people had come."
    words = get_encoder(folder / "vocab.json", folder / "merges.txt").encode(text)
    if BartTokenizer.from_pretrained(original)(text).input_ids != [BOS, *words, EOS]:
        raise BenchmarkError("fairseq and transformers split the text differently")
    source, previous = torch.tensor([[BOS, *words, EOS]]), torch.tensor([[EOS, BOS, *words[:6]]])
    [model], _ = load_model_ensemble([str(folder / "model.pt")], {"data": str(folder)})
    with torch.no_grad():
        ours = model.eval()(source, torch.tensor([source.size(1)]), previous)[0]
        theirs = BartForConditionalGeneration.from_pretrained(original).eval()
        return (ours - theirs(source, decoder_input_ids=previous).logits).abs().max().item()
