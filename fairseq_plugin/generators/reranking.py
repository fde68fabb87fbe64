"""Reorders any generator's hypotheses, by a second model or by minimum Bayes risk."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from fairseq.data import Dictionary, data_utils
from fairseq.models import FairseqIncrementalDecoder
from fairseq.modules import FairseqDropout
from sacrebleu.metrics import CHRF
from torch import Tensor, nn

from fairseq_plugin.engine import samples
from fairseq_plugin.engine.encoding import Member
from fairseq_plugin.engine.scoring import Targets, score_targets, scoring_unsupported_reason
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import for_fairseq
from fairseq_plugin.generators.base import Generator
from fairseq_plugin.generators.members import find_members
from fairseq_plugin.generators.registry import Context
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.search.request import DEFAULT_START, Request
from fairseq_plugin.text.subwords import Subwords


class Reranker(Protocol):
    def obstacle(self, request: Request) -> str | None:
        """Say why it cannot score all of a request's hypotheses, if so."""

    def score(
        self, requests: Sequence[Request], net_input: samples.NetInput, start_token: int
    ) -> list[float]:
        """Return a log-scale score for each hypothesis, in order. Higher is better."""


class RerankedGenerator(Generator):
    """Wraps a generator, and sorts its hypotheses by a mix of their scores and a reranker's."""

    def __init__(self, inner: Any, models: Sequence[nn.Module], reranker: Reranker, weight: float):
        self.inner, self.models = inner, models
        self.reranker, self.weight = reranker, weight

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def submit(self, submission: Submission[Request]) -> None:
        requests, sample = submission.requests, submission.sample
        assert sample is not None
        if isinstance(self.inner, Generator):
            self.inner.submit(own := Submission(requests, sample))
            own.wait()
        else:
            device = samples.source(sample["net_input"]).device
            arguments = for_fairseq.arguments_of(requests, self.inner.pad, device)
            rows = self.inner.generate(self.models, sample, **arguments)
            for request, dicts in zip(requests, rows, strict=True):
                for_fairseq.read_dicts(request, dicts)
        for request in requests:
            if obstacle := self.reranker.obstacle(request):
                request.hypotheses, request.error = (), obstacle
        if hypotheses := [each for request in requests for each in request.hypotheses]:
            start = requests[0].start_token
            start = self.inner.eos if start == DEFAULT_START else start
            scores = self.reranker.score(requests, sample["net_input"], start)
            for hypothesis, score in zip(hypotheses, scores, strict=True):
                own_score = float(hypothesis.score)
                mixed = self.weight * score + (1 - self.weight) * own_score
                mixed = mixed if self.weight else own_score
                hypothesis.score = -math.inf if math.isnan(mixed) else float(np.float32(mixed))
        for request in requests:
            request.hypotheses = sorted(request.hypotheses, key=lambda each: -each.score)
        submission.finish()

    def dicts_of(self, request: Request) -> list[dict[str, Any]]:
        is_ours = isinstance(self.inner, Generator)
        return self.inner.dicts_of(request) if is_ours else super().dicts_of(request)


