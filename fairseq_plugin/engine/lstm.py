"""fairseq's LSTM decoder, arranged for the native runner."""

from types import NoneType
from typing import Any

import torch
from fairseq.models.lstm import AttentionLayer, LSTMDecoder, LSTMEncoder
from fairseq.modules import FairseqDropout
from torch import Tensor, nn
from torch.nn import functional

from fairseq_plugin.engine.generic import GenericDecoder
from fairseq_plugin.engine.packed_weights import packed
from fairseq_plugin.engine.support import computes_as_written
from fairseq_plugin.kernels import native
from fairseq_plugin.search.scores import padded_size
from fairseq_plugin.search.state import Extent

# These are exact classes, since a subclass may compute anything.
PARTS = (
    *(LSTMDecoder, AttentionLayer, FairseqDropout),
    *(nn.Embedding, nn.Linear, nn.LSTMCell, nn.ModuleList),
)


def is_plain_lstm(scorer: GenericDecoder) -> bool:
    """Return whether `LstmDecoder` computes all that the scorer would."""
    decoder: Any = getattr(scorer.model, "decoder", None)
    return (
        type(decoder) in PARTS
        and scorer.gives_logits
        and scorer.temperature == 1
        and not (scorer.shortlist or torch.is_autocast_enabled("cpu"))
        and all(type(each) in PARTS and computes_as_written(each) for each in decoder.modules())
        and all(each.is_cpu and each.dtype == torch.float32 for each in decoder.parameters())
        and len(decoder.embed_tokens.weight) == len(decoder.dictionary)
        and not (decoder.attention and _has_bias(decoder.attention))
        # Another kind of encoder may lay out its output in its own way.
        and type(getattr(scorer.model, "encoder", None))
        is (LSTMEncoder if decoder.encoder_output_units else NoneType)
    )


def _has_bias(attention: AttentionLayer) -> bool:
    """fairseq builds the attention without biases, but a user's model may ask for them."""
    return attention.input_proj.bias is not None or attention.output_proj.bias is not None


class LstmDecoder:
    """Takes the steps of a generic scorer, which still admits each batch and holds its encoding."""

    def __init__(self, scorer: GenericDecoder):
        self.scorer = scorer
        self.decoder: Any = scorer.model.decoder
        decoder, capacity, width = self.decoder, scorer.capacity, self.decoder.hidden_size
        shape = capacity.slots, capacity.beam_size, 2 * len(decoder.layers) + 1, width
        self.states = decoder.embed_tokens.weight.new_empty(shape)
        table, cells = decoder.embed_tokens.weight.contiguous(), []
        for index, cell in enumerate(decoder.layers):
            # The first layer's input ends with the last output, which is a part of the state.
            inputs = width if index else table.size(1)
            own, fed = cell.weight_ih[:, :inputs], cell.weight_ih[:, inputs:]
            recurrent = packed(torch.cat([fed, cell.weight_hh], 1), cell.bias_hh, cell.weight_hh)
            cells.append((packed(own, cell.bias_ih, cell.weight_ih), recurrent))
        attention = None
        if decoder.attention is not None:
            weight = decoder.attention.output_proj.weight
            attention = packed(weight[:, -width:], None, weight)
        layers = native.Lstm(cells, attention, decoder.residuals, self.states)

        weight, bias = table, table.new_zeros(len(table))
        if not decoder.share_input_output_embed:
            weight, bias = decoder.fc_out.weight, decoder.fc_out.bias
        bias = functional.pad(bias, (0, padded_size(len(bias)) - len(bias)), value=-torch.inf)
        last = getattr(decoder, "additional_fc", None)
        project_out = last and packed(last.weight, last.bias)
        logits = table.new_empty(capacity.rows, len(bias))
        embedding, output = native.Embedding(table), packed(weight, bias)
        self.model = native.Model(embedding, layers, project_out, output, logits, None)

    def __call__(self, extent: Extent) -> native.Model:
        if extent.last_step == 0:
            self._start()
        return self.model

    def _start(self) -> None:
        """Give each slot its first state, and its source's keys and values."""
        scorer, decoder = self.scorer, self.decoder
        self.states[:, 0] = 0
        if scorer.whole_encoding is None:
            return
        # A slot that is not in use may get any sentence's.
        rows = torch.from_numpy(scorer.rows)[scorer.places.clamp(max=scorer.sentences - 1)]
        outputs, hiddens, cells, is_padding = (each[:, rows] for each in scorer.whole_encoding[:4])
        count = len(decoder.layers)
        hiddens, cells = hiddens[:count], cells[:count]
        if decoder.encoder_hidden_proj is not None:
            hiddens, cells = decoder.encoder_hidden_proj(hiddens), decoder.encoder_cell_proj(cells)
        self.states[:, 0, 1:] = torch.stack([hiddens, cells], 1).flatten(0, 1).transpose(0, 1)
        if decoder.attention is not None:
            self.model = self.model._replace(source=self._source(outputs, is_padding.T))

    def _source(self, outputs: Tensor, is_padding: Tensor) -> native.Source:
        """Apply the attention's products to the `[S, slots, E]` source, and not at every step."""
        attention, width = self.decoder.attention, self.decoder.hidden_size
        # The library divides a score by the root of the width, and fairseq's LSTM does not.
        to_keys = attention.input_proj.weight.T * width**0.5
        weight = torch.cat([to_keys, attention.output_proj.weight[:, :-width]])
        table = native.Matrix(weight)(outputs.transpose(0, 1)[~is_padding])
        lengths = is_padding.logical_not().sum(1)
        positions, shifts, columns = torch.arange(len(outputs)), self.scorer.shifts, None
        rows = (lengths.cumsum(0) - lengths).unsqueeze(1) + positions
        if self.scorer.wants_attention and self.decoder.need_attn:
            shifts = torch.zeros_like(lengths) if shifts is None else shifts
            columns = (positions + shifts.unsqueeze(1)) % len(outputs)
        return native.Source({0: table}, rows, lengths, columns)
