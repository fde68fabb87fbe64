"""fp32 and int8 kernels for x86 processors, in C++. Ask `is_available` before using the rest."""

from fairseq_plugin.kernels.native.library import is_available
from fairseq_plugin.kernels.native.matrix import ACTIVATIONS, Matrix
from fairseq_plugin.kernels.native.stack import Stack
from fairseq_plugin.kernels.native.vocabulary import normalise_and_maxima, top_k

__all__ = ["ACTIVATIONS", "Matrix", "Stack", "is_available", "normalise_and_maxima", "top_k"]
