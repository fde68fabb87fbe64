"""What both commands start with: a task, its models and a generator, ready to take batches."""

import ast
import contextlib
import copy
import gc
import logging
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from fairseq import tasks, utils
from fairseq.tasks.translation import TranslationTask
from omegaconf import OmegaConf

from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import registry, samples
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.generators.reranking import RerankedGenerator
from fairseq_plugin.host import checkpoints
from fairseq_plugin.host.job import splitting
from fairseq_plugin.host.job.task import TextTranslationTask
from fairseq_plugin.host.lattice_file import LatticeFile
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.fields import flag


class Translator:
    def __init__(self, cfg: Any, logger: logging.Logger):
        self.cfg = cfg
        self.options = options = GenerationOptions.read(cfg.generation)
        _check_flags(cfg, options)
        if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
            cfg.dataset.max_tokens = 12000
        overrides = _model_overrides(cfg.common_eval.model_overrides)
        logger.info(cfg)
        if cfg.common.seed is not None and not options.no_seed_provided:
            np.random.seed(cfg.common.seed)
            utils.set_torch_seed(cfg.common.seed)
        self.uses_cuda = torch.cuda.is_available() and not cfg.common.cpu
        self.seconds = 0.0  # of all model work
        self.lattices = LatticeFile(cfg, options) if options.lattice_file else None

        with one_line("cannot set up the task"):
            self.task = tasks.setup_task(cfg.task)
        logger.info("loading model(s) from %s", cfg.common_eval.path)
        # Skipping the initialisation would change what fairseq draws from the seed afterwards.
        quickly = not (options.sampling or options.retain_dropout or options.generator == "stock")
        self.models, self.saved_cfg = checkpoints.load_models(cfg, self.task, overrides, quickly)
        is_plain = type(self.task) in (TranslationTask, TextTranslationTask)
        if samples.is_refined(self.models[0]) and is_plain:
            logger.info("the checkpoint is non-autoregressive, so the task is translation_lev")
            settings = OmegaConf.merge(cfg.task, {"_name": "translation_lev"})
            self.task = tasks.setup_task(settings)
        elif is_plain and any(map(self._needs_factors, self.models)):
            logger.info("the checkpoint has factors, so the task is factored_translation")
            settings = OmegaConf.merge(cfg.task, {"_name": "factored_translation"})
            self.task = tasks.setup_task(settings)
            for model in self.models:
                self.task.adopt(model)
        self.lm = None
        if options.lm_path:
            self.lm = checkpoints.language_model(options.lm_path, self.task, overrides)
        for model in filter(None, [*self.models, self.lm]):
            self._prepare(model, cfg)
        self.max_positions = utils.resolve_max_positions(
            self.task.max_positions(), *(model.max_positions() for model in self.models)
        )

    def build_generator(self, **for_the_task: Any) -> Any:
        """Apart from the constructor, since a task may need its data loaded first."""
        self.generator = self.task.build_generator(self.models, self.cfg.generation, **for_the_task)
        inner = self.generator
        if isinstance(inner, RerankedGenerator):
            inner = inner.inner
        if isinstance(inner, BeamGenerator):
            inner.wants_attention = self.options.needs_attention
            inner.wanted = None if self.options.reranks else self.options.nbest
            inner.seed = None if self.options.no_seed_provided else self.cfg.common.seed
            # Someone else's task may run the models itself.
            if type(self.task).inference_step.__module__.startswith("fairseq.tasks."):
                with self._timed():
                    inner.own_models()
        self.heeds_records = isinstance(inner, BeamGenerator)
        samples_by_batch = self.options.sampling and not isinstance(inner, BeamGenerator)
        self.draws_from_torch = self.options.retain_dropout or samples_by_batch
        return self.generator

    def translate(self, sample: dict[str, Any], prefix: torch.Tensor | None) -> list[list[Any]]:
        """Each row's hypotheses. A batch that runs out of memory is decoded in halves."""
        try:
            return self._decode(sample, prefix)
        except (RuntimeError, MemoryError) as error:
            if not splitting.is_out_of_memory(error):
                raise
        # Only here has the traceback let go of the failed attempt's tensors.
        gc.collect()
        torch.cuda.empty_cache()
        size = len(sample["id"])
        if size == 1:
            name = sample["names"][0] if "names" in sample else f"sentence {int(sample['id'])}"
            raise UsageError(f"{name}: out of memory, even in a batch of its own")
        warn("out of memory, so a batch is split: lower --max-tokens or --batch-size to save time")
        results = []
        for rows in (slice(size // 2), slice(size // 2, size)):
            half = splitting.rows_of(sample, rows, size)
            results += self.translate(half, None if prefix is None else prefix[rows])
        return results

    def _decode(self, sample: dict[str, Any], prefix: torch.Tensor | None) -> list[list[Any]]:
        with self._timed():
            if self.uses_cuda:
                sample, prefix = utils.move_to_cuda((sample, prefix))
            results = self.task.inference_step(
                self.generator,
                self.models,
                sample,
                prefix_tokens=prefix,
                constraints=sample.get("constraints"),
            )
        if self.lattices:
            self.lattices.add(results)
        return results

    def _needs_factors(self, model: Any) -> bool:
        stacks = ["encoder", "decoder"] if self.options.score_reference else ["encoder"]
        return any(getattr(getattr(model, each, None), "factor_names", None) for each in stacks)

    def _prepare(self, model: Any, cfg: Any) -> None:
        if cfg.common.fp16 or cfg.common.bf16:
            model.to(torch.float16 if cfg.common.fp16 else torch.bfloat16)
        if self.uses_cuda and not cfg.distributed_training.pipeline_model_parallel:
            model.cuda()
        if self.options.needs_attention and not self.options.print_alignment:
            # Some decoders report their attention only for this flag.
            cfg = copy.deepcopy(cfg)
            cfg.generation.print_alignment = "hard"
        model.prepare_for_inference_(cfg)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.uses_cuda:
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - start


@contextlib.contextmanager
def one_line(context: str, usage_errors_too: bool = False) -> Iterator[None]:
    """For steps where fairseq reports bad input as a bare Exception or a failed assertion."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UsageError) and not usage_errors_too:
            raise
        raise UsageError(f"{context}: {str(error) or repr(error)}") from error


def _check_flags(cfg: Any, options: GenerationOptions) -> None:
    registry.check_name(options.generator)
    if cfg.common_eval.path is None:
        raise UsageError("--path is required: it names the checkpoint")
    paths = len(utils.split_paths(cfg.common_eval.path))
    options.member_weights(max(1, paths - options.iter_decode_with_external_reranker))
    if options.sampling and options.nbest != options.beam:
        raise UsageError("--sampling needs --nbest to equal --beam")
    if cfg.common.amp:
        warn("--amp: no effect in decoding; use --fp16 or --bf16")
    for name in ("batch_size", "max_tokens"):
        if cfg.dataset[name] is not None and cfg.dataset[name] < 1:
            raise UsageError(f"{flag(name)} must be greater than 0")


def _model_overrides(text: str) -> dict[str, Any]:
    with one_line(f"--model-overrides {text} is not a Python dictionary"):
        return dict(ast.literal_eval(text))
