"""A task's generator, fed with a stream of samples through the task's own `inference_step`."""

import contextlib
import gc
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from fairseq import utils

from fairseq_plugin.engine.memory import is_out_of_memory
from fairseq_plugin.engine.scheduler import Scheduler
from fairseq_plugin.engine.submission import Limits
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.generators.pending import Pending, Row
from fairseq_plugin.generators.registry import Caller
from fairseq_plugin.hooks import splitting, tasks
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.text.subwords import Subwords

Hypotheses = Sequence[Row]  # a list for each row of a sample, best first


class Call(NamedTuple):
    tag: Any  # the caller's own, returned with the hypotheses
    sample: dict[str, Any] | None  # None passes the tag through, in order, with no hypotheses
    prefix: torch.Tensor | None = None


class Started(NamedTuple):
    call: Call
    hypotheses: Hypotheses  # if it has a `done` method, it may still be being decoded

    def done(self) -> bool:
        return getattr(self.hypotheses, "done", lambda: True)()


class Decoder:
    """Owns a generator, and runs samples through it.

    Several may share one `LoadedModels`, unless one of them `frees_models`.
    """

    def __init__(
        self,
        loaded: LoadedModels,
        generation: Any,
        subwords: Subwords,
        frees_models: bool = True,
        **for_the_task: Any,
    ):
        self.loaded = loaded
        self.options = options = GenerationOptions.read(generation)
        self.seconds = 0.0  # of all model work
        self._scheduler: Scheduler | None = None  # the one that has work to do
        # Someone else's task may run or change the models itself, or edit the list of results.
        is_known = type(loaded.task).inference_step.__module__.startswith("fairseq.tasks.")
        caller = Caller(
            nbest=None if options.reranks else options.nbest,
            wants_attention=options.needs_attention,
            seed=None if options.no_seed_provided else loaded.cfg.common.seed,
            subwords=subwords,
            owns_models=is_known,
            frees_models=is_known and frees_models,
            reads_lazily=is_known and not options.retain_dropout,
            allows_rounding=loaded.cfg.common.fp16 or loaded.cfg.common.bf16,
            limits=Limits(loaded.cfg.dataset.batch_size, loaded.cfg.dataset.max_tokens),
        )
        with self._timed():
            self.generator = tasks.build_generator(
                loaded.task, loaded.models, generation, caller=caller, **for_the_task
            )
        inner = getattr(self.generator, "inner", self.generator)
        self.heeds_records = isinstance(inner, BeamGenerator)
        samples_by_batch = options.sampling and not self.heeds_records
        self.draws_from_torch = options.retain_dropout or samples_by_batch

    def decode(self, calls: Iterable[Call]) -> Iterator[tuple[Any, Hypotheses]]:
        """Yield each call's tag and hypotheses, in order. It may take later calls before that.

        If `calls` raises an error, the calls before it are still finished and yielded.
        """
        queue: deque[Started] = deque()
        remaining, failure = iter(calls), None
        try:
            while True:
                try:
                    with self._timed(only_if_overlapped=queue):
                        call = next(remaining)
                    queue.append(self._start(call))
                except StopIteration:
                    break
                except Exception as error:
                    failure = error
                    break
                while queue and self._can_finish_first(queue):
                    yield from self._finish_first(queue)
            while queue:
                yield from self._finish_first(queue)
        finally:
            for _, hypotheses in queue:
                if isinstance(hypotheses, Pending):
                    hypotheses.cancel()
        if failure is not None:
            raise failure

    def keep_busy(self) -> None:
        """Give an idle GPU its next step. Call it between lines of reading and of writing."""
        if self._scheduler is not None:
            self._scheduler.keep_busy()

    def _can_finish_first(self, queue: deque[Started]) -> bool:
        """Decode until the first call is done, or until the engine needs another to stay full."""
        first, last = queue[0], queue[-1]
        if isinstance(newest := last.hypotheses, Pending):
            with self._timed():
                newest.scheduler.run_until(
                    lambda: first.done() or last.done() or newest.submission.has_started
                )
            return first.done()
        # Any other generator that works in the background is kept one call ahead.
        is_ahead = last is not first and last.call.sample is not None
        return first.done() or is_ahead

    def _start(self, call: Call) -> Started:
        if call.sample is None:
            return Started(call, [])
        with self._timed():
            hypotheses = self._unless_out_of_memory(call, is_lazy=True)
            if isinstance(hypotheses, Pending) and self.loaded.uses_cuda:
                self._scheduler = hypotheses.scheduler
            return Started(call, self._in_halves(call) if hypotheses is None else hypotheses)

    def _finish_first(self, queue: deque[Started]) -> Iterator[tuple[Any, Hypotheses]]:
        call, hypotheses = queue[0]
        with self._timed():
            try:
                rows: Hypotheses | None = list(hypotheses)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows = error.__traceback__ = None
            rows = self._in_halves(call) if rows is None else rows
        queue.popleft()
        with self._timed(only_if_overlapped=queue):
            yield call.tag, rows

    def _unless_out_of_memory(self, call: Call, is_lazy: bool = False) -> Hypotheses | None:
        loaded, sample, prefix = self.loaded, call.sample, call.prefix
        assert sample is not None
        try:
            if loaded.uses_cuda:
                sample, prefix = utils.move_to_cuda((sample, prefix))
            hypotheses = loaded.task.inference_step(
                self.generator,
                loaded.models,
                sample,
                prefix_tokens=prefix,
                constraints=sample.get("constraints"),
            )
            return hypotheses if is_lazy else list(hypotheses)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        return None

    def _in_halves(self, call: Call) -> Hypotheses:
        """Decode a sample that ran out of memory. Our own search makes do by itself, if it can."""
        _, sample, prefix = call
        assert sample is not None
        gc.collect()
        torch.cuda.empty_cache()
        size = len(sample["id"])
        if size == 1:
            name = sample["names"][0] if "names" in sample else f"sentence {int(sample['id'])}"
            raise UsageError(f"{name}: out of memory, even in a batch of its own")
        warn("out of memory, so a batch is split: lower --max-tokens or --batch-size to save time")
        results: list[Row] = []
        for rows in (slice(size // 2), slice(size // 2, size)):
            own_prefix = None if prefix is None else prefix[rows]
            half = Call(None, splitting.rows_of(sample, rows, size), own_prefix)
            results += self._unless_out_of_memory(half) or self._in_halves(half)
        return results

    @contextlib.contextmanager
    def _timed(self, only_if_overlapped: deque[Started] | None = None) -> Iterator[None]:
        """Count time as the model's. Reading and writing count too while a GPU works meanwhile."""
        start = time.perf_counter()
        yield
        if only_if_overlapped is not None and not (only_if_overlapped and self._scheduler):
            return
        if self.loaded.uses_cuda:
            # Waiting for the whole device would be illegal while another thread captures a graph.
            torch.cuda.current_stream().synchronize()
        self.seconds += time.perf_counter() - start
