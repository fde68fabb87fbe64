"""Puts a search together from models and settings, and finds the scheduler that runs it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fairseq_plugin.engine import locks, samples
from fairseq_plugin.engine.backend import SearchBackend
from fairseq_plugin.engine.fast.model import FastModel
from fairseq_plugin.engine.fast.source import Source, sources_of
from fairseq_plugin.engine.generic import GenericEncoding
from fairseq_plugin.engine.scheduler import Scheduler
from fairseq_plugin.engine.submission import Limits
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.settings import SearchSettings


class Member(NamedTuple):
    """A model of the ensemble, or the language model."""

    model: Any
    fast: FastModel | None  # None on the generic engine


def encode(
    members: Sequence[Member],
    net_input: samples.NetInput,
    tokens: np.ndarray | None,  # the source on the host, if it is text
    requests: Sequence[Request],
) -> list[Any]:
    """Give the requests, which are rows of the batch, their encodings.

    Return fairseq's own encoder outputs, for the members that have them.
    """
    outputs, by_member = zip(
        *(encode_with(each, net_input, tokens) for each in members), strict=True
    )
    for request in requests:
        request.encodings = [encodings[request.row] for encodings in by_member]
        sources = [each for each in request.encodings if isinstance(each, Source)]
        request.source_length = max((len(each.columns) for each in sources), default=0)
        request.source_width = max((each.width for each in sources), default=0)
    return list(outputs)


def encode_with(
    member: Member, net_input: samples.NetInput, tokens: np.ndarray | None
) -> tuple[Any, Sequence[Any]]:
    """Return fairseq's own encoder output if there is one, and an encoding for each row."""
    (model, fast), rows = member, len(samples.source(net_input))
    if fast and fast.encoder and tokens is not None:
        return None, fast.encoder(tokens, net_input.get("token_embeddings"))
    with locks.exclusive([model]):
        output = samples.encode(model, net_input)
    if fast:
        return output, [None] * rows if output is None else sources_of(output)
    return output, [GenericEncoding(output, tokens)] * rows


@contextlib.contextmanager
def scheduler_for(
    members: Sequence[Member],
    settings: SearchSettings,
    limits: Limits,
    device: torch.device,
    observers: Sequence[LogitsProcessor] = (),
) -> Iterator[Scheduler]:
    """Provide the scheduler for one call.

    Calls with the same fast models and settings share a scheduler. Any other gets its own.
    """
    models = [fast.weights if fast else model for model, fast in members]
    home, generic = members[0].fast, [model for model, fast in members if not fast]
    if home and not generic and not observers:
        key = (settings, limits, models)
        yield home.scheduler(
            key, lambda: Scheduler(SearchBackend(models, settings, device), limits)
        )
    else:
        with locks.exclusive(generic):
            yield Scheduler(SearchBackend(models, settings, device, observers, False), limits)
