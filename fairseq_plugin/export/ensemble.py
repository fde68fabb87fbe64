"""An ensemble's encoder and beam step as modules, after PyText's `DecoderBatchedStepEnsemble`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairseq_plugin.errors import UsageError
from fairseq_plugin.export.member import MemberDecoder, MemberEncoder
from fairseq_plugin.kernels.mixing import mix_log_probs

# One model's source: a tensor from `EnsembleEncoder`, or the dict that its own encoder returns.
Source = TypeVar("Source", Tensor, Mapping[str, Any])


class EnsembleEncoder(nn.Module):
    """Encodes `[S]` tokens, and `[S, F]` source factors, into each model's `[S, 1, C]` encoding."""

    def __init__(self, models: Sequence[Any]):
        super().__init__()
        _check_shared(models, "source dictionaries", lambda model: model.encoder.dictionary.symbols)
        self.members = [MemberEncoder(model) for model in models]
        factored = [model for model in models if factors_of(model)]
        _check_shared(factored, "source factors", lambda model: list(factors_of(model).items()))
        self.factors = factors_of(factored[0]) if factored else {}
        self.limit = min(each.positions.limit for each in self.members)  # of source positions

    def forward(self, tokens: Tensor, factors: Tensor | None = None) -> list[Tensor]:
        if (factors is None) == bool(self.factors):
            raise UsageError(f"the models read these source factors: {list(self.factors)}")
        shape = (len(tokens), len(self.factors))
        if tokens.dim() != 1 or (factors is not None and factors.shape != shape):
            raise UsageError("the encoder takes one sentence: [S] tokens, and [S, F] factors")
        if len(tokens) > self.limit:
            raise UsageError(f"the source is longer than the models' {self.limit} positions")
        return self.encode(tokens, factors)

    def encode(self, tokens: Tensor, factors: Tensor | None) -> list[Tensor]:
        """Encode without the checks, which would make a trace hold for only one length."""
        return [member(tokens, factors) for member in self.members]


