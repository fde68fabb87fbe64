"""An LSTM decoder's cells and attention, for `search`. The structure mirrors decoder.h's."""

import ctypes
from collections.abc import Mapping, Sequence

from torch import Tensor

from fairseq_plugin.kernels.native.library import Index, Layout, Pointer, address, fields
from fairseq_plugin.kernels.native.matrix import Matrix
from fairseq_plugin.kernels.native.stack import MemoriesLayout


class LstmLayout(Layout):
    _fields_ = (
        ("cells", ctypes.POINTER(Pointer)),
        *fields(Index, "layers width has_residuals"),
        *fields(Pointer, "attention states"),
        ("beam_size", Index),
    )


class Lstm:
    """Its output is `tanh(attended values + attention(last hidden state))`, or else that state."""

    def __init__(
        self,
        cells: Sequence[tuple[Matrix, Matrix]],  # from the input, and from the state before
        attention: Matrix | None,
        has_residuals: bool,
        states: Tensor,  # [slots, K, 2L + 1, H] the output, then each layer's hidden state and cell
    ):
        self.matrices = first, recurrent, *others = [matrix for cell in cells for matrix in cell]
        self.attention, self.states, self.has_source = attention, states, attention is not None
        self.width = width = states.size(-1)
        self.embedding_width = first.inputs
        if (
            recurrent.inputs not in (width, 2 * width)  # The second reads the last output too.
            or any(each.outputs != 4 * width for each in self.matrices)
            or any(each.inputs != width for each in others)
            or (attention and (attention.inputs, attention.outputs) != (width, width))
        ):
            raise ValueError(f"the matrices are not those of an LSTM of width {width}")
        self.cells = (Pointer * len(self.matrices))(*(each.pointer for each in self.matrices))
        self.layout = LstmLayout(self.cells, len(cells), width, has_residuals)
        self.layout.attention = attention and attention.pointer

    def enter(
        self, memories: MemoriesLayout, source: Mapping[int, Tensor], slots: int, beam_size: int
    ) -> None:
        """Check the states, and note where the source's keys and values lie."""
        shape = slots, beam_size, len(self.matrices) + 1, self.width
        self.layout.states, self.layout.beam_size = address(self.states, *shape), beam_size
        if self.has_source:
            memories.source_size = len(source[0])
            memories.by_block = (Pointer * 1)(address(source[0], len(source[0]), 2 * self.width))
