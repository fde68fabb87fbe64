"""The fast engine for speech encoders, whose output for an utterance is the same in any batch.

A GPU is bound by launches, so it takes the padded batch with masks. A CPU is bound by arithmetic,
so it joins the utterances' frames end to end, and shares only the matrix products among them.
"""

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from fairseq.models.hubert import HubertCtc, HubertModel
from fairseq.models.speech_to_text.s2t_transformer import S2TTransformerEncoder
from fairseq.models.wav2vec import wav2vec2
from fairseq.models.wav2vec.wav2vec2_asr import Wav2Vec2Seq2SeqModel, Wav2VecCtc
from fairseq.modules import TransformerEncoderLayer
from torch import Tensor

from fairseq_plugin import kernels
from fairseq_plugin.engine.fast.weights import Layers, releaser
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.kernels.linear import Backend
from fairseq_plugin.speech.acoustic import acoustic, convolutions

# These are exact classes, since a subclass may compute anything.
WAV2VEC = (Wav2VecCtc, HubertCtc, Wav2Vec2Seq2SeqModel)
TRUNKS = (wav2vec2.Wav2Vec2Model, HubertModel)
LAYERS = (wav2vec2.TransformerSentenceEncoderLayer, TransformerEncoderLayer)


def unsupported_reason(model: Any) -> str | None:
    """Say why the fast engine cannot run this model's encoder, or return None if it can."""
    encoder = acoustic.encoder_of(model)
    if type(model) in WAV2VEC:
        trunk = encoder.w2v_model
        if type(trunk) not in TRUNKS or type(trunk.encoder) is not wav2vec2.TransformerEncoder:
            return f"its encoder is a {type(trunk).__name__}'s {type(trunk.encoder).__name__}"
        if getattr(trunk, "input_quantizer", None) or getattr(trunk, "crop_seq_to_multiple", 1) > 1:
            return "it quantises or crops its input"
    elif type(encoder) is not S2TTransformerEncoder:
        return f"its encoder is a {type(encoder).__name__}"
    if not (layers := _layers(model)) or any(type(layer) not in LAYERS for layer in layers):
        return "its layers are not fairseq's plain ones"
    for part in model.modules():
        if part.training or getattr(part, "apply_during_inference", False):
            return "it retains dropout"
        # Weight norm is a hook too, on a convolution that is called as it is.
        if part._forward_hooks or (part._forward_pre_hooks and not hasattr(part, "weight_g")):
            return "it has a forward hook"
    return None


class FastEncoder:
    """A speech encoder on the fast engine's layers.

    With `frees_originals`, fairseq cannot run the model's own encoder any more.
    """

    def __init__(self, model: Any, backend: Backend = "best", frees_originals: bool = False):
        self.model = model
        self.is_wav2vec = type(model) in WAV2VEC
        self.encoder = encoder = acoustic.encoder_of(model)
        stack = encoder.w2v_model.encoder if self.is_wav2vec else encoder
        layers = _layers(model)
        if self.is_wav2vec:  # It has the same layer, under other names.
            layers = [
                SimpleNamespace(
                    **layer._modules,
                    named_parameters=layer.named_parameters,
                    activation_fn=layer.activation_fn,
                    normalize_before=layer.layer_norm_first,
                )
                for layer in layers
            ]
        release = releaser(model) if frees_originals else None
        self.layers = Layers(
            SimpleNamespace(layers=layers, layer_norm=stack.layer_norm), backend, release
        )

    def scores(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return each utterance's raw `[frames, outputs]`."""
        hidden, lengths = self._encode(inputs)
        scores = hidden if self.is_wav2vec else self.encoder.ctc_proj(hidden)
        if isinstance(self.model, Wav2VecCtc):  # It may add a weight to the blank.
            scores = self.model.get_logits({"encoder_out": scores, "padding_mask": None})
        return _utterances(scores, lengths)

    def states(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return each utterance's `[frames, D]`, for a decoder to attend to."""
        return _utterances(*self._encode(inputs))

    def _encode(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        hidden, lengths = (self._joined if inputs[0].is_cpu else self._padded)(inputs)
        if self.is_wav2vec and self.encoder.proj is not None:
            hidden = self.encoder.proj(hidden)
        return hidden, lengths

    def _joined(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        embedded = [self._embed([each])[0][0] for each in inputs]
        lengths = [len(each) for each in embedded]

        def attend(block: int, projected: Tensor) -> Tensor:
            return torch.cat([self._attend(rows[None]) for rows in projected.split(lengths)])

        return self._through_layers(torch.cat(embedded), attend), lengths

    def _padded(self, inputs: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
        embedded, lengths = self._embed(inputs)
        shape, is_heard = embedded.shape[:2], None
        if min(lengths) < max(lengths):
            is_heard = ~convolutions.padding_mask(lengths, embedded.device)[:, None, None]

        def attend(block: int, projected: Tensor) -> Tensor:
            return self._attend(projected.unflatten(0, shape), is_heard)

        hidden = self._through_layers(embedded.flatten(0, 1).contiguous(), attend)
        return hidden, lengths

    def _embed(self, inputs: Sequence[Tensor]) -> convolutions.Embedded:
        if self.is_wav2vec:
            return convolutions.embed_waveforms(self.encoder.w2v_model, inputs)
        return convolutions.embed_features(self.encoder, inputs)

    def _attend(self, projected: Tensor, is_heard: Tensor | None = None) -> Tensor:
        """Turn `[B, T, 3 * D]` queries, keys and values into `[B * T, D]`."""
        query, key, value = projected.unflatten(2, (3, self.layers.heads, -1)).permute(
            2, 0, 3, 1, 4
        )
        attended = in_pytorch.attention(query, key, value, is_heard)
        return attended.transpose(1, 2).flatten(2).flatten(0, 1)

    def _through_layers(self, hidden: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        # Triton launches on the current device, whichever one holds the tensors.
        with torch.cuda.device(hidden.device) if hidden.is_cuda else contextlib.nullcontext():
            return self.layers(hidden, kernels.for_device(hidden.device, hidden.dtype), attend)


def _utterances(rows: Tensor, lengths: list[int]) -> list[Tensor]:
    """Split rows that are joined end to end, or padded to the longest utterance."""
    parts = rows.split(lengths if len(rows) == sum(lengths) else max(lengths))
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def _layers(model: Any) -> Any:
    encoder = acoustic.encoder_of(model)
    return (
        encoder.w2v_model.encoder.layers if type(model) in WAV2VEC else encoder.transformer_layers
    )
