"""Kernels for x86 processors, in C++. Ask `is_available` before using the rest."""

from fairseq_plugin.kernels.native.library import is_available
from fairseq_plugin.kernels.native.lstm import Lstm
from fairseq_plugin.kernels.native.matrix import ACTIVATIONS, Matrix
from fairseq_plugin.kernels.native.plain_search import Bans, Model, Source, search
from fairseq_plugin.kernels.native.stack import Embedding, Stack
from fairseq_plugin.kernels.native.threads import own_threads
from fairseq_plugin.kernels.native.vocabulary import ScreenedLayer, normalise_and_maxima, top_k

__all__ = [
    "ACTIVATIONS",
    "Bans",
    "Embedding",
    "Lstm",
    "Matrix",
    "Model",
    "ScreenedLayer",
    "Source",
    "Stack",
    "is_available",
    "normalise_and_maxima",
    "own_threads",
    "search",
    "top_k",
]
