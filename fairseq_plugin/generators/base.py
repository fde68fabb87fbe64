"""What all of our generators share: `submit`, and fairseq's `generate` call on top of it."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.generators import for_fairseq
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.request import Request

logger = logging.getLogger(__name__)

GAVE_NAN = "the model gave NaN"


class Generator:
    kind: ClassVar[Where | None] = None  # It decides which options apply.
    takes_tokens = False  # whether a submission needs no sample
    is_asynchronous = False  # whether `submit` only queues the requests for the engine
    is_fast: Sequence[bool] = ()  # for each model, whether it runs on the fast engine
    eos: int

    def submit(self, submission: Submission[Request]) -> None:
        """Give each request its hypotheses or an error, now or later, and finish the submission."""
        raise NotImplementedError

    @torch.no_grad()
    def generate(
        self,
        models: Sequence[nn.Module],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> list[list[dict[str, Any]]]:
        requests = for_fairseq.requests_of(sample)
        for_fairseq.apply_arguments(requests, prefix_tokens, constraints, bos_token)
        if requests:
            self.submit(submission := Submission(requests, sample))
            submission.wait()
        return list(map(self.dicts_of, requests))

    def dicts_of(self, request: Request) -> list[dict[str, Any]]:
        """Return a request's hypotheses as fairseq's callers expect them, and never none."""
        if request.error is None:
            return list(map(self.dict_of, request.hypotheses))
        logger.warning("%s: %s, so it is left empty", request.name, request.error)
        return [self.dict_of(self.placeholder()) | {"error": request.error}]

    def dict_of(self, hypothesis: Hypothesis) -> dict[str, Any]:
        return for_fairseq.dict_of(hypothesis)

    def placeholder(self) -> Hypothesis:
        return Hypothesis(np.array([self.eos]), np.array([-np.inf], np.float32), -np.inf)


def note_nan(request: Request) -> None:
    """Report a model's NaN. It is the request's error only if no hypothesis is left."""
    if request.hypotheses:
        logger.warning("%s: %s, so some hypotheses were lost", request.name, GAVE_NAN)
    else:
        request.error = GAVE_NAN
