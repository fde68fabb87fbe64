"""What a search's hypotheses get on request: alignments, the names of factors, and lattices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary
from fairseq.data.data_utils import collate_tokens
from torch import Tensor, nn

from fairseq_plugin.engine import locks
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lattices import lattice_line
from fairseq_plugin.search.request import Request
from fairseq_plugin.text import alignment


class Annotator:
    def __init__(self, task: Any, eos: int, kind: str | None, factors: Sequence[Dictionary]):
        self.task, self.factor_dictionaries = task, factors
        self.pad, self.eos = task.target_dictionary.pad(), eos
        self.alignment_kind = kind

    def annotate(self, request: Request) -> None:
        lattice = request.lattice and self._lattice_line(request)
        for hypothesis in request.hypotheses:
            hypothesis.lattice = lattice or None
            if self.alignment_kind:
                hypothesis.alignment = self._aligned(
                    hypothesis.tokens, hypothesis.attention, request
                )
            if hypothesis.factors is not None:
                hypothesis.factor_symbols = self._factors(hypothesis.tokens, hypothesis.factors)

    def realign(
        self, requests: Sequence[Request], models: Sequence[nn.Module], sources: Tensor
    ) -> None:
        """Align with the whole target in view, as some models learn to (Garg et al., 2019)."""
        found = [(row, each) for row, request in enumerate(requests) for each in request.hypotheses]
        if not found:
            return
        sources = sources[[row for row, _ in found]]
        targets = [torch.from_numpy(each.tokens.copy()) for _, each in found]
        inputs = collate_tokens(targets, self.pad, self.eos, move_eos_to_beginning=True)
        arguments = sources, (sources != self.pad).sum(1), inputs.to(sources.device)
        with locks.exclusive(models):
            members = [model(*arguments)[1]["attn"][0] for model in models]
        attention = torch.stack(members).float().mean(0).mT.cpu().numpy()  # [N, S, T]
        for (row, each), own in zip(found, attention, strict=True):
            each.alignment = self._aligned(each.tokens, own[:, : len(each.tokens)], requests[row])

    def _lattice_line(self, request: Request) -> str:
        lattice, target, words = request.lattice, self.task.target_dictionary, []
        assert lattice is not None
        attention = lattice.attention
        if request.source is not None:
            is_real = np.asarray(request.source) != self.pad
            known = self.task.source_dictionary
            words = [known[token] for token in request.source if token != self.pad]
            if attention is not None and attention.shape[2] == len(is_real):
                attention = attention[:, :, is_real]
        tokens = [[target[token] for token in row] for row in lattice.tokens.tolist()]
        numbers = lattice.parents, lattice.scores, attention
        return lattice_line(request.number, words, tokens, *numbers, end=target[self.eos])

    def _aligned(self, tokens: np.ndarray, attention: np.ndarray | None, request: Request) -> Any:
        if attention is None:
            raise UsageError("--print-alignment needs a model that reports its attention")
        if self.alignment_kind == "soft":
            return alignment.soft(attention, np.asarray(request.source), self.pad)
        return alignment.hard(attention, np.asarray(request.source), tokens, (self.pad, self.eos))

    def _factors(self, tokens: np.ndarray, factors: np.ndarray) -> list[list[str]]:
        """Name each word's factors. They come a step late, so a last word's may be unknown."""
        words = (tokens != self.eos).nonzero()[0].tolist()
        streams = zip(self.factor_dictionaries, factors.T.tolist(), strict=True)
        return [
            [known[symbols[word] if word < len(symbols) else known.unk()] for word in words]
            for known, symbols in streams
        ]