class _Step(nn.Module):
    """What the two forms of the step share. A model's "past" is its cache of keys and values."""

    def __init__(self, models: Sequence[Any], beam_size: int, record_attention: bool = False):
        super().__init__()
        self.members = [MemberDecoder(model) for model in models]
        _check_shared(models, "target dictionaries", lambda model: model.decoder.dictionary.symbols)
        vocabulary = len(models[0].decoder.dictionary)
        if not 0 < beam_size < vocabulary:
            raise UsageError(f"the beam must be between 1 and {vocabulary - 1}")
        self.limit = min(each.positions.limit for each in self.members)  # of steps
        self.beam_size = beam_size
        self.record_attention = record_attention

    def empty_pasts(self, encodings: list[Tensor]) -> list[Tensor]:
        """Return each model's past before the first step. It is as wide as the model's encoding."""
        return [each.new_zeros(0, self.beam_size, each.size(2)) for each in encodings]

    def advance(
        self, prev_tokens: Tensor, prev_scores: Tensor, position: Tensor, states: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]:
        """Return `[K]` tokens, scores and parents, `[K, S]` attention, and the next states.

        `states` holds each model's encoding, and then each model's past.
        """
        count, beam_size = len(self.members), self.beam_size
        encodings, pasts = states[:count], states[count:]
        # The first step has one row. Filling it up to K with rows that cannot win lets one traced
        # program serve every step.
        rows = torch.arange(beam_size, device=prev_tokens.device)
        tokens = torch.cat([prev_tokens, prev_tokens[:1].expand(beam_size)])[rows]
        totals = functional.pad(prev_scores, (0, beam_size), value=-torch.inf)[rows]

        inputs = zip(self.members, encodings, pasts, strict=True)
        steps = [member(tokens, position, encoding, past) for member, encoding, past in inputs]
        scores, tokens, parents, attention = self.beam_search_aggregate_topk(
            [each.log_probs for each in steps],
            [each.attention for each in steps],
            totals,
            beam_size,
            self.record_attention,
        )
        pasts = [each.past.index_select(1, parents) for each in steps]
        return tokens, scores, parents, attention, [*encodings, *pasts]

    def beam_search_aggregate_topk(
        self,
        log_probs_per_model: list[Tensor],  # each [rows, 1, V]
        attn_weights_per_model: list[Tensor],  # each [rows, 1, S]
        prev_scores: Tensor,  # [rows]
        beam_size: int,
        record_attention: bool,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the scores, tokens, parents and attention of the best continuations."""
        weights = [1 / len(log_probs_per_model)] * len(log_probs_per_model)
        mean = mix_log_probs(log_probs_per_model, weights, sums_probabilities=False)
        scores, entries = (mean + prev_scores.view(-1, 1, 1)).flatten().topk(beam_size)
        parents, tokens = entries // mean.size(2), entries % mean.size(2)
        attention = torch.cat(attn_weights_per_model, dim=1).mean(1)[parents]
        if not record_attention:
            attention = torch.zeros_like(attention)
        return scores, tokens, parents, attention


class StatelessStep(_Step):
    """The step as it is exported: the caller keeps the states between calls."""

    def forward(
        self, prev_tokens: Tensor, prev_scores: Tensor, timestep: Tensor, states: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]:
        return self.advance(prev_tokens, prev_scores, timestep, states)


class EnsembleStep(_Step):
    """One step of one sentence's beam, on the mean of the models' log-probabilities.

    It keeps each model's past, and reorders it by the parents that it returns.
    """

    def __init__(self, models: Sequence[Any], beam_size: int, record_attention: bool = False):
        super().__init__(models, beam_size, record_attention)
        self.models = nn.ModuleList(models)
        self.reset_incremental_states()

    def reset_incremental_states(self) -> None:
        self._states: list[Tensor] = []
        self._first_timestep = self._steps = 0

    def forward(
        self,
        prev_tokens: Tensor,
        prev_scores: Tensor,
        timestep: int,
        decoder_ips: list[Source] | None = None,
        *,
        encodings: list[Source] | None = None,  # another name for `decoder_ips`
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, list[Source]]:
        sources = encodings if decoder_ips is None else decoder_ips
        if sources is None or len(sources) != len(self.members):
            raise UsageError(f"the step needs a list of {len(self.members)} encoder output(s)")
        if not self._steps:
            self._first_timestep = int(timestep == 1)  # PyText's own search counts from 1
            encoded: list[Tensor] = list(map(_encoding, self.members, sources))
            self._states = [*encoded, *self.empty_pasts(encoded)]
        if timestep != self._first_timestep + self._steps:
            raise UsageError(
                f"timestep {timestep} cannot follow {self._steps} steps: "
                "call reset_incremental_states() before each sentence"
            )
        if self._steps >= self.limit:
            raise UsageError(f"timestep {timestep} is past the models' {self.limit} positions")
        position = prev_tokens.new_tensor(self._steps)
        tokens, scores, parents, attention, self._states = self.advance(
            prev_tokens, prev_scores, position, self._states
        )
        self._steps += 1
        return tokens, scores, parents, attention, sources


def _encoding(member: MemberDecoder, source: Tensor | Mapping[str, Any]) -> Tensor:
    if isinstance(source, Tensor):
        return source
    hidden, padding = (_unwrap(source.get(key)) for key in ("encoder_out", "encoder_padding_mask"))
    widths = (member.encoder_width, member.encoding_width)
    if not isinstance(hidden, Tensor) or hidden.dim() != 3 or hidden.size(2) not in widths:
        raise UsageError(f'a dict needs the encoder\'s [S, 1, {widths[0]}] output as "encoder_out"')
    if (padding is not None and padding.any()) or (hidden != hidden[:, :1]).any():
        raise UsageError("the step takes one sentence, with no padding")
    is_raw = hidden.size(2) == member.encoder_width
    return member.project(hidden[:, 0]) if is_raw else hidden


def _unwrap(value: Any) -> Any:
    """Unwrap an output that an encoder has put in a list. An empty list gives None."""
    return next(iter(value), None) if isinstance(value, list) else value


def factors_of(model: Any) -> dict[str, list[str]]:
    """Return the symbols of each source factor."""
    names = getattr(model.encoder, "factor_names", [])
    return {name: model.encoder.factor_dictionaries[i].symbols for i, name in enumerate(names)}


def _check_shared(models: Sequence[Any], what: str, read: Callable[[Any], Any]) -> None:
    if any(read(model) != read(models[0]) for model in models):
        raise UsageError(f"the ensemble's models have different {what}")
