"""The log-probabilities of given targets, a few hundred tokens' logits at a time."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin import kernels
from fairseq_plugin.engine import encoding as encoders
from fairseq_plugin.engine import locks, samples
from fairseq_plugin.engine.fast.packing import Packing
from fairseq_plugin.engine.fast.prefill import Sources, prefill
from fairseq_plugin.engine.fast.source import Source, source_projections
from fairseq_plugin.engine.fast.weights import DecoderWeights
from fairseq_plugin.engine.generic import GenericEncoding, select_encoding
from fairseq_plugin.engine.support import unsupported_reason
from fairseq_plugin.kernels import in_pytorch, native
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.prompts import POSITIONS_AT_ONCE, runs_of
from fairseq_plugin.search.scores import padded_size

# Logits are made for this many positions at a time: enough to pay for reading the output layer.
LOGIT_ROWS = {"cpu": 192, "cuda": 1024}


class Targets(NamedTuple):
    """Padded targets. A position whose output is pad is only context, and gets no score."""

    inputs: np.ndarray  # [B, T]
    outputs: np.ndarray  # [B, T]
    sentences: np.ndarray  # [B] in order, each one's row of the sources
    pad: int


class Scored(NamedTuple):
    log_probs: Tensor  # fp32, of the outputs that are not pad, end to end
    attention: Tensor | None = None  # [B, T, S]


def scoring_unsupported_reason(model: Any) -> str | None:
    """Return why the fast engine cannot score with this model, or None if it can."""
    if getattr(getattr(model, "decoder", None), "factor_names", None):
        return "it has target factors"
    return unsupported_reason(model)


def score_targets(
    member: encoders.Member,
    net_input: samples.NetInput,
    targets: Targets,
    wants_attention: bool = False,  # only the fast engine gives it
) -> Scored:
    """Encode each source once, however many targets it has, and score them."""
    source = samples.source(net_input)
    with kernels.on_device(source.device):
        tokens = samples.host_tokens(net_input)
        samples.check_source(member.model, net_input, tokens)
        samples.check_targets(member.model, targets.inputs, targets.outputs)
        _, encodings = encoders.encode_with(member, net_input, tokens)
        if member.fast:
            weights = member.fast.weights
            is_native = weights.layers.stack and not wants_attention
            with native.own_threads() if is_native else contextlib.nullcontext():
                return _score_fast(weights, encodings, targets, wants_attention)
        with locks.exclusive([member.model]), in_pytorch.without_cudnn_attention():
            return Scored(_score_generic(member.model, encodings[0], targets, source.device))


def _score_fast(
    weights: DecoderWeights,
    encodings: Sequence[Source | None],
    targets: Targets,
    wants_attention: bool,
) -> Scored:
    table, is_scored = weights.embedding.table, targets.outputs != targets.pad
    is_fed = is_scored | (targets.inputs != targets.pad)
    lengths, own_kernels = is_fed.sum(1), kernels.for_device(table.device, weights.dtype)
    rows = min(LOGIT_ROWS.get(table.device.type, LOGIT_ROWS["cpu"]), max(1, is_scored.sum()))
    logits = table.new_empty(rows, padded_size(len(weights.output_weight)))
    log_probs, attentions = [table.new_empty(0, dtype=torch.float32)], []
    for run in runs_of(lengths, table.device):
        sources = _sources(weights, encodings, targets.sentences[run], lengths[run])
        inputs, packing = targets.inputs[run][is_fed[run]], Packing(lengths[run], table.device)
        states, attention = prefill(weights, own_kernels, inputs, packing, sources, wants_attention)
        if not (kept := is_scored[run][is_fed[run]]).all():
            states = states.index_select(0, upload(kept.nonzero()[0], table.device))
        outputs = upload(targets.outputs[run][is_scored[run]], table.device).unsqueeze(1)
        for first in range(0, len(states), rows):
            some = states[first : first + rows]
            found = weights.vocabulary_projection(some, logits[: len(some)])
            normaliser, _ = own_kernels.normalise(found)
            log_probs.append(found.gather(1, outputs[first : first + rows])[:, 0] - normaliser)
        if attention is not None:
            attentions += attention.cpu().split(lengths[run].tolist())
    if not attentions:
        return Scored(torch.cat(log_probs))
    own = [encodings[sentence] for sentence in targets.sentences]
    return Scored(torch.cat(log_probs), _padded(attentions, own, is_fed))


def _sources(
    weights: DecoderWeights,
    encodings: Sequence[Any],
    sentences: np.ndarray,
    target_lengths: np.ndarray,
) -> Sources | None:
    if encodings[0] is None:
        return None
    distinct, firsts = np.unique(sentences, return_index=True)
    states = torch.cat([encodings[sentence].states for sentence in distinct])
    return Sources(
        {block: project(states) for block, project in source_projections(weights).items()},
        Packing(np.array([len(encodings[each].states) for each in distinct]), states.device),
        Packing(np.add.reduceat(target_lengths, firsts), states.device),
    )


def _padded(attentions: Sequence[Tensor], sources: Sequence[Any], is_fed: np.ndarray) -> Tensor:
    """Spread each target's attention over the columns and positions of the padded batch."""
    padded = np.zeros((*is_fed.shape, sources[0].width), dtype=np.float32)
    for own, attention, source, fed in zip(padded, attentions, sources, is_fed, strict=True):
        own[np.ix_(fed, source.columns)] = attention[:, : len(source.columns)].numpy()
    return torch.from_numpy(padded)


def _score_generic(
    model: Any, encoding: GenericEncoding, targets: Targets, device: torch.device
) -> Tensor:
    lengths, log_probs = (targets.inputs != targets.pad).sum(1), []
    budget = POSITIONS_AT_ONCE.get(device.type, POSITIONS_AT_ONCE["cpu"]) // 2
    at_once = max(1, budget // targets.inputs.shape[1])
    for first in range(0, len(lengths), at_once):
        run = slice(first, first + at_once)
        inputs, outputs = (
            upload(np.ascontiguousarray(each[run, : lengths[run].max()]), device)
            for each in (targets.inputs, targets.outputs)
        )
        order = upload(targets.sentences[run], device)
        rows = select_encoding(model, copy.deepcopy(encoding.output), order)
        output = model.decoder(inputs, encoder_out=rows)
        everything = model.get_normalized_probs(output, log_probs=True, sample=None)
        log_probs.append(everything.gather(2, outputs[..., None])[..., 0][outputs != targets.pad])
    return torch.cat(log_probs).float()
