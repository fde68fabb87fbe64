"""Builds each Triton kernel for an H100, through its wrapper and Triton's own argument handling."""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fairseq_plugin.kernels import Candidates, Forced, Norm, in_triton
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.state import Beam

run = triton.JITFunction.run


def build(kernel, *args, warmup, **kwargs):
    built = run(kernel, *args, warmup=True, **kwargs)  # all but the launch itself
    assert built.asm["cubin"]
    print(kernel.__name__, args[0].dtype)


absent_gpu = mock.Mock()
absent_gpu.get_current_target.return_value = GPUTarget("cuda", 90, 32)
absent_gpu.get_current_device.return_value = 0
triton.runtime.driver.set_active(absent_gpu)
triton.JITFunction.run = build
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    hidden, memory = torch.zeros(10, 1024, dtype=dtype), torch.zeros(50, 2048, dtype=dtype)
    cells = torch.zeros(2, 5, 64, dtype=torch.long)
    bias = None if dtype == torch.bfloat16 else torch.zeros(64, 16)
    plan = in_triton.plan_attention(cells, cells[:, 0, 0], 16, memory, bias)
    in_triton.attend(hidden, memory, plan)
    in_triton.add_norm(hidden, hidden, Norm(hidden[0], hidden[0], 1e-5))
    logits = torch.zeros(2, 5, 256_000 if dtype == torch.float16 else 32768, dtype=dtype)
    offsets, tokens = torch.zeros(2, 5), cells[:, :, 0]
    _, maxima = in_triton.normalise(logits.flatten(0, 1))
    forced = None if bias is None else Forced(tokens.bool(), tokens, logits[:, :, 0])
    in_triton.top_k(logits, offsets, 1 if bias is None else 10, maxima.view(2, 5, -1), forced)
for size in (1, 5):
    beam = Beam.allocate(Capacity(2, size, 64, 0, 0, torch.device("cpu")))
    survivors = Candidates(beam.scores, beam.tokens, beam.parents)
    in_triton.advance_beam(beam, survivors, beam.done, survivors, 64)
