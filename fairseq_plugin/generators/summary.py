"""The log line that says what will decode: generator, engine, kernels, device and precision."""

from typing import Any

import torch

from fairseq_plugin import kernels
from fairseq_plugin.generators.registry import GeneratorRequest

PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def summary(name: str, generator: Any, request: GeneratorRequest) -> str:
    # Our generators say, for each of their models, whether it runs on the fast engine.
    is_fast = getattr(generator, "is_fast", [])
    engines = dict.fromkeys("fast" if each else "generic" for each in is_fast)
    weight = next((each for model in request.models for each in model.parameters()), torch.empty(0))
    device, precision = str(weight.device), PRECISIONS.get(weight.dtype, str(weight.dtype))
    library = "pytorch"
    if any(is_fast) or (is_fast and weight.is_cpu):
        module: Any = kernels.for_device(weight.device, weight.dtype)
        library = module.__name__.rpartition(".in_")[2]
    if weight.is_cuda:
        device += f" ({torch.cuda.get_device_name(weight.device)})"
    if any(is_fast) and request.options.quantize != "none":
        precision = request.options.quantize
    elif request.context.allows_rounding and weight.dtype == torch.float32:
        is_rounded = any(is_fast) and library == "native" and name in ("beam", "greedy", "score")
        precision = "int16" if is_rounded else "fp32 (half precision would be slower on a CPU)"
    return (
        f"generator: {name}, engine: {' and '.join(engines) or 'its own'}, kernels: {library}, "
        f"device: {device}, precision: {precision}"
    )
