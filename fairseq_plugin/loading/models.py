"""From a command's config to its task and its models, ready to decode."""

import copy
import logging
from typing import Any

import numpy as np
import torch
from fairseq import tasks, utils
from fairseq.tasks.translation import TranslationTask
from omegaconf import OmegaConf

from fairseq_plugin import generators
from fairseq_plugin.engine import samples
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.generators import ctc
from fairseq_plugin.kernels.cores import fit_threads
from fairseq_plugin.loading import bart_task, checkpoints, folders, speech_checkpoints, stored_task
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.fields import flag
from fairseq_plugin.text.subwords import Subwords


class LoadedModels:
    """A command's task and models. It completes `cfg` from the checkpoint and its folder."""

    def __init__(self, cfg: Any, logger: logging.Logger):
        fit_threads()
        self.cfg = cfg
        self.options = options = GenerationOptions.read(cfg.generation)
        folder = folders.open_path(cfg)
        _check_flags(cfg, options)
        if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
            cfg.dataset.max_tokens = 12000
        overrides = checkpoints.model_overrides(cfg)
        logger.debug(cfg)
        if cfg.common.seed is not None and not options.no_seed_provided:
            np.random.seed(cfg.common.seed)
            utils.set_torch_seed(cfg.common.seed)
        self.uses_cuda = torch.cuda.is_available() and not cfg.common.cpu

        logger.info("loading model(s) from %s", cfg.common_eval.path)
        # Skipping the initialisation would change what fairseq draws from the seed afterwards.
        quickly = not (options.sampling or options.retain_dropout or options.generator == "stock")
        try:
            self._set_up_task(folder)
            self.models, self.saved_cfg = checkpoints.load_models(
                cfg, self.task, overrides, quickly, speech_checkpoints.mender(cfg)
            )
        finally:
            checkpoints.forget_preview()
        self._fit_task_to_models(logger)
        self.lm = None
        # A generator of frame scores takes an n-gram model, which it opens itself.
        scores_frames = options.generator in ("ctc", "logprobs")
        if options.lm_path and not (scores_frames or any(map(ctc.is_ctc, self.models))):
            self.lm = checkpoints.language_model(options.lm_path, self.task, overrides)
        precision = self._precision()
        for model in filter(None, [*self.models, self.lm]):
            self._prepare(model, precision)
        self.max_positions = utils.resolve_max_positions(
            self.task.max_positions(), *(model.max_positions() for model in self.models)
        )

    def subwords(self) -> Subwords:
        with as_usage_error("cannot set up the text processing"):
            return Subwords.of(self.cfg, self.task)

    def _set_up_task(self, folder: str | None) -> None:
        cfg, checkpoint = self.cfg, checkpoints.peek(self.cfg)
        if folder:
            folders.complete_task(cfg, folder, checkpoint)
        self.open_languages = stored_task.complete(cfg, checkpoint)
        with as_usage_error("cannot set up the task"):
            self.task = tasks.setup_task(cfg.task)
        if folder:
            folders.complete_text_processing(cfg, folder, checkpoint, self.task)
            if type(self.task) is TranslationTask and bart_task.suits(cfg, checkpoint):
                cfg.task = bart_task.settings(cfg.task)
                self.task = tasks.setup_task(cfg.task)

    def _fit_task_to_models(self, logger: logging.Logger) -> None:
        """Replace the plain translation task, if the models need one that extends it."""
        if type(self.task) is not TranslationTask:
            return
        if samples.is_refined(self.models[0]):
            logger.info("the checkpoint is non-autoregressive, so the task is translation_lev")
            settings = OmegaConf.merge(self.cfg.task, {"_name": "translation_lev"})
            self.task = tasks.setup_task(settings)
        elif any(map(self._needs_factors, self.models)):
            logger.info("the checkpoint has factors, so the task is factored_translation")
            settings = OmegaConf.merge(self.cfg.task, {"_name": "factored_translation"})
            self.task = tasks.setup_task(settings)
            for model in self.models:
                self.task.adopt(model)

    def _needs_factors(self, model: Any) -> bool:
        stacks = ["encoder", "decoder"] if self.options.score_reference else ["encoder"]
        return any(getattr(getattr(model, each, None), "factor_names", None) for each in stacks)

    def _precision(self) -> torch.dtype | None:
        """Return the type to which the models are cast, if they are not to stay in fp32."""
        common = self.cfg.common
        if not (common.fp16 or common.bf16):
            return None
        if self.uses_cuda or self.options.generator == "stock":
            return torch.float16 if common.fp16 else torch.bfloat16
        return None  # On a CPU half precision is slow, so the fast engine rounds in its own way.

    def _prepare(self, model: Any, precision: torch.dtype | None) -> None:
        cfg = self.cfg
        if precision:
            model.to(precision)
        if self.uses_cuda and not cfg.distributed_training.pipeline_model_parallel:
            model.cuda()
        if self.options.needs_attention and not self.options.print_alignment:
            # Some decoders report their attention only for this flag.
            cfg = copy.deepcopy(cfg)
            cfg.generation.print_alignment = "hard"
        model.prepare_for_inference_(cfg)


def _check_flags(cfg: Any, options: GenerationOptions) -> None:
    generators.registry.check_name(options.generator)
    paths = len(utils.split_paths(cfg.common_eval.path))
    options.member_weights(max(1, paths - options.iter_decode_with_external_reranker))
    if options.sampling and options.nbest != options.beam:
        raise UsageError("--sampling needs --nbest to equal --beam")
    if cfg.common.amp:
        warn("--amp: no effect in decoding; use --fp16 or --bf16")
    for name in ("batch_size", "max_tokens"):
        if cfg.dataset[name] is not None and cfg.dataset[name] < 1:
            raise UsageError(f"{flag(name)} must be greater than 0")
