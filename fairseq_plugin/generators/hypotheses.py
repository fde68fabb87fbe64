"""From a search's outcomes to the hypotheses that fairseq's callers expect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.lattices import lattice_line
from fairseq_plugin.generators import failures
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.step import Outcome
from fairseq_plugin.search.trellis import Lattice
from fairseq_plugin.text import alignment

_NOTHING = torch.empty(0)


class HypothesisBuilder:
    def __init__(self, task: Any, eos: int, alignment: str | None, factors: Sequence[Any]):
        self.task = task
        self.pad, self.eos = task.target_dictionary.pad(), eos
        self.alignment = alignment
        self.factor_dictionaries = factors

    def row(
        self,
        outcome: Outcome | str,
        prefix: Sequence[int],
        count: int,
        source: np.ndarray | None,
        name: str,
        number: int,
    ) -> list[dict[str, Any]]:
        """Return a sentence's hypotheses, or `count` stand-ins if it has an error or has none."""
        if not isinstance(outcome, str) and not outcome.hypotheses:
            outcome = failures.GAVE_NAN if outcome.saw_nan else "every token was ruled out"
        if isinstance(outcome, str):
            failures.warn_of(name, outcome, has_hypotheses=False)
            return [self.placeholder(outcome) for _ in range(count)]
        if outcome.saw_nan:
            failures.warn_of(name, failures.GAVE_NAN, has_hypotheses=True)
        found = outcome.hypotheses
        # fairseq repeats the one hypothesis that a prefix with EOS leaves, and scripts count lines.
        if len(found) == 1 and self.eos in prefix:
            found = found * count
        hypotheses = [self.hypothesis(each, source) for each in found]
        if outcome.lattice:
            line = self.lattice(number, outcome.lattice, source)
            hypotheses = [{**each, "lattice": line} for each in hypotheses]
        return hypotheses

    def placeholder(self, error: str) -> dict[str, Any]:
        nothing = np.float32(-np.inf)
        empty = Hypothesis(np.array([self.eos]), np.array([nothing]), -np.inf)
        return {**self.hypothesis(empty, None), "error": error}

    def hypothesis(self, hypothesis: Hypothesis, source: np.ndarray | None) -> dict[str, Any]:
        tokens, token_scores, attention, factors = (
            hypothesis.tokens,
            hypothesis.token_scores,
            hypothesis.attention,
            hypothesis.factors,
        )
        # Copies, since fairseq's commands divide the scores in place.
        result = {
            "tokens": torch.from_numpy(tokens.copy()),
            "score": torch.from_numpy(np.array(hypothesis.score, "f")),
            "positional_scores": torch.from_numpy(token_scores.copy()),
            "attention": _NOTHING if attention is None else torch.from_numpy(attention),
            "alignment": _NOTHING,
            "steps": len(tokens),
        }
        if self.alignment and source is not None:
            result["alignment"] = self._aligned(tokens, attention, source)
        if factors is not None:
            result["factors"] = self._factors(tokens, factors)
        return result

    def lattice(self, number: int, lattice: Lattice, source: np.ndarray | None) -> str:
        """Return the lattice as one line of JSON."""
        target, attention, words = self.task.target_dictionary, lattice.attention, []
        if source is not None:
            is_real = source != self.pad
            words = [self.task.source_dictionary[token] for token in source[is_real].tolist()]
            if attention is not None and attention.shape[2] == len(source):
                attention = attention[:, :, is_real]
        tokens = [[target[token] for token in row] for row in lattice.tokens.tolist()]
        numbers = lattice.parents, lattice.scores, attention
        return lattice_line(number, words, tokens, *numbers, end=target[self.eos])

    def realign(
        self, rows: Sequence[list[dict[str, Any]]], models: Sequence[Any], net_input: Any
    ) -> None:
        """Replace a batch's alignments by those that the models give with full context."""
        found = [(n, each) for n, row in enumerate(rows) for each in row if "error" not in each]
        if not found:
            return
        sources = net_input["src_tokens"][[number for number, _ in found]]
        targets = [each["tokens"] for _, each in found]
        attention = alignment.full_context_attention(models, sources, targets, self.pad, self.eos)
        for (_, each), source, own in zip(found, sources.cpu().numpy(), attention, strict=True):
            tokens = each["tokens"].numpy()
            each["alignment"] = self._aligned(tokens, own[:, : len(tokens)], source)

    def _aligned(self, tokens: np.ndarray, attention: np.ndarray | None, source: np.ndarray) -> Any:
        if attention is None:
            raise UsageError("--print-alignment needs a model that reports its attention")
        if self.alignment == "soft":
            return alignment.soft(attention, source, self.pad)
        return alignment.hard(attention, source, tokens, (self.pad, self.eos))

    def _factors(self, tokens: np.ndarray, factors: np.ndarray) -> list[list[str]]:
        """Name each word's factors. They come a step late, so a last word's may be unknown."""
        words = (tokens != self.eos).nonzero()[0].tolist()
        streams = zip(self.factor_dictionaries, factors.T.tolist(), strict=True)
        return [
            [known[symbols[word] if word < len(symbols) else known.unk()] for word in words]
            for known, symbols in streams
        ]
