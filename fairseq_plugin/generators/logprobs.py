"""`--generator logprobs` gives each utterance's frame scores, for a decoder such as Kaldi's."""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators.base import Generator
from fairseq_plugin.generators.frame_scores import FrameScorer
from fairseq_plugin.generators.registry import GeneratorRequest, register_generator
from fairseq_plugin.notices import notice
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.search.hypothesis import Hypothesis
from fairseq_plugin.search.request import Request
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices

PRIOR_FLOOR = 5e-6  # Espresso's


@register_generator("logprobs")
class LogProbsGenerator(Generator):
    """Gives one hypothesis an utterance, which has `frame_scores` and no tokens."""

    kind = Where.FRAME_SCORES

    def __init__(self, request: GeneratorRequest):
        self.scorer = FrameScorer(request)
        self.is_fast = self.scorer.is_fast
        self.log_prior = _log_prior(request.options.state_prior, self.scorer)

    def submit(self, submission: Submission[Request]) -> None:
        assert submission.sample is not None
        for request, scores in zip(
            submission.requests, self.scorer(submission.sample), strict=True
        ):
            frames = (scores - self.log_prior).numpy()
            nothing = np.empty(0, np.int64), np.empty(0, np.float32)
            request.hypotheses = [Hypothesis(*nothing, 0, frame_scores=frames)]
        submission.finish()


def _log_prior(source: str | None, scorer: FrameScorer) -> Tensor:
    stored = [getattr(model, "state_prior", None) for model in scorer.models]
    if source is None:
        if any(prior is not None for prior in stored):
            notice("the model stores a prior, which --state-prior model would subtract")
        return torch.zeros(())
    priors, weights = stored, scorer.weights
    if source != "model":
        priors, weights = [torch.from_numpy(kaldi_matrices.read(source, "--state-prior"))], [1]
    mean = torch.zeros(())
    for prior, weight in zip(priors, weights, strict=True):
        if prior is None:
            raise UsageError("--state-prior model: the checkpoint stores no prior")
        counts = prior.detach().cpu().double().squeeze()
        if counts.shape != (scorer.outputs,):
            shape = " x ".join(map(str, counts.shape)) or "1"
            raise UsageError(f"--state-prior has {shape} numbers, for {scorer.outputs} outputs")
        if counts.min() < 0 or not 0 < counts.sum() < torch.inf:
            raise UsageError("--state-prior must hold counts or probabilities, not their logs")
        mean = mean + weight * counts / counts.sum()
    floored = mean.clamp(min=PRIOR_FLOOR)
    return (floored / floored.sum()).log().float()
