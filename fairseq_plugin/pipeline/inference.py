"""A task's generator, as the pipeline drives it: submissions go in, whoever wrote either."""

import copy
import dataclasses
import functools
import gc
import time
from collections.abc import Sequence
from typing import Any

import torch
from fairseq import utils
from fairseq.sequence_generator import SequenceGenerator

from fairseq_plugin.engine import samples
from fairseq_plugin.engine.engine import Engine
from fairseq_plugin.engine.memory import is_out_of_memory
from fairseq_plugin.engine.submission import Limits, Submission
from fairseq_plugin.generators import for_fairseq
from fairseq_plugin.generators.base import Generator
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.generators.registry import Context
from fairseq_plugin.hooks import tasks
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.search.request import Request
from fairseq_plugin.text.subwords import Subwords

# The `inference_step` of these tasks only chooses the arguments of `generate`.
KNOWN_TASKS = ("fairseq.tasks.", "fairseq_plugin.")


class Inference:
    """Several may share one `LoadedModels`, unless one of them `frees_models`."""

    def __init__(
        self,
        loaded: LoadedModels,
        generation: Any,
        subwords: Subwords,
        limits: Limits | None = None,
        engine: Engine | None = None,
        frees_models: bool = True,
        **for_the_task: Any,
    ):
        started, cfg = time.perf_counter(), loaded.cfg
        self.loaded, self.subwords = loaded, subwords
        self.options = options = GenerationOptions.read(generation)
        self.limits = limits or Limits(cfg.dataset.batch_size, cfg.dataset.max_tokens)
        # Someone else's task may run or change the models itself, or edit the results.
        is_known = type(loaded.task).inference_step.__module__.startswith(KNOWN_TASKS)
        context = Context(
            nbest=None if options.reranks else options.nbest,
            wants_attention=options.needs_attention,
            seed=None if options.no_seed_provided else cfg.common.seed,
            subwords=subwords,
            owns_models=is_known,
            frees_models=is_known and frees_models,
            allows_rounding=cfg.common.fp16 or cfg.common.bf16,
            limits=self.limits,
            engine=engine or Engine(),
        )
        self._context = context
        self._build = functools.partial(
            tasks.build_generator, models=loaded.models, args=generation, **for_the_task
        )
        self.generator = generator = self._build(task=loaded.task, context=context)
        self.is_direct = is_known and isinstance(generator, Generator)
        self.is_asynchronous = self.is_direct and generator.is_asynchronous
        self.takes_tokens = self.is_direct and generator.takes_tokens
        self.reads_guides = isinstance(getattr(generator, "inner", generator), BeamGenerator)
        samples_by_batch = options.sampling and not self.reads_guides
        self.draws_from_torch = options.retain_dropout or samples_by_batch
        self.building_seconds = time.perf_counter() - started  # Its weights are arranged.

    def for_task(self, task: Any, subwords: Subwords, has_own_generator: bool) -> "Inference":
        """Return the same models and engine, under a task for another pair of languages."""
        other = copy.copy(self)
        other.loaded, other.subwords = copy.copy(self.loaded), subwords
        other.loaded.task = task
        if has_own_generator:
            context = dataclasses.replace(self._context, subwords=subwords)
            other.generator = self._build(task=task, context=context)
        return other

    def submit(self, submission: Submission[Request]) -> None:
        """Start it, or do it now. Any error is left for `wait` to raise."""
        try:
            if self.is_asynchronous:
                self._submit_directly(submission)
            else:
                self._submit_in_parts(submission)
        except Exception as error:
            submission.finish(error)

    def add_task_arguments(self, requests: Sequence[Request], sample: dict[str, Any]) -> None:
        """Give the requests the prefix and the start token that the task would pass on."""
        task, spy = self.loaded.task, _Spy()
        given = for_fairseq.arguments_of(requests, self._pad, torch.device("cpu"))
        task.inference_step(spy, self.loaded.models, sample, prefix_tokens=given["prefix_tokens"])
        phrases = sample.get("constraints")
        for_fairseq.apply_arguments(requests, spy.prefix_tokens, phrases, spy.bos_token)

    @property
    def _pad(self) -> int:
        return self.loaded.task.target_dictionary.pad()

    def _submit_directly(self, submission: Submission[Request]) -> None:
        if submission.sample is not None:
            self.add_task_arguments(submission.requests, submission.sample)
        self.generator.submit(submission)

    def _submit_in_parts(self, submission: Submission[Request]) -> None:
        """Run a generator that works on this thread. If memory runs out, halve the batch."""
        requests, sample = submission.requests, submission.sample
        prefixes = [request.prefix for request in requests]
        try:
            submission.sample = utils.move_to_cuda(sample) if self.loaded.uses_cuda else sample
            with torch.no_grad():
                (self._submit_directly if self.is_direct else self._ask_task)(submission)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(requests) == 1:
                submission.culprit = requests[0] if len(requests) == 1 else None
                raise
        finally:
            submission.sample = sample
        for request, prefix in zip(requests, prefixes, strict=True):
            request.prefix, request.encodings = prefix, ()  # The first attempt has added to these.
        gc.collect()
        torch.cuda.empty_cache()
        warn("out of memory, so a batch is split: lower --max-tokens or --batch-size to save time")
        rows, middle = list(range(len(requests))), len(requests) // 2
        for own in (rows[:middle], rows[middle:]):
            half = Submission(
                [requests[row] for row in own], samples.rows_of(sample, own, len(rows))
            )
            try:
                self._submit_in_parts(half)
                half.wait()
            finally:
                submission.culprit = half.culprit
        submission.finish()

    def _ask_task(self, submission: Submission[Request]) -> None:
        """Go through the task's `inference_step`. Our generator may lie on its other side."""
        requests, sample, generator = submission.requests, submission.sample or {}, self.generator
        device = samples.source(sample["net_input"]).device
        names, records = [each.name for each in requests], [each.record for each in requests]
        rows = self.loaded.task.inference_step(
            generator,
            self.loaded.models,
            sample | {"names": names, "records": records},
            prefix_tokens=for_fairseq.arguments_of(requests, self._pad, device)["prefix_tokens"],
            constraints=sample.get("constraints"),
        )
        for request, dicts in zip(requests, rows, strict=True):
            for_fairseq.read_dicts(request, dicts)
        if type(generator) is SequenceGenerator and not generator.match_source_len:
            width = samples.source(sample["net_input"]).size(1)
            limit = min(
                int(generator.max_len_a * width + generator.max_len_b), generator.max_len - 1
            )
            for hypothesis in (each for request in requests for each in request.hypotheses):
                hypothesis.is_cut = len(hypothesis.tokens) > limit
        submission.finish()


class _Spy:
    """Stands in for a generator, to see what a task passes to it."""

    prefix_tokens: torch.Tensor | None = None
    bos_token: int | None = None

    def generate(self, models: object, sample: object, **arguments: Any) -> None:
        vars(self).update(arguments)
