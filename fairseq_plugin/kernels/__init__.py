"""The step's operations, in PyTorch, in Triton and in C++, behind one signature."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels.transfers import Download

# Logits come in whole blocks, filled up with -inf, so that top-k can look at block maxima first.
BLOCK = 128
# A sentence can hold pages for this many steps to come, which then need nothing from the host.
PAGES_AHEAD = 8


Activation = Callable[[Tensor], Tensor]


class MovableTable:
    """A table that may be replaced. Kernels read its address on the device, so graphs follow it."""

    def __init__(self, rows: Tensor):
        self.address = torch.empty(1, dtype=torch.long, device=rows.device)
        self.move_to(rows)

    def move_to(self, rows: Tensor) -> None:
        self.rows = rows
        self.address.fill_(rows.data_ptr())


class PastView(NamedTuple):
    """Hypothesis (b, k) sees the cache slots `indirection[b, k, :steps[b] + 1]`."""

    indirection: Tensor  # [B, K, T] whose later entries must repeat one of those
    steps: Tensor  # [B]
    cache_slots: Tensor  # [B, K] the last that each one sees, which this step writes
    heads: int
    bias: Tensor | None  # [distances, heads] in fp32, added to a score by its distance back
    plans: dict[str, Any]  # starts empty, and keeps what one layer works out for the next


class SourceView(NamedTuple):
    """A sentence's whole beam sees `rows[slot, :lengths[slot]]`."""

    rows: Tensor  # [slots, S] whose later entries must repeat one of those
    lengths: Tensor  # [slots]
    slots: Tensor  # [B]
    heads: int
    plans: dict[str, Any]


class SplitWeight(NamedTuple):
    """An fp32 layer whose weight is `(high + low) * scales`: see `tensor_cores`."""

    high: Tensor  # [out, in] fp16
    low: Tensor | None  # the same, unless it is all zeros
    scales: Tensor  # [out] powers of two
    bias: Tensor  # [out]


class Mixture(NamedTuple):
    weights: Sequence[float]
    sums_probabilities: bool  # or else log-probabilities
    vocabulary: int


class Truncation(NamedTuple):
    """Which tokens may be sampled. A limit applies if it is above 0."""

    top_k: int
    top_p: float
    epsilon: float  # the likeliest token is kept all the same (Hewitt et al., 2022)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class Forced(NamedTuple):
    """The hypotheses that may continue with only one token."""

    rows: Tensor  # [B, K] whether the row has no other choice
    tokens: Tensor  # [B, K]
    logits: Tensor  # [B, K] the tokens' logits when they were forced


class Candidates(NamedTuple):
    """Continuations of a beam, in order of preference."""

    scores: Tensor  # [B, N] summed log-probabilities; -inf for none
    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N] rows of the beam

    def chosen(self, places: Tensor) -> "Candidates":
        return Candidates(*(field.gather(1, places) for field in self))


class BeamState(NamedTuple):
    """The live hypotheses. Page p of the cache holds the K cache slots from `p * K` on."""

    slots: Tensor  # [B] each sentence's row in the tables that do not move
    steps: Tensor  # [B] tokens produced so far
    done: Tensor  # [B]
    next_pages: Tensor  # [B, PAGES_AHEAD] with the page for position t in column t % PAGES_AHEAD
    tokens: Tensor  # [B, K] the latest
    scores: Tensor  # [B, K] summed log-probabilities; -inf for an empty row
    parents: Tensor  # [B, K] the row that each one extends
    cache_slots: Tensor  # [B, K] of the latest token
    indirection: Tensor  # [B, K, T] the cache slot of each position so far


class Rules(NamedTuple):
    """What every search bans and forces. The tensors are indexed by slot."""

    pad: int
    unk: int
    eos: int
    unk_penalty: float
    min_length: int
    limits: Tensor  # [slots] the step at which EOS is forced
    prefixes: Tensor  # [slots, P + 1] where pad is a free step, and the last column is always pad
    saw_nan: Tensor  # [slots] above 0 once the model has given a live hypothesis NaN


class Endings(NamedTuple):
    """Each slot's finished hypotheses, in order of finishing from column 1. Column 0 is scratch."""

    counts: Tensor  # [slots]
    places: Tensor  # [slots, 1 + 2K] `step * K + row` of the token before EOS
    totals: Tensor  # [slots, 1 + 2K]


class Rows(NamedTuple):
    """Some rows of a table on the device, chosen by the host."""

    table: Tensor
    indices: np.ndarray


