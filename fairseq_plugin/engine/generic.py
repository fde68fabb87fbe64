"""The generic engine: any fairseq decoder, through its own `forward`."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq.models import BaseFairseqModel, FairseqDecoder, FairseqIncrementalDecoder
from fairseq.models.lstm import LSTMEncoder
from fairseq.modules import BeamableMM
from torch import Tensor

from fairseq_plugin import kernels
from fairseq_plugin.engine.packed_weights import Swap, packed_weights, swapped
from fairseq_plugin.engine.shortlist import Shortlist
from fairseq_plugin.engine.support import SOFTMAX_MODELS
from fairseq_plugin.errors import UsageError
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.models.stacks import ExtendedDecoder
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.scores import Scores, padded_size
from fairseq_plugin.search.state import Beam, Extent
from fairseq_plugin.search.trellis import Trellis


class GenericEncoding(NamedTuple):
    """A whole batch's encoding, which only the model's own methods can take apart."""

    output: Any
    tokens: np.ndarray | None


class GenericDecoder:
    """Runs only eagerly, with every sentence at the same step.

    The decoder always gets K rows a sentence, even at step 0: some (BART's) count on it.
    """

    def __init__(
        self,
        model: Any,
        member: int,
        capacity: Capacity,
        temperature: float,
        wants_attention: bool,
        shortlist: Shortlist | None,
    ):
        self.model = model
        self.member = member
        self.capacity = capacity
        self.temperature = temperature
        self.wants_attention = wants_attention
        self.shortlist = shortlist
        self.has_factors = bool(factor_dictionaries(model))
        decoder = getattr(model, "decoder", model)
        self.is_incremental = isinstance(getattr(model, "decoder", None), FairseqIncrementalDecoder)
        self.reorderers = _reorderers(decoder) if self.is_incremental else []
        self.gives_logits = _ends_in_plain_softmax(model)
        self.swaps = [*packed_weights(decoder)]
        # A convolutional model's attention holds the beam size that the model was loaded with.
        beamable = (each for each in decoder.modules() if isinstance(each, BeamableMM))
        self.swaps += [Swap(vars(each), "beam_size", capacity.beam_size) for each in beamable]
        is_cpu = capacity.device.type == "cpu"
        self.kernels = kernels.for_device(capacity.device, torch.float32) if is_cpu else in_pytorch
        self.logits: Tensor | None = None
        # These are by slot: a sentence's place in the decoder's state, and its source's padding.
        self.places = torch.zeros(capacity.slots, dtype=torch.long, device=capacity.device)
        self.shifts: Tensor | None = None

    def admit(self, admission: Admission) -> None:
        """Start the requests, which are rows of one batch. No others may be running."""
        if self.shortlist:
            self.shortlist.admit(admission)
        self.state: dict[str, Any] = {}
        self.whole_encoding, tokens = admission.requests[0].encodings[self.member]
        self.rows = rows = np.array([request.row for request in admission.requests])
        self.sentences = len(rows)
        admission.put(self.places, np.arange(len(rows)))
        # An LSTM's encoder moves the padding to the right, and its attention has to be moved back.
        encoder = getattr(self.model, "encoder", None)
        if isinstance(encoder, LSTMEncoder) and encoder.left_pad and self.wants_attention:
            self.shifts = torch.zeros_like(self.places)
            admission.put(self.shifts, (tokens[rows] != encoder.padding_idx).argmax(1))

    def score(self, beam: Beam, trellis: Trellis, extent: Extent) -> Scores:
        sentences, rows = beam.tokens.shape
        # A batch with another beam may have taken the model's last step.
        if hasattr(self.model, "set_beam_size"):
            self.model.set_beam_size(self.capacity.beam_size)
        if extent.last_step > 0:
            self._reorder(beam)
        else:  # This takes a copy, since more of the batch's rows may come later.
            order = upload(self.rows.repeat(self.capacity.beam_size), self.capacity.device)
            self.encoding = select_encoding(self.model, copy.deepcopy(self.whole_encoding), order)
            self.whole_encoding = None
        # [B, 1 or K, T] -> [B * K, T]
        past = beam.indirection[:, :, : extent.last_step + 1]
        past = past.expand(-1, self.capacity.beam_size, -1).flatten(0, 1)
        factors = {"prev_output_factors": trellis.input_factors(past)} if self.has_factors else {}
        with in_pytorch.without_cudnn_attention(), swapped(self.swaps):
            output = self._forward(trellis.tokens.rows[past], **factors)
            extra: Any = output[1] if len(output) > 1 else None
            last = output[0][:, -1:]
            last = last if self.temperature == 1 else last / self.temperature
            if not self.gives_logits:
                last = self.model.get_normalized_probs((last, extra), log_probs=True, sample=None)

        def scored_rows(values: Tensor) -> Tensor:
            # [B * K, T, N] -> [B, 1 or K, N]
            return values[:, -1].unflatten(0, (sentences, -1))[:, :rows]

        scores = self._normalised(scored_rows(last), beam)
        if self.wants_attention and (attention := _attention(extra)) is not None:
            scores.attention = self._by_source_column(scored_rows(attention).float(), beam)
        factor_logits = map(scored_rows, extra["factor_logits"] if factors else ())
        scores.factors = [each.log_softmax(2, dtype=torch.float32) for each in factor_logits]
        return scores

    def _normalised(self, outputs: Tensor, beam: Beam) -> Scores:
        """Copy `[B, K, V]` logits or log-probabilities to a padded buffer, and normalise them."""
        sentences, rows, vocabulary = outputs.shape
        if self.logits is None:
            shape = (self.capacity.rows, padded_size(vocabulary))
            self.logits = outputs.new_empty(shape, dtype=torch.float32)
        logits, ceilings = self.logits[: sentences * rows], None
        logits[:, vocabulary:].fill_(-torch.inf)
        logits.view(sentences, rows, -1)[:, :, :vocabulary] = outputs
        if not self.gives_logits:
            in_pytorch.without_nan(logits)
        if self.shortlist:
            listed = logits[:, self.shortlist.tokens]
            logits, normaliser = self.shortlist.spread(listed, beam, self.kernels)
        elif self.gives_logits:
            normaliser, maxima = self.kernels.normalise(logits)
            ceilings = None if maxima is None else maxima.view(sentences, rows, -1)
        else:
            normaliser = logits.amax(1) * 0  # zero, or NaN for a row with nothing left
        return Scores(
            logits.view(sentences, rows, -1), normaliser.view(sentences, rows), ceilings=ceilings
        )

    def _by_source_column(self, attention: Tensor, beam: Beam) -> Tensor:
        if self.shifts is None:
            return attention
        width = attention.size(2)
        columns = torch.arange(width, device=attention.device) - self.shifts[beam.slots, None]
        return attention.gather(2, (columns % width).unsqueeze(1).expand_as(attention))

    def _forward(self, tokens: Tensor, **more: Tensor) -> Any:
        if self.is_incremental:
            return self.model.decoder.forward(
                tokens, encoder_out=self.encoding, incremental_state=self.state, **more
            )
        if hasattr(self.model, "decoder"):
            return self.model.decoder.forward(tokens, encoder_out=self.encoding)
        return self.model.forward(tokens)

    def _reorder(self, beam: Beam) -> None:
        places = self.places[beam.slots]
        order = (places.unsqueeze(1) * self.capacity.beam_size + beam.parents).view(-1)
        state = self.state
        for reorder in self.reorderers:
            result = reorder(state, order)
            state = state if result is None else result
        # A sentence's rows share one encoding, so it moves only when sentences leave.
        if len(beam.slots) < self.sentences:
            self.encoding = select_encoding(self.model, self.encoding, order)
            self.sentences = len(beam.slots)
            self.places[beam.slots] = torch.arange(self.sentences, device=order.device)


def _reorderers(decoder: Any) -> list[Any]:
    """Return the methods that reorder a decoder's state. fairseq looks for them at every step."""
    entry = decoder.reorder_incremental_state_scripting
    if not _is_inherited(entry, FairseqIncrementalDecoder):
        return [entry]
    methods = (getattr(each, "reorder_incremental_state", None) for each in decoder.modules())
    return [each for each in methods if each is not None]


def _ends_in_plain_softmax(model: Any) -> bool:
    """Return whether `get_normalized_probs` is a log-softmax, which our kernels do faster."""
    decoder = getattr(model, "decoder", None)
    return (
        isinstance(model, BaseFairseqModel)
        and isinstance(decoder, FairseqDecoder)
        and model.get_normalized_probs.__module__ in SOFTMAX_MODELS
        and _is_inherited(model.get_normalized_probs_scriptable, BaseFairseqModel)
        and _is_inherited(decoder.get_normalized_probs, FairseqDecoder)
        and _is_inherited(decoder.get_normalized_probs_scriptable, FairseqDecoder)
        and getattr(decoder, "adaptive_softmax", None) is None
    )


def _is_inherited(method: Any, base: type) -> bool:
    return getattr(method, "__func__", None) in vars(base).values()


def factor_dictionaries(model: Any) -> list[Any]:
    """Return the dictionaries of an extended transformer's secondary target factors."""
    decoder = getattr(model, "decoder", None)
    return decoder.factor_dictionaries if isinstance(decoder, ExtendedDecoder) else []


def shared_factor_dictionaries(models: Sequence[Any]) -> list[Any]:
    found = [each for each in map(factor_dictionaries, models) if each]
    if any(each != found[0] for each in found):
        raise UsageError("the ensemble's models have different target factors")
    return found[0] if found else []


def select_encoding(model: Any, encoding: Any, order: Tensor) -> Any:
    """Return these rows of an encoder's output. Some encoders change the output in doing so."""
    if encoding is None:
        return None
    reorder = model.encoder.reorder_encoder_out
    # BART swaps in a method that does nothing.
    if reorder == getattr(model.encoder, "_reorder_encoder_out", None):
        return type(model.encoder).reorder_encoder_out(model.encoder, encoding, order)
    return reorder(encoding, order)


def _attention(extra: Any) -> Tensor | None:
    """Find a decoder's attention: a tensor, which may be under "attn" and first in a list."""
    if isinstance(extra, dict):
        extra = extra.get("attn")
    if isinstance(extra, list):
        extra = extra[0] if extra else None
    return extra if isinstance(extra, Tensor) else None