class ModelReranker:
    """Scores a hypothesis by its mean token log-probability under an autoregressive model."""

    def __init__(
        self, model: Any, dictionary: Dictionary, options: GenerationOptions, context: Context
    ):
        decoder = getattr(model, "decoder", None)
        if not isinstance(decoder, FairseqIncrementalDecoder) or samples.is_refined(model):
            name = type(model).__name__
            raise UsageError(f"the reranker, last in --path, is a {name}: not autoregressive")
        if decoder.dictionary.symbols != dictionary.symbols:
            raise UsageError("the reranker, last in --path, has another target dictionary")
        for module in model.modules():
            if isinstance(module, FairseqDropout):  # --retain-dropout is for drawing candidates
                module.apply_during_inference = False
        self.model = model
        self.bos, self.pad = dictionary.bos(), dictionary.pad()
        self.expects_bos = _was_trained_with_bos(model)
        # --engine fast and --quantize are for the models that generate.
        engine = "generic" if options.engine == "generic" else "auto"
        self.options, self.context = replace(options, engine=engine, quantize="none"), context
        self._owned_member = self._find_member() if context.owns_models else None

    def obstacle(self, request: Request) -> str | None:
        longest = int(self.model.max_decoder_positions())
        if any(len(each) > longest for each in self._targets(request)):
            return f"a hypothesis is longer than the reranker's {longest} positions"
        return None

    def score(
        self, requests: Sequence[Request], net_input: samples.NetInput, start_token: int
    ) -> list[float]:
        member = self._owned_member or self._find_member()
        tokens = [each for request in requests for each in self._targets(request)]
        outputs = data_utils.collate_tokens(tokens, self.pad).numpy()
        is_real = outputs != self.pad
        inputs = np.where(is_real, np.roll(outputs, 1, 1), self.pad)
        inputs[:, 0] = start_token
        sentences = np.repeat(range(len(requests)), [len(each.hypotheses) for each in requests])
        targets = Targets(inputs, outputs, sentences, self.pad)
        log_probs, _ = score_targets(member, self._own_source(net_input), targets)
        return [float(each.mean()) for each in log_probs.cpu().split(is_real.sum(1).tolist())]

    def _find_member(self) -> Member:
        self.model.eval()
        named = [("the reranker", self.model)]
        return find_members(named, self.options, self.context, scoring_unsupported_reason)[0]

    def _targets(self, request: Request) -> list[Tensor]:
        return [self._own_bos(torch.from_numpy(each.tokens.copy())) for each in request.hypotheses]

    def _own_bos(self, tokens: Tensor) -> Tensor:
        """Add or remove the leading `<s>`, to match what the reranker was trained on."""
        bare = tokens[1:] if len(tokens) > 1 and tokens[0] == self.bos else tokens
        return torch.cat([tokens.new_tensor([self.bos]), bare]) if self.expects_bos else bare

    def _own_source(self, net_input: samples.NetInput) -> samples.NetInput:
        source = samples.source(net_input)
        if not samples.is_text(source):
            return net_input
        padded = source.cpu()
        rows = [self._own_bos(row[row != self.pad]) for row in padded]
        pads_left = not padded[:, -1].eq(self.pad).any()
        tokens = data_utils.collate_tokens(rows, self.pad, left_pad=pads_left).to(source.device)
        return {**net_input, "src_tokens": tokens, "src_lengths": tokens.ne(self.pad).sum(1)}


def _was_trained_with_bos(model: Any) -> bool:
    # Our loader notes the training task. Otherwise a model built from flags holds them all.
    task = getattr(model, "training_task", None) or getattr(model, "args", None)
    name = getattr(task, "task", None) or getattr(task, "_name", None)
    return name in ("translation_lev", "denoising") or bool(getattr(task, "prepend_bos", False))


class BayesRiskReranker:
    """Scores a hypothesis by the log of its mean chrF against all of its sentence's hypotheses."""

    def __init__(self, dictionary: Dictionary, subwords: Subwords):
        self.metric = CHRF()
        self.dictionary, self.subwords = dictionary, subwords

    def obstacle(self, request: Request) -> None:
        return None

    def as_text(self, tokens: list[int]) -> str:
        subwords = self.subwords
        line = self.dictionary.string(torch.tensor(tokens), subwords.post_process)
        if subwords.bpe or subwords.post_process:
            return subwords.decode(line)
        # chrF ignores spaces, so the usual subword marks can go without knowing which are in use.
        return f"{line} ".replace("@@ ", "").replace("▁", " ")

    def score(
        self, requests: Sequence[Request], net_input: samples.NetInput, start_token: int
    ) -> list[float]:
        lists = ([self.as_text(h.tokens.tolist()) for h in each.hypotheses] for each in requests)
        return [score for texts in lists for score in self._log_utilities(texts)]

    def _log_utilities(self, texts: Sequence[str]) -> list[float]:
        def utility(text: str) -> float:
            chrf = (self.metric.sentence_score(text, [other]).score for other in texts)
            return sum(chrf) / (100 * len(texts))

        utilities = {text: utility(text) for text in set(texts)}
        return [math.log(max(utilities[text], 1e-9)) for text in texts]  # an empty text scores 0