class Kernels(Protocol):
    def embed(
        self, table: Tensor, tokens: Tensor, scale: float, positions: Tensor, steps: Tensor
    ) -> Tensor:
        """Return `table[tokens[b, k]] * scale + positions[steps[b]]`, as `[B * K, D]`."""

    def attend_to_past(self, projected: Tensor, memory: MovableTable, past: PastView) -> Tensor:
        """Cache the keys and values of `[B * K, 3D]` projections, and attend with their queries.

        A row of the memory is `[2D]`: keys, then values.
        """

    def attend_to_source(
        self, queries: Tensor, memory: MovableTable, source: SourceView, wants_weights: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Attend with `[B * K, D]` queries. The `[B, K, S]` weights are fp32 means over heads."""

    def split_linear(
        self,
        inputs: Tensor,
        weight: SplitWeight,
        activation: Activation | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Apply a linear layer and its activation to `[rows, in]`, as exactly as fp32 does."""

    def add_norm(self, update: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return the sum of two `[rows, D]` tensors, which may overwrite `update`, and its norm."""

    def normalise(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return what to subtract from each row of `[rows, V]` logits to get log-probabilities.

        That is in fp32, and is NaN for a row with a NaN or an overflow. With it come the
        `[rows, V / BLOCK]` maxima of the blocks, if the same pass finds them. The logits may be
        shifted in place.
        """

    def mix(
        self,
        members: Sequence[Tensor],
        normalisers: Sequence[Tensor],
        mixture: Mixture,
        out: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        """Mix the members' `[B, K, V]` logits into fp32 log-probabilities. Their padding is -inf.

        Return what `normalise` would: zero or any member's NaN, and maybe the blocks' maxima.
        """

    def apply_rules(
        self, logits: Tensor, normaliser: Tensor, beam: BeamState, rules: Rules, may_force: bool
    ) -> Forced | None:
        """Ban pad and an early EOS in `[B, K, V]` logits, penalise unk, and note any NaN.

        Return the rows that a prefix or the length limit forces, unless the host knows that there
        are none. A forced token pays its penalty, and the limit overrides the prefix.
        """

    def top_k(
        self,
        logits: Tensor,
        offsets: Tensor,
        count: int,
        ceilings: Tensor | None = None,
        forced: Forced | None = None,
    ) -> Candidates:
        """Return each sentence's `count` best sums of a `[B, K, V]` logit and its row's offset.

        NaN counts as -inf, and a forced row offers only its token. No logit of a block exceeds
        its `[B, K, V / BLOCK]` ceiling, which saves reading most blocks.
        """

    def draw(
        self,
        logits: Tensor,
        parents: Tensor,
        seeds: Tensor,
        steps: Tensor,
        truncation: Truncation,
        ceilings: Tensor | None = None,
    ) -> Tensor:
        """Draw a token from each of these `[B, K]` rows: first a block, and then a token in it.

        A draw uses the Gumbel-max trick, with a hash of the seed, the step and k as its noise.
        Unlike a search of the cumulative sum, that does not depend on the rounding of thousands of
        other probabilities, which varies with the batch.
        """

    def keep_first_finished(
        self, candidates: Candidates, beam: BeamState, endings: Endings, eos: int
    ) -> tuple[Candidates, Tensor]:
        """Note the ends among the first K candidates, and return the first K that go on.

        With them comes `[B]`, whether a sentence has K endings or no survivor. An empty row of the
        survivors has EOS, since it is still fed to the models.
        """

    def advance_beam(
        self, beam: BeamState, survivors: Candidates, done: Tensor, trellis: Candidates, width: int
    ) -> None:
        """Replace the beam by its K survivors, and write them to their page of the trellis.

        The trellis's tensors are indexed by cache slot, and its parents are cache slots too. A
        sentence that is `done` is emptied and moved to page 0, where later steps do no harm. No
        sentence has more than `width` positions so far.
        """

    def put_rows(self, table: MovableTable, indices: Tensor, values: Tensor) -> None:
        """Write `[N, W]` values to the first W columns of N rows."""

    def write_rows(self, writes: Sequence[tuple[Rows, np.ndarray]]) -> None:
        """Copy arrays from the host to rows that do not overlap.

        An array has each row whole, or one number for each row, or one number for all.
        """

    def swap_rows(self, tables: Sequence[Tensor], first: np.ndarray, second: np.ndarray) -> None:
        """Exchange pairs of rows in each table. No row is named twice."""

    def read_rows(self, reads: Sequence[Rows]) -> Download:
        """Start to copy rows to the host, after which they may be overwritten."""


@functools.cache
def for_device(device: torch.device, dtype: torch.dtype) -> Kernels:
    """Choose Triton's kernels on a GPU, the native ones on a CPU if they load, or PyTorch's."""
    from fairseq_plugin.kernels import fallback, in_native, in_pytorch, native

    if device.type == "cuda":
        return fallback.triton_or_pytorch(device, dtype)
    return in_native if device.type == "cpu" and native.is_available() else in_pytorch


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU the current one. Triton launches on that, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
