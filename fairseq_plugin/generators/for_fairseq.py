"""Translates between our requests and hypotheses, and fairseq's samples and dicts.

That is needed only where fairseq is the caller, or the task or the generator is someone else's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from fairseq.data import data_utils
from fairseq.token_generation_constraints import pack_constraints, unpack_constraints
from torch import Tensor

from fairseq_plugin.engine import samples
from fairseq_plugin.errors import UsageError
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.request import DEFAULT_START, Request

# These fields of a hypothesis are keys of its dict only where they are set.
OPTIONAL_KEYS = ("steps", "lattice", "text", "words")


def requests_of(sample: dict[str, Any]) -> list[Request]:
    """Return a request for each row. `records` is a documented key, and `names` is our own."""
    count = len(samples.source(sample["net_input"]))
    numbers = sample["id"].tolist() if torch.is_tensor(sample.get("id")) else range(count)
    names = sample.get("names") or [f"sentence {number}" for number in numbers]
    records = sample.get("records") or [{}] * count
    if len(records) != count:
        raise UsageError(f"the sample has {len(records)} record(s) for {count} row(s)")
    return list(map(Request, numbers, names, records))


def apply_arguments(
    requests: Sequence[Request],
    prefix_tokens: Tensor | None = None,
    constraints: Tensor | None = None,
    bos_token: int | None = None,
) -> None:
    """Give each request its share of the arguments of fairseq's `generate`."""
    for name, rows in {"prefix_tokens": prefix_tokens, "constraints": constraints}.items():
        if rows is not None and len(rows) != len(requests):
            raise UsageError(f"{name} has {len(rows)} row(s) for {len(requests)} sentence(s)")
    if prefix_tokens is not None:
        for request, tokens in zip(requests, prefix_tokens.long().tolist(), strict=True):
            request.prefix = tuple(tokens)
    if constraints is not None:
        for request, packed in zip(requests, constraints.cpu(), strict=True):
            request.required = [tuple(each.tolist()) for each in unpack_constraints(packed)]
    if bos_token is not None:
        for request in requests:
            request.start_token = int(bos_token)


def arguments_of(requests: Sequence[Request], pad: int, device: torch.device) -> dict[str, Any]:
    """Do the reverse of `apply_arguments`, for a generator or a task that is not ours."""
    arguments: dict[str, Any] = {"prefix_tokens": None, "constraints": None}
    if any(request.prefix for request in requests):
        rows = [torch.tensor(request.prefix, dtype=torch.long) for request in requests]
        arguments["prefix_tokens"] = data_utils.collate_tokens(rows, pad).to(device)
    if any(request.required for request in requests):
        phrases = [list(map(torch.IntTensor, request.required)) for request in requests]
        arguments["constraints"] = pack_constraints(phrases).to(device)
    if requests[0].start_token != DEFAULT_START:
        arguments["bos_token"] = requests[0].start_token
    return arguments


def dict_of(hypothesis: Hypothesis) -> dict[str, Any]:
    attention = hypothesis.attention
    # These are copies, since fairseq's commands divide the scores in place.
    result = {
        "tokens": torch.from_numpy(hypothesis.tokens.copy()),
        "score": torch.from_numpy(np.array(hypothesis.score, np.float32)),
        "positional_scores": torch.from_numpy(hypothesis.token_scores.copy()),
        "attention": None if attention is None else torch.from_numpy(attention),
        "alignment": hypothesis.alignment,
    }
    for key in OPTIONAL_KEYS:
        if (value := getattr(hypothesis, key)) is not None:
            result[key] = value
    if hypothesis.factor_symbols:
        result["factors"] = hypothesis.factor_symbols
    if hypothesis.frame_scores is not None:
        result["frame_scores"] = torch.from_numpy(hypothesis.frame_scores)
    if hypothesis.is_cut:
        result["finish_reason"] = "length"
    return result


def read_dicts(request: Request, dicts: Sequence[dict[str, Any]]) -> None:
    """Give a request the hypotheses, or the error, that fairseq's `generate` returned for it."""
    request.hypotheses = [_hypothesis_of(each) for each in dicts if "error" not in each]
    if not request.hypotheses:
        request.error = dicts[0]["error"] if dicts else "the generator gave no hypothesis"


def _hypothesis_of(given: dict[str, Any]) -> Hypothesis:
    attention, frame_scores = _floats(given.get("attention")), given.get("frame_scores")
    return Hypothesis(
        _tokens(given),
        _floats(given.get("positional_scores")),
        float(given.get("score", 0)),
        attention if attention.size else None,
        is_cut=given.get("finish_reason") == "length",
        alignment=given.get("alignment"),
        factor_symbols=given.get("factors") or (),
        history=list(map(_tokens, given.get("history", ()))),
        frame_scores=None if frame_scores is None else _floats(frame_scores),
        **{key: given.get(key) for key in OPTIONAL_KEYS},
    )


def _tokens(given: dict[str, Any]) -> np.ndarray:
    return torch.as_tensor(given["tokens"]).long().numpy(force=True)


def _floats(values: Any) -> np.ndarray:
    return torch.as_tensor(() if values is None else values).float().numpy(force=True)
