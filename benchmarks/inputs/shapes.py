"""Gives a small trained model the size of a large one, and keeps what it translates.

Random weights never end a sentence, so they do not show what a user would see. A grown model
costs what a real one of its shape costs. Its matrices have low rank, so it flatters rounding.
"""

import re
import shutil
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.command import BenchmarkError, call_in_child
from benchmarks.inputs.cache import cached

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
STACKS = ("encoder", "decoder")


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    hidden: int
    words: int

    def __str__(self) -> str:
        return f"{self.layers} + {self.layers} layers, width {self.width:,}, {self.words:,} words"


SHAPES = {
    "small": Shape(3, 128, 4, 256, 10_000),
    "base": Shape(6, 512, 8, 2048, 32_768),
    "big": Shape(6, 1024, 16, 4096, 32_768),
    "nllb": Shape(12, 1024, 16, 4096, 256_000),
}


def grown(checkpoint: Path, data: Path, shape: Shape | int) -> tuple[Path, Path]:
    """Return the data and checkpoint of a pre-norm transformer in a larger shape.

    A number in place of the shape only adds words to the dictionary, which any model allows.
    """
    how = checkpoint, data, shape
    inputs = [checkpoint, *data.iterdir()]
    folder = cached("grown", inputs, lambda out: call_in_child(write_grown, *how, out), shape)
    return folder, folder / "model.pt"


def write_grown(checkpoint: Path, data: Path, shape: Shape | int, out: Path) -> None:
    import torch
    from fairseq import checkpoint_utils
    from fairseq.data.data_utils import infer_language_pair

    torch.manual_seed(0)
    state = checkpoint_utils.load_checkpoint_to_cpu(str(checkpoint), {"data": str(data)})
    config, task = state["cfg"]["model"], state["cfg"]["task"]
    weights = {name: tensor.float() for name, tensor in state["model"].items()}
    is_joined = getattr(config, "share_all_embeddings", False)

    words = shape.words if isinstance(shape, Shape) else shape
    added = words - len(weights["decoder.embed_tokens.weight"])
    weights = _with_more_words(weights, max(0, added), STACKS if is_joined else ("decoder",))
    if isinstance(shape, Shape):
        weights = _deepened(_widened(weights, config, shape), config, shape.layers)
        _describe(config, shape)
    # A tied matrix is stored once, as fairseq-train stores it.
    for name, tensor in weights.items():
        if torch.equal(tensor, embedding := weights["decoder.embed_tokens.weight"]):
            weights[name] = embedding
    state.pop("last_optimizer_state", None)
    torch.save(state | {"model": weights, "args": None}, out / "model.pt")

    for file in [*data.glob("dict.*.txt"), *data.glob("*.bin"), *data.glob("*.idx")]:
        shutil.copyfile(file, out / file.name)
    source, target = infer_language_pair(data)
    source, target = task.source_lang or source, task.target_lang or target
    for language in {source, target} if is_joined else {target}:
        with (out / f"dict.{language}.txt").open("a", encoding="utf-8") as dictionary:
            dictionary.writelines(f"unused{number} 0\n" for number in range(added))


def _with_more_words(weights: Weights, count: int, stacks: tuple[str, ...]) -> Weights:
    """The new words resemble <s>, which training has made unlikely."""
    import torch

    noise = torch.randn(count, 1024)  # Tied matrices get the same noise, and so stay equal.
    grown = dict(weights)
    for name, tensor in weights.items():
        if name.startswith(stacks) and re.search(r"embed_tokens|output_projection|fc_out", name):
            spread = noise[:, : tensor[0].numel()].reshape(count, *tensor.shape[1:])
            grown[name] = torch.cat([tensor, tensor[0] + spread * tensor.std() / 20])
    return grown


