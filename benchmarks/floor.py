"""The floor: the time of a decode's matrix products on our kernels, and of nothing else.

It leaves out attention, norms, the search and packing the weights. Every batch is full, with no
padding, one row for a sentence's first step, and no row for a sentence that has ended.
"""

import re
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.command import Run

# The products that are fused into one, by their modules' names in the checkpoint.
_SOURCE_PRODUCTS = ["encoder_attn.k_proj encoder_attn.v_proj"]
_SELF_ATTENTION = ["self_attn.q_proj self_attn.k_proj self_attn.v_proj", "self_attn.out_proj"]
_ENCODER_PRODUCTS = [*_SELF_ATTENTION, "fc1", "fc2"]
_STEP_PRODUCTS = [*_SELF_ATTENTION, "encoder_attn.q_proj", "encoder_attn.out_proj", "fc1", "fc2"]


class Work(NamedTuple):
    sentences: int
    beam: int
    source_rows: int
    target_rows: int


def work_of(run: Run) -> Work:
    """Read it from whole n-best lists: a search ends with the longest of its hypotheses."""
    steps: dict[int, int] = {}
    for number, scores in run.lines("P"):
        steps[number] = max(steps.get(number, 0), len(scores.split()))
    beam = max(map(len, run.hypotheses.values()))
    source_rows = sum(len(text.split()) + 1 for _, text in run.lines("S"))
    return Work(len(steps), beam, source_rows, sum(1 + beam * (n - 1) for n in steps.values()))


def seconds(
    checkpoint: Path,
    work: Work,
    batch_size: int,
    backend: str,
    device: str = "cpu",
    dtype: str = "float32",
) -> float:
    """Time one batch's products, and scale that to the work. This imports torch."""
    import torch

    from fairseq_plugin.kernels.linear import Linear

    weights = torch.load(checkpoint, map_location="cpu", weights_only=False, mmap=True)["model"]
    once = _matrices(weights, "encoder", _ENCODER_PRODUCTS)
    once += _matrices(weights, "decoder", _SOURCE_PRODUCTS)
    each_step = _matrices(weights, "decoder", _STEP_PRODUCTS)
    each_step.append([weights["decoder.output_projection.weight"]])
    batch_size, total = min(batch_size, work.sentences), 0.0
    for matrices, rows, all_rows in [
        (once, work.source_rows * batch_size // work.sentences, work.source_rows),
        (each_step, work.beam * batch_size, work.target_rows),
    ]:
        how: dict[str, Any] = {"backend": backend}
        place: dict[str, Any] = {"device": device, "dtype": getattr(torch, dtype)}
        products = [
            (Linear(weight, None, **how), torch.randn(rows, weight.size(1), **place))
            for weight in (torch.cat(parts).to(**place) for parts in matrices)
        ]
        with torch.inference_mode():
            total += median(_time(products) for _ in range(9)) * all_rows / rows
    return total


def _time(products: list[tuple[Any, Any]]) -> float:
    start = time.perf_counter()
    for linear, inputs in products:
        outputs = linear(inputs)
    outputs[0, 0].item()  # this waits for a GPU
    return time.perf_counter() - start


def _matrices(weights: Any, stack: str, products: list[str]) -> list[list[Any]]:
    depth = sum(bool(re.fullmatch(rf"{stack}\.layers\.\d+\.fc1\.weight", name)) for name in weights)
    return [
        [weights[f"{stack}.layers.{layer}.{name}.weight"] for name in product.split()]
        for layer in range(depth)
        for product in products
    ]
