"""fp32 products on tensor cores, as sums of fp16 products, where a card gains by that.

Each operand is the sum of a high and a low fp16 number. The product of the two low parts is less
than fp32's rounding, so three products remain, or two if the weights were stored in fp16.
"""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import Kernels, SplitWeight, for_device, in_pytorch, on_device
from fairseq_plugin.notices import notice

# The trial times a base model's first feed-forward product, for a default batch and for one of 32.
TIMED_WEIGHT, TIMED_ROWS = (2048, 512), (4096, 160)
# Errors grow with the length of a sum, so they are measured on a big model's longest.
CHECKED_WEIGHT, CHECKED_ROWS = (64, 4096), 16
# A timed product may have this relative error, which is about twice that of a plain sum in fp32.
TIMED_TOLERANCE = 2**-20
# Weights are split this many at a time, since an output layer may take gigabytes.
SPLIT_AT_ONCE = 2**22


def split(weight: Tensor, bias: Tensor | None) -> SplitWeight:
    """Scale each output's weights by a power of two, to the top of fp16's range, and split them.

    A bias that is longer than the weight adds outputs whose weights are zero.
    """
    bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
    high, low = (weight.new_zeros(len(bias), weight.size(1), dtype=torch.half) for _ in range(2))
    scales, count = torch.ones_like(bias), max(1, SPLIT_AT_ONCE // weight.size(1))
    for start in range(0, len(weight), count):
        rows = slice(start, min(start + count, len(weight)))
        _, exponents = weight[rows].abs().amax(1).clamp_(min=2**-100).frexp()
        scales[rows] = ((exponents + (127 - 14)) << 23).view(torch.float32)
        high[rows] = scaled = weight[rows] / scales[rows].unsqueeze(1)
        low[rows] = scaled.sub_(high[rows])
    return SplitWeight(high, low if low.any() else None, scales, bias)


@functools.cache
def are_better(device: torch.device) -> bool:
    """Try the route on this card, and log which one will run."""
    with on_device(device), torch.no_grad():
        objection = _objection(for_device(device, torch.float32), device)
    if objection:
        notice(f"fp32 products run in plain fp32, since sums of fp16 products {objection}")
    else:
        notice("fp32 products run on tensor cores, as sums of fp16 products")
    return not objection


def _objection(kernels: Kernels, device: torch.device) -> str | None:
    if kernels is in_pytorch:
        return "need Triton"
    chance = torch.Generator().manual_seed(0)  # the user's own random numbers stay as they were

    def drawn(*shape: int) -> Tensor:
        # Positive numbers show up rounding toward zero, which mixed signs would hide.
        return torch.rand(shape, generator=chance, device="cpu")

    weight, inputs = drawn(*CHECKED_WEIGHT), drawn(CHECKED_ROWS, CHECKED_WEIGHT[1])
    exact, on_card = inputs.double() @ weight.double().T, (inputs.to(device), weight.to(device))
    found = kernels.split_linear(on_card[0], split(on_card[1], None), None)
    if "split_linear" in getattr(kernels, "failed", ()):
        return "fail on this card"
    # The yardstick is the plainest sum in fp32, one term after another.
    plain = (inputs.unsqueeze(1) * weight).numpy().cumsum(2)[:, :, -1]
    if not (found.cpu() - exact).norm() <= (torch.from_numpy(plain) - exact).norm():
        return "are less exact on this card"
    return _objection_at_full_size(kernels, device)


def _objection_at_full_size(kernels: Kernels, device: torch.device) -> str | None:
    chance = torch.Generator(device).manual_seed(0)
    weight = torch.randn(TIMED_WEIGHT, generator=chance, device=device)
    parts, products = split(weight, None), []
    for rows in TIMED_ROWS:
        inputs = torch.randn(rows, weight.size(1), generator=chance, device=device)
        products.append(functools.partial(kernels.split_linear, inputs, parts, None))
        products.append(functools.partial(functional.linear, inputs, weight))
        # More rows get other tiles, and so other instructions, than the trial has checked so far.
        # So do weights that were stored in fp16.
        for each in (weight, weight.half().float()):
            exact = inputs.double() @ each.double().T
            error = kernels.split_linear(inputs, split(each, None), None) - exact
            if not error.norm() <= TIMED_TOLERANCE * exact.norm():
                return "are less exact on this card"
    if "split_linear" in getattr(kernels, "failed", ()):
        return "fail on this card"
    times = _milliseconds(products)
    is_faster = all(ours < plain for ours, plain in zip(times[::2], times[1::2], strict=True))
    return None if is_faster else "are no faster on this card"


def _milliseconds(products: Sequence[Callable[[], Tensor]], repeats: int = 15) -> list[float]:
    """Time each on the device. The long ones come first, so that the host gets ahead of it."""
    marks = []
    for product in products:
        marks.append([torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)])
        marks[-1][0].record()
        for mark in marks[-1][1:]:
            product()
            mark.record()
    marks[-1][-1].synchronize()
    return [statistics.median(map(torch.cuda.Event.elapsed_time, own, own[1:])) for own in marks]
