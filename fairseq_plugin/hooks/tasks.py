"""Makes every task build its generator through our registry.

Several tasks override `build_generator` without calling their base class, so each task object
gets a wrapper around whichever method it has.
"""

import copy
import functools
from typing import Any

from fairseq import tasks
from fairseq.iterative_refinement_generator import IterativeRefinementGenerator
from fairseq.sequence_generator import SequenceGenerator
from fairseq.sequence_scorer import SequenceScorer

from fairseq_plugin.engine import locks, samples
from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import registry, reranking
from fairseq_plugin.generators.base import Generator
from fairseq_plugin.generators.stock import mend_ngram_blocking
from fairseq_plugin.generators.summary import summary
from fairseq_plugin.hooks import hub
from fairseq_plugin.loading import checkpoints
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import Where

STOCK_KINDS = {
    SequenceGenerator: Where.SEARCH,
    IterativeRefinementGenerator: Where.REFINEMENT,
    SequenceScorer: Where.SCORING,
}


def install() -> None:
    setup_task = tasks.setup_task

    @functools.wraps(setup_task)
    def setup_task_with_registry(*args: Any, **kwargs: Any) -> Any:
        task = setup_task(*args, **kwargs)
        task.build_generator = functools.partial(build_generator, task)
        return task

    tasks.setup_task = setup_task_with_registry


def build_generator(
    task: Any,
    models: Any,
    args: Any,
    *more: Any,
    context: registry.Context | None = None,
    **kwargs: Any,
) -> Any:
    options, context = GenerationOptions.read(args), context or registry.Context()
    locks.exclusive(models)  # Models that are first seen together share one lock.
    reranker: reranking.Reranker | None = None
    if options.iter_decode_with_external_reranker:
        if len(models) < 2:
            raise UsageError("--iter-decode-with-external-reranker needs a last model in --path")
        *models, last = models
        reranker = reranking.ModelReranker(last, task.target_dictionary, options, context)
    elif options.rerank_mbr:
        reranker = reranking.BayesRiskReranker(task.target_dictionary, context.subwords)
    if len(set(map(samples.is_refined, models))) > 1:
        raise UsageError(
            "autoregressive and non-autoregressive models cannot form an ensemble: "
            "to rerank with the last one, pass --iter-decode-with-external-reranker"
        )
    # The hub passes this to every task, and most of those that override the method reject it.
    if kwargs.get("prefix_allowed_tokens_fn", True) is None:
        del kwargs["prefix_allowed_tokens_fn"]

    @functools.cache
    def build_stock(**overrides: Any) -> Any:
        names = [name for name in overrides if getattr(options, name) != overrides[name]]
        changed = copy.deepcopy(args) if names else args
        for name in names:
            setattr(changed, name, overrides[name])
        stock = type(task).build_generator(task, models, changed, *more, **kwargs)
        mend_ngram_blocking(stock)
        # Only fairseq-generate passes a language model on, and some tasks drop even that.
        if options.lm_path and isinstance(stock, SequenceGenerator) and stock.lm_model is None:
            lm = checkpoints.language_model(options.lm_path, task, {})
            lm.eval()  # which returns None once fairseq has prepared a model
            weight = next(models[0].parameters(), None)
            stock.lm_model = lm if weight is None else lm.to(weight)
            stock.lm_weight = options.lm_weight
        return stock

    request = registry.GeneratorRequest(task, models, options, build_stock, context)
    is_training = any(model.training for model in models)  # and so may not be on its device yet
    name, generator = registry.build(request)
    if not is_training:
        notice(summary(name, generator, request))
    _warn_of_unused(options, generator)
    hub.note_generator(generator)
    if reranker is None:
        return generator
    if getattr(generator, "beam_size", 1) < 2:
        raise UsageError("nothing to rerank: this model and these flags give one hypothesis")
    return reranking.RerankedGenerator(generator, models, reranker, options.rerank_weight)


def _warn_of_unused(options: GenerationOptions, generator: Any) -> None:
    stock = (kind for base, kind in STOCK_KINDS.items() if isinstance(generator, base))
    options.warn_of_unused(
        generator.kind if isinstance(generator, Generator) else next(stock, None)
    )
    if isinstance(generator, SequenceGenerator):
        if options.nbest > (size := generator.beam_size):
            warn(f"--nbest {options.nbest}: a beam of {size} gives no more than that")
        if options.eos_token and generator.tgt_dict[generator.eos] != options.eos_token:
            warn("--eos-token: no effect on this task")
