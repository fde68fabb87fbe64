"""Builds each Triton kernel for a GPU that is not there, through its wrapper, at real sizes.

The argument is the card's compute capability. Each line of output names a kernel that was built.
"""

import sys
from unittest import mock

import numpy as np
import torch
import triton
from torch.nn import functional
from triton.backends.compiler import GPUTarget

from fairseq_plugin import kernels
from fairseq_plugin.kernels import in_triton, tensor_cores
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.state import Beam

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most that a program may have
capability, run = int(sys.argv[1]), triton.JITFunction.run


def build(kernel, *args, warmup, **kwargs):
    built = run(kernel, *args, warmup=True, **kwargs)  # all but the launch itself
    assert built.asm["cubin"]
    assert built.metadata.shared <= SHARED_MEMORY[capability]
    if kernel.__name__ == "add_norm_kernel":  # It overwrites what other warps may have to read.
        assert "bar.sync" in built.asm["ptx"].partition("st.global")[0]
    print(kernel.__name__)


absent_gpu = mock.Mock()
absent_gpu.get_current_target.return_value = GPUTarget("cuda", capability, 32)
absent_gpu.get_current_device.return_value = 0
triton.runtime.driver.set_active(absent_gpu)
triton.JITFunction.run = build

for dtype, size in [(torch.float32, 5), (torch.float16, 5), (torch.bfloat16, 1)]:
    beam = Beam.allocate(Capacity(2, size, 64, 0, 0, torch.device("cpu")))
    has_options = dtype != torch.float16
    hidden, projected = (torch.zeros(2 * size, n, dtype=dtype) for n in (1024, 3072))
    memory = kernels.MovableTable(torch.zeros(50, 2048, dtype=dtype))
    in_triton.embed(hidden, beam.tokens, 32, hidden, beam.steps)
    bias = torch.zeros(64, 16) if has_options else None
    past = kernels.PastView(beam.indirection, beam.steps, beam.cache_slots, 16, bias, {})
    in_triton.attend_to_past(projected, memory, past)
    source = kernels.SourceView(beam.indirection[:, 0], beam.steps, beam.slots, 16, {})
    in_triton.attend_to_source(hidden, memory, source, has_options)
    in_triton.add_norm(hidden, hidden, kernels.Norm(hidden[0], hidden[0], 1e-5))

    logits = torch.zeros(2, size, 32768 if has_options else 256_000, dtype=dtype)
    _, maxima = in_triton.normalise(logits.flatten(0, 1))
    mixture = kernels.Mixture((0.2, 0.3, 0.5), has_options, 32000)
    in_triton.mix([logits] * 3, [beam.scores] * 3, mixture, logits.float())
    rules = kernels.Rules(1, 3, 2, 0, 1, beam.steps, beam.tokens, beam.steps)
    forced = in_triton.apply_rules(logits, beam.scores, beam, rules, has_options)
    best = in_triton.top_k(logits, beam.scores, 2 * size, maxima.view(2, size, -1), forced)
    truncation = kernels.Truncation(10, 0.9, 0.01) if has_options else kernels.Truncation(0, 0, 0)
    in_triton.draw(logits, beam.parents, beam.slots, beam.steps, truncation)
    places = beam.indirection[:, 0, : 1 + 2 * size].contiguous()
    endings = kernels.Endings(beam.steps, places, places.float())
    survivors, done = in_triton.keep_first_finished(best, beam, endings, 2)
    in_triton.advance_beam(beam, survivors, done, survivors, 64)

in_triton.put_rows(kernels.MovableTable(beam.scores), beam.slots, beam.scores)
rows = kernels.Rows(beam.tokens, np.array([0]))
in_triton.write_rows([(rows, np.array(0))])
in_triton.swap_rows(beam, rows.indices, rows.indices + 1)
in_triton.read_rows([rows])

weight = tensor_cores.split(torch.rand(1024, 1024), None)
in_triton.split_linear(torch.zeros(5, 1024), weight, functional.gelu)
in_triton.split_linear(torch.zeros(160, 1024), weight._replace(low=None), functional.relu)
in_triton.split_linear(torch.zeros(4000, 1024), weight, None)
