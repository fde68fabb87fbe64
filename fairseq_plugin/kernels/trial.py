"""A small use of each operation, by which one kind of kernel is checked against another."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.kernels import (
    BLOCK,
    BeamState,
    Candidates,
    Endings,
    Forced,
    Kernels,
    Mixture,
    MovableTable,
    Norm,
    PastView,
    Rows,
    Rules,
    SourceView,
    SplitWeight,
    Truncation,
)


class Trial:
    """Each public method tries the operation of its name, and returns all that must agree."""

    def __init__(self, kernels: Kernels, device: torch.device, dtype: torch.dtype):
        self._kernels = kernels
        self._device = device
        self._dtype = dtype

    def _numbers(self, *shape: int, first: int = 0) -> Tensor:
        count = torch.Size(shape).numel()
        return torch.arange(first, first + count, device=self._device).view(shape)

    def _floats(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """No two of 256 neighbours are equal in any precision, since ties may break either way."""
        values = np.arange(np.prod(shape)).reshape(shape) * 37 % 256 / 64 - 2
        return torch.from_numpy(values).to(dtype or self._dtype).to(self._device)

    def _beam(self) -> BeamState:
        one, pair = self._numbers(1), self._numbers(1, 2)
        by_sentence = one, one + 1, one > 0, pair + 3
        return BeamState(
            *by_sentence, pair, pair.float(), pair + 0, pair + 4, self._numbers(1, 2, 4)
        )

    def embed(self) -> Sequence[Tensor]:
        table, beam = self._floats(4, 48), self._beam()
        return [self._kernels.embed(table, beam.tokens, 1.5, table, beam.steps)]

    def attend_to_past(self) -> Sequence[Tensor]:
        memory, indirection = MovableTable(self._floats(42, 128)), self._numbers(1, 2, 21)
        past = PastView(
            indirection, self._numbers(1, first=20), indirection[:, :, 20] + 0, 2, None, {}
        )
        return [self._kernels.attend_to_past(self._floats(2, 192), memory, past), memory.rows]

    def attend_to_source(self) -> Sequence[Tensor]:
        source = SourceView(
            self._numbers(1, 40), self._numbers(1, first=37), self._numbers(1), 2, {}
        )
        memory = MovableTable(self._floats(40, 128))
        return self._kernels.attend_to_source(self._floats(2, 64), memory, source)[:1]

    def add_norm(self) -> Sequence[Tensor]:
        update, residual, (weight, bias) = self._floats(3, 2, 48)
        return self._kernels.add_norm(update, residual, Norm(weight, bias, 1e-5))

    def split_linear(self) -> Sequence[Tensor]:
        high, low = self._floats(2, 32, 64, dtype=torch.float16)
        weight = SplitWeight(high, low / 2048, *self._floats(2, 32, dtype=torch.float32))
        inputs = self._floats(3, 64, dtype=torch.float32)
        return [self._kernels.split_linear(inputs, weight, functional.relu)]

    def normalise(self) -> Sequence[Tensor]:
        logits = self._floats(2, 2 * BLOCK)
        normaliser, maxima = self._kernels.normalise(logits)
        return [_maxima(logits, maxima) - normaliser.unsqueeze(1)]

    def mix(self) -> Sequence[Tensor]:
        members, mixture = self._floats(2, 1, 2, BLOCK).unbind(), Mixture((0.3, 0.7), True, 100)
        normalisers = self._floats(2, 1, 2, dtype=torch.float32).unbind()
        out = torch.full((1, 2, BLOCK), -torch.inf, device=self._device)
        normaliser, ceilings = self._kernels.mix(members, normalisers, mixture, out)
        return [out, normaliser, _maxima(out, ceilings)]

    def apply_rules(self) -> Sequence[Tensor]:
        logits, beam = self._floats(1, 2, BLOCK), self._beam()
        rules = Rules(1, 3, 2, 0.5, 2, beam.steps + 5, self._numbers(1, 3, first=2), beam.slots + 0)
        forced = self._kernels.apply_rules(logits, beam.scores, beam, rules, True)
        return [logits, rules.saw_nan, *(forced or ())]

    def top_k(self) -> Sequence[Tensor]:
        logits, pair = self._floats(1, 2, 2 * BLOCK), self._numbers(1, 2)
        forced = Forced(pair == 1, pair, logits[:, :, 83])
        return self._kernels.top_k(logits, pair * -0.02, 4, _maxima(logits, None).float(), forced)

    def draw(self) -> Sequence[Tensor]:
        logits, beam = self._floats(1, 2, 2 * BLOCK) * 4, self._beam()
        truncation = Truncation(20, 0.8, 1e-4)
        return [self._kernels.draw(logits, beam.parents, beam.slots, beam.steps, truncation)]

    def keep_first_finished(self) -> Sequence[Tensor]:
        ranks, places = self._numbers(1, 4), self._numbers(1, 5)
        endings, candidates = (
            Endings(self._numbers(1), places, places.float()),
            (ranks * -1.0, ranks + 1, ranks % 2),
        )
        survivors, done = self._kernels.keep_first_finished(
            Candidates(*candidates), self._beam(), endings, 2
        )
        return [*survivors, done, endings.counts, endings.places[:, 1:], endings.totals[:, 1:]]

    def advance_beam(self) -> Sequence[Tensor]:
        beam, places = self._beam(), self._numbers(10)
        survivors = Candidates(beam.scores - 3, beam.tokens + 7, 1 - beam.parents)
        trellis = Candidates(places.float(), places, places + 1)
        self._kernels.advance_beam(beam, survivors, beam.slots > 0, trellis, 2)
        return [*beam, *trellis]

    def put_rows(self) -> Sequence[Tensor]:
        table = MovableTable(self._floats(4, 8, dtype=torch.float32))
        self._kernels.put_rows(table, self._numbers(2, first=1), table.rows[:2, :5] + 1)
        return [table.rows]

    def write_rows(self) -> Sequence[Tensor]:
        table = self._numbers(4, 3)
        self._kernels.write_rows([(Rows(table, np.array([3, 1])), np.array([-5, -6]))])
        return [table]

    def swap_rows(self) -> Sequence[Tensor]:
        table = self._numbers(4, 3)
        self._kernels.swap_rows([table], np.array([0]), np.array([2]))
        return [table]

    def read_rows(self) -> Sequence[Tensor]:
        download = self._kernels.read_rows([Rows(self._numbers(4, 3), np.array([3, 1]))])
        return [*map(torch.from_numpy, download.wait())]


def _maxima(logits: Tensor, found: Tensor | None) -> Tensor:
    return logits.unflatten(-1, (-1, BLOCK)).amax(-1) if found is None else found
