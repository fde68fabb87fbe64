"""Which models the fast engine computes exactly as fairseq does."""

from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from torch import nn

# These are exact classes, since a subclass may compute anything. They are given by name, since some
# cannot be imported without optional packages.
DECODERS = {
    "fairseq.models.transformer.transformer_decoder.TransformerDecoderBase",
    "fairseq.models.transformer.transformer_decoder.TransformerDecoder",
    "fairseq.models.speech_to_text.s2t_transformer.TransformerDecoderScriptable",
    "fairseq.models.speech_to_text.convtransformer.TransformerDecoderNoExtra",
    "fairseq_plugin.models.stacks.ExtendedDecoder",
}
ENCODERS = {
    "fairseq.models.transformer.transformer_encoder.TransformerEncoder",
    "fairseq.models.transformer.transformer_encoder.TransformerEncoderBase",
}
PARTS = {
    *DECODERS,
    *ENCODERS,
    "fairseq.modules.fairseq_dropout.FairseqDropout",
    "fairseq.modules.layer_drop.LayerDropModuleList",
    "fairseq.modules.layer_norm.FusedLayerNorm",
    "fairseq.modules.learned_positional_embedding.LearnedPositionalEmbedding",
    "fairseq.modules.multihead_attention.MultiheadAttention",
    "fairseq.modules.sinusoidal_positional_embedding.SinusoidalPositionalEmbedding",
    "fairseq.modules.transformer_layer.TransformerDecoderLayer",
    "fairseq.modules.transformer_layer.TransformerDecoderLayerBase",
    "fairseq.modules.transformer_layer.TransformerEncoderLayer",
    "fairseq.modules.transformer_layer.TransformerEncoderLayerBase",
    "fairseq_plugin.models.embeddings.AdaptiveEmbedding",
    "fairseq_plugin.models.embeddings.LearnedPositions",
    "fairseq_plugin.models.relative.RelativeBias",
    "torch.nn.modules.container.ModuleList",
    "torch.nn.modules.container.Sequential",
    "torch.nn.modules.linear.Linear",
    "torch.nn.modules.normalization.LayerNorm",
    "torch.nn.modules.sparse.Embedding",
}
# The modules whose `get_normalized_probs` is a plain log-softmax.
SOFTMAX_MODELS = {
    "fairseq.models.fairseq_model",
    "fairseq.models.speech_to_text.convtransformer",
    "fairseq.models.speech_to_text.s2t_transformer",
    "fairseq.models.speech_to_text.xm_transformer",
    "fairseq.models.transformer.transformer_base",
}
# The modules whose model's `forward` only calls its encoder, if it has one, and then its decoder.
PLAIN_MODELS = {
    "fairseq.models.bart.model",
    "fairseq.models.fairseq_model",
    "fairseq.models.speech_to_text.convtransformer",
    "fairseq.models.speech_to_text.s2t_transformer",
    "fairseq.models.transformer.transformer_base",
    "fairseq.models.transformer.transformer_legacy",
    "fairseq_plugin.models.transformer",
}
# Attributes that change a module's computation when they are set.
OPTIONS = (
    "add_zero_attn",
    "apply_during_inference",
    "attn_ln",
    "bias_k",
    "c_attn",
    "cross_self_attention",
    "ffn_layernorm",
    "max_norm",
    "onnx_trace",
    "skip_embed_dim_check",
    "use_xformers",
    "w_resid",
)


def unsupported_reason(model: Any) -> str | None:
    """Return why the fast engine cannot run this model, or None if it can."""
    decoder = getattr(model, "decoder", None)
    if decoder is None or _class_name(decoder) not in DECODERS:
        return f"its decoder is a {type(decoder or model).__name__}"
    if (
        model.get_normalized_probs.__module__ not in SOFTMAX_MODELS
        or type(model).get_normalized_probs_scriptable
        is not BaseFairseqModel.get_normalized_probs_scriptable
    ):
        return "it has its own get_normalized_probs"
    if torch.is_autocast_enabled(next(decoder.parameters()).device.type):
        return "autocast is on"
    if decoder.quant_noise is not None:
        return "it has quantisation noise"
    if reason := layers_unsupported_reason(model):
        return reason
    if reason := _module_unsupported_reason(decoder):
        return f"decoder {reason}"
    if any((layer.encoder_attn is None) == hasattr(model, "encoder") for layer in decoder.layers):
        return "its encoder and its attention to one do not come together"
    return None


def layers_unsupported_reason(model: Any) -> str | None:
    """Return why some module inside the decoder must run its own `forward`, or None."""
    for name, module in list(model.decoder.named_modules(prefix="decoder"))[1:]:
        if reason := _module_unsupported_reason(module):
            return f"{name} {reason}"
    return None


def has_plain_forward(model: Any) -> bool:
    """Return whether scoring may go straight to the model's encoder and decoder."""
    is_plain = getattr(model.forward, "__module__", None) in PLAIN_MODELS
    hooks = [*model._forward_hooks.values(), *model._forward_pre_hooks.values()]
    return is_plain and all(hook.__module__.startswith("fairseq_plugin.") for hook in hooks)


def has_plain_encoder(model: Any) -> bool:
    """Return whether the fast engine can run the encoder too. If not, fairseq runs it."""
    encoder: Any = getattr(model, "encoder", None)
    return (
        _class_name(encoder) in ENCODERS
        and len(encoder.layers) > 0
        and encoder.quant_noise is None
        and not any(map(_module_unsupported_reason, encoder.modules()))
    )


def _module_unsupported_reason(module: nn.Module) -> str | None:
    if _class_name(module) not in PARTS:
        return f"is a {type(module).__name__}"
    return _altered_reason(module)


def computes_as_written(module: nn.Module) -> bool:
    """Return whether a module does what its class does at inference, and nothing else."""
    return _altered_reason(module) is None


def _altered_reason(module: nn.Module) -> str | None:
    if module.training:
        return "is in training mode"
    if module._forward_hooks or module._forward_pre_hooks:
        return "has a forward hook"
    # Activation checkpointing replaces `forward` too, but computes the same.
    if "forward" in vars(module) and "precheckpoint_forward" not in vars(module):
        return "has its own forward"
    for option in OPTIONS:
        value = vars(module).get(option, module._parameters.get(option))
        if option in module._modules or not (value is None or value is False):
            return "retains dropout" if option == "apply_during_inference" else f"uses {option}"
    return None


def _class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"
