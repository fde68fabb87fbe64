"""The operations in Triton. Each stands in for its namesake in `in_pytorch`.

Lengths and the cache's addresses are read on the device, so a CUDA graph serves any step.
"""

from fairseq_plugin.kernels.in_triton.attention import attend_to_past, attend_to_source
from fairseq_plugin.kernels.in_triton.beam import advance_beam, apply_rules, keep_first_finished
from fairseq_plugin.kernels.in_triton.layers import add_norm, embed, split_linear
from fairseq_plugin.kernels.in_triton.rows import put_rows, read_rows, swap_rows, write_rows
from fairseq_plugin.kernels.in_triton.sampling import draw
from fairseq_plugin.kernels.in_triton.vocabulary import mix, normalise, top_k

__all__ = [
    "add_norm",
    "advance_beam",
    "apply_rules",
    "attend_to_past",
    "attend_to_source",
    "draw",
    "embed",
    "keep_first_finished",
    "mix",
    "normalise",
    "put_rows",
    "read_rows",
    "split_linear",
    "swap_rows",
    "top_k",
    "write_rows",
]
