"""Runs the models' encoders, and gives each request its encodings."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from fairseq import utils
from torch import nn

from fairseq_plugin.engine import locks, samples
from fairseq_plugin.engine.fast.model import FastModel
from fairseq_plugin.engine.fast.source import Source, sources_of
from fairseq_plugin.engine.generic import GenericEncoding
from fairseq_plugin.errors import UsageError
from fairseq_plugin.search.request import Request


class Member(NamedTuple):
    """A model of the ensemble, or the language model."""

    model: nn.Module
    fast: FastModel | None  # None on the generic engine

    @property
    def takes_tokens(self) -> bool:
        """Whether it can encode a request's tokens with no sample around them."""
        return bool(self.fast and (self.fast.encoder or not hasattr(self.model, "encoder")))

    @property
    def device(self) -> torch.device:
        if self.fast:
            return self.fast.weights.embedding.table.device
        return next(self.model.parameters(), torch.empty(0)).device


def encode(
    members: Sequence[Member], requests: Sequence[Request], net_input: samples.NetInput | None
) -> list[Any]:
    """Encode the requests, which are the rows of `net_input` if there is one.

    Return fairseq's own encoder outputs, for the members that have them.
    """
    if net_input is None:
        outputs, by_member = [], [_encode_tokens(each, requests) for each in members]
    else:
        sources = [request.source for request in requests]
        tokens = None if sources[0] is None else np.array(sources)
        pairs = [encode_with(each, net_input, tokens) for each in members]
        outputs, by_member = [each[0] for each in pairs], [each[1] for each in pairs]
    for row, (request, *encodings) in enumerate(zip(requests, *by_member, strict=True)):
        request.encodings, request.row = encodings, row
        for each in encodings:
            if isinstance(each, Source):
                request.source_length = max(request.source_length, len(each.columns))
                request.source_width = max(request.source_width, each.width)
        if net_input is None:
            request.source_width = request.source_length
    if requests[0].predicts_length:
        for request, ratio in zip(requests, _length_ratios(outputs), strict=True):
            request.expected_length = ratio * request.size
    return outputs


def encode_with(
    member: Member, net_input: samples.NetInput, tokens: np.ndarray | None
) -> tuple[Any, Sequence[Any]]:
    """Return fairseq's own encoder output if there is one, and an encoding for each row."""
    (model, fast), rows = member, len(samples.source(net_input))
    if fast and fast.encoder and tokens is not None:
        return None, fast.encoder(tokens, net_input.get("token_embeddings"))
    if member.device.type == "cuda":
        net_input = utils.move_to_cuda(net_input, member.device)
    with locks.exclusive([model]):
        output = samples.encode(model, net_input)
    if fast:
        return output, [None] * rows if output is None else sources_of(output)
    return output, [GenericEncoding(output, tokens)] * rows


def _encode_tokens(member: Member, requests: Sequence[Request]) -> Sequence[Source | None]:
    if not (member.fast and (encoder := member.fast.encoder)):
        return [None] * len(requests)
    sources = [request.source or () for request in requests]
    lengths = np.fromiter(map(len, sources), np.int64, len(sources))
    is_real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(is_real.shape, encoder.pad)
    tokens[is_real] = np.fromiter(itertools.chain.from_iterable(sources), np.int64)
    return encoder(tokens)


def _length_ratios(outputs: Sequence[Any]) -> list[float]:
    heads = (each.get("length_ratio", ()) for each in outputs if isinstance(each, dict))
    if not (ratios := [ratio for head in heads for ratio in head]):
        raise UsageError("--brevity-penalty-type learned needs a model with a --length-ratio-head")
    return torch.stack(ratios).float().mean(0).tolist()
