"""Builds each Triton kernel for an H100, with the arguments that its wrapper really passes."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fairseq_plugin.kernels import Norm, in_triton

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}
TYPES |= {torch.int64: "*i64", int: "i32", float: "fp32"}


def build(kernel, *args, grid, warmup, num_warps=4, **constants):
    types = [TYPES[getattr(each, "dtype", type(each))] for each in args]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(kernel, signature, constants)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    assert built.asm["cubin"]
    print(kernel.__name__, types[0])


triton.JITFunction.run = build
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    hidden, memory = torch.zeros(10, 1024, dtype=dtype), torch.zeros(50, 2048, dtype=dtype)
    cells = torch.zeros(2, 5, 64, dtype=torch.long)
    in_triton.attend(hidden, memory, in_triton.plan_attention(cells, cells[:, 0, 0], 16, memory))
    in_triton.add_norm(hidden, hidden, Norm(hidden[0], hidden[0], 1e-5))
    in_triton.normalise(torch.zeros(10, 32768, dtype=dtype))
