"""Encodes speech for a decoder's batched search, with no padding leaking into the states."""

import functools
from collections.abc import Sequence
from typing import Any

from fairseq.models.speech_to_text.s2t_conformer import S2TConformerEncoder
from fairseq.models.speech_to_text.s2t_transformer import S2TTransformerEncoder
from fairseq.models.wav2vec.wav2vec2_asr import Wav2VecEncoder
from torch import Tensor, nn

from fairseq_plugin.engine import samples
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.speech.acoustic import acoustic, convolutions, fast

# These are exact classes, since another may give its decoder more than states and a mask.
JOINABLE = (S2TTransformerEncoder, S2TConformerEncoder, Wav2VecEncoder)
UNUSED_OUTPUTS = ("encoder_embedding", "encoder_states", "src_tokens", "src_lengths")


def encode_apart(models: Sequence[Any], engine: str = "auto") -> bool:
    """Make the models' encoders ignore padding, and return False if any of them cannot.

    On a GPU, the fast engine takes the batch. Otherwise fairseq takes one utterance at a time.
    """
    if any(type(getattr(model, "encoder", None)) not in JOINABLE for model in models):
        return False
    for model in models:
        states: acoustic.Forward = functools.partial(_one_by_one, model)
        may_be_fast = engine != "generic" and next(model.parameters()).is_cuda
        if may_be_fast and fast.unsupported_reason(model) is None:
            states = fast.FastEncoder(model).states
        model.encoder.forward_torchscript = functools.partial(_encode, model, states)
    return True


def _one_by_one(model: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    with in_pytorch.without_cudnn_attention():
        outputs = (model.encoder(**acoustic.net_input(model, [each])) for each in inputs)
        return [acoustic.unlisted(output["encoder_out"])[:, 0] for output in outputs]


def _encode(model: Any, encode: acoustic.Forward, net_input: samples.NetInput) -> dict[str, Any]:
    states = encode(acoustic.unpadded(net_input))
    joined = nn.utils.rnn.pad_sequence(states)  # [S, B, D]
    padding = convolutions.padding_mask([len(each) for each in states], joined.device)
    if isinstance(model.encoder, Wav2VecEncoder):
        return {"encoder_out": joined, "padding_mask": padding}
    unused: dict[str, Any] = {key: [] for key in UNUSED_OUTPUTS}
    return {**unused, "encoder_out": [joined], "encoder_padding_mask": [padding]}