def _widened(weights: Weights, config: Namespace, shape: Shape) -> Weights:
    """Repeat every unit, and divide each weight among the copies of its input.

    A layer norm sees the same mean and variance as before, so the model computes the same scores.
    """
    import torch
    from fairseq.modules import SinusoidalPositionalEmbedding

    _check(config, shape)
    width, heads = config.decoder_embed_dim, config.decoder_attention_heads
    copies, head_copies = shape.width // width, shape.heads // heads

    def evenly(tensor: "Tensor", size: int) -> "Tensor":
        return tensor.repeat_interleave(size // tensor.size(-1), -1)

    def by_head(tensor: "Tensor") -> "Tensor":
        split = tensor.unflatten(-1, (heads, -1)).repeat_interleave(head_copies, -2)
        return evenly(split, shape.width // shape.heads).flatten(-2)

    def linear(module: str, tensor: "Tensor") -> "Tensor":
        if tensor.dim() == 2:
            inputs = shape.hidden if module == "fc2" else shape.width
            wide = by_head(tensor) if module == "out_proj" else evenly(tensor, inputs)
            tensor = (wide * tensor.size(1) / inputs).t()
        if module in ("out_proj", "fc1", "fc2"):
            tensor = evenly(tensor, shape.hidden if module == "fc1" else shape.width)
        else:
            # A longer head has a larger dot product, and attention divides by only its root.
            tensor = by_head(tensor) * ((head_copies / copies) ** 0.5 if module == "q_proj" else 1)
        return tensor.t().contiguous()

    weights = dict(weights)
    for stack in STACKS:
        # Sinusoids of another width are other numbers, so the old ones become a learned table.
        if weights.pop(f"{stack}.embed_positions._float_tensor", None) is not None:
            table = SinusoidalPositionalEmbedding.get_embedding(1024 + 2, width, padding_idx=1)
            weights[f"{stack}.embed_positions.weight"] = table
    for name, tensor in weights.items():
        if name.endswith("version"):
            continue
        if re.fullmatch(r"(q|k|v|out)_proj|fc\d", module := name.split(".")[-2]):
            weights[name] = linear(module, tensor)
        elif re.search(r"embed_tokens|output_projection|^decoder\.layer_norm", name):
            # Embeddings are scaled by the root of the width, and a logit sums over all copies.
            weights[name] = evenly(tensor / torch.tensor(copies).sqrt(), shape.width)
        else:
            weights[name] = evenly(tensor, shape.width)
    return weights


def _deepened(weights: Weights, config: Namespace, layers: int) -> Weights:
    """Add layers of random weights, whose outputs are too small to change a translation."""
    import torch

    deep = dict(weights)
    for name, tensor in weights.items():
        stack, is_first_layer, rest = name.partition(".layers.0.")
        if is_first_layer:
            for layer in range(getattr(config, f"{stack}_layers"), layers):
                scale = 1e-5 if re.search("out_proj|fc2", rest) else 0.02
                deep[f"{stack}.layers.{layer}.{rest}"] = torch.randn_like(tensor) * scale
    return deep


def _check(config: Namespace, shape: Shape) -> None:
    is_plain = all(getattr(config, f"{stack}_normalize_before", False) for stack in STACKS)
    if not is_plain or config.no_scale_embedding or getattr(config, "layernorm_embedding", False):
        raise BenchmarkError("only a plain pre-norm transformer can be given another shape")
    for stack in STACKS:
        layers, width, heads, hidden = (getattr(config, f"{stack}_{each}") for each in _SIZES)
        divides = not (shape.heads % heads or shape.hidden % hidden)
        if not divides or shape.width // shape.heads % (width // heads) or layers > shape.layers:
            raise BenchmarkError(f"the model's sizes do not divide those of the shape: {shape}")


_SIZES = ("layers", "embed_dim", "attention_heads", "ffn_embed_dim")  # in the order of `Shape`


def _describe(config: Namespace, shape: Shape) -> None:
    for stack in STACKS:
        setattr(config, f"{stack}_learned_pos", True)
        for name, size in zip(_SIZES, shape, strict=False):
            setattr(config, f"{stack}_{name}", size)
    config.decoder_input_dim = config.decoder_output_dim = shape.width
