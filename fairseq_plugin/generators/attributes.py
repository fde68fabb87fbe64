"""Turns the attributes of fairseq's generator, which scripts may change, into our settings."""

from typing import Any

from fairseq.search import DiverseBeamSearch, DiverseSiblingsSearch, Sampling, Search
from torch import nn

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.search.finalizers import Ranking
from fairseq_plugin.search.settings import SearchSettings


def search_of(options: GenerationOptions, stock: Any) -> Search:
    """Return fairseq's search object for the flags, whose attributes scripts may then change."""
    dictionary, search = stock.tgt_dict, stock.search
    if options.sampling:
        search = Sampling(dictionary, options.sampling_topk, options.sampling_topp)
    elif (groups := options.diverse_beam_groups) > 0:
        search = DiverseBeamSearch(dictionary, groups, options.diverse_beam_strength)
    elif options.diversity_rate > -1:
        search = DiverseSiblingsSearch(dictionary, options.diversity_rate)
    if function := _allowed_tokens_fn(stock):  # fairseq would drop it beside any other search
        search.prefix_allowed_tokens_fn = function
    return search


def check(generator: Any) -> None:
    """Refuse the options that these models and their dictionary cannot meet."""
    options, most = generator.options, longest(generator)
    if generator.min_len > most:
        raise UsageError(f"--min-len {generator.min_len} is more than the model's limit of {most}")
    if options.num_steps > most + 1:
        raise UsageError(f"--num-steps is more than the model's {most + 1} positions")
    if options.sampling_topk > generator.vocab_size:
        raise UsageError(f"--sampling-topk is more than the {generator.vocab_size} tokens")
    if options.start_token is not None and options.start_token not in generator.tgt_dict:
        raise UsageError(f"--start-token {options.start_token} is not in the dictionary")


def settings_of(generator: Any) -> SearchSettings:
    options, blocker, search = generator.options, generator.repeat_ngram_blocker, generator.search
    suppressed = getattr(generator, "token_indices_to_suppress", None)
    ranking = Ranking(
        generator.len_penalty if generator.normalize_scores else 0,
        options.length_penalty_beta,
        0 if options.brevity_penalty_type == "none" else options.brevity_penalty_weight,
    )
    # These two may end at once, and --min-len is 1 unless it is set.
    may_be_empty = generator.style in ("caffe2", "greedy") and generator.min_len == 1
    return SearchSettings(
        vocabulary=generator.vocab_size,
        pad=generator.pad,
        unk=generator.unk,
        eos=generator.eos,
        beam_size=generator.beam_size,
        min_length=0 if may_be_empty else generator.min_len,
        ranking=Ranking(0) if generator.style == "caffe2" else ranking,
        unk_penalty=generator.unk_penalty,
        temperature=generator.temperature,
        no_repeat_ngram_size=0 if blocker is None else blocker.no_repeat_ngram_size,
        member_weights=tuple(weight for weight in generator.member_weights if weight > 0),
        sums_probabilities=options.ensemble_mode == "probs",
        lm_weight=generator.lm_weight if fuses_lm(generator) else 0,
        wants_attention=generator.context.wants_attention,
        wants_graph=not options.no_cuda_graph,
        keeps_own_forward=options.engine == "generic",
        style=generator.style,
        other_ends=tuple(generator.constraints.ends[1:]),
        wanted=generator.context.nbest or generator.beam_size,
        stops_at_first=options.beam_search_stop == "first",
        post_eos_penalty=options.post_eos_penalty,
        wants_lattice=options.lattice_file is not None,
        sampling=_sampling(generator),
        sampling_epsilon=options.sampling_epsilon,
        diverse_groups=_diverse_groups(generator),
        diversity_rate=search.diversity_rate if type(search) is DiverseSiblingsSearch else None,
        exact_length=generator.match_source_len,
        bans_unk=options.ban_unk,
        suppressed_tokens=() if suppressed is None else tuple(suppressed.tolist()),
        allowed_outputs=generator.constraints.allowed_outputs,
        asks_for_allowed_tokens=_allowed_tokens_fn(generator) is not None,
        rewards=generator.constraints.rewards,
        phrases_are_ordered=str(options.constraints) == "ordered",
        avoid_list=generator.constraints.avoid_list,
        continuing_tokens=generator.constraints.continuing_tokens,
        unprinted_tokens=tuple(sorted(generator.constraints.unprinted)),
        factor_starts=tuple(each.bos() for each in generator.factor_dictionaries),
        processors=generator.processors,
    )


def move_to_device_of(language_model: nn.Module, model: nn.Module) -> None:
    """Move the language model to the device and precision of the model.

    --eval-bleu builds its generator first, and moves only the model to the GPU after that.
    """
    ours, theirs = (next(each.parameters(), None) for each in (language_model, model))
    if (
        ours is not None
        and theirs is not None
        and (ours.device, ours.dtype) != (theirs.device, theirs.dtype)
    ):
        language_model.to(theirs)


def fuses_lm(generator: Any) -> bool:
    return generator.lm_model is not None and generator.lm_weight != 0


def longest(generator: Any) -> int:
    """Return the most tokens before EOS that the models have positions for."""
    positions: int = generator.max_len
    if fuses_lm(generator):
        table = getattr(getattr(generator.lm_model, "decoder", None), "embed_positions", None)
        positions = min(positions, getattr(table, "max_positions", positions))
    return int(positions) - 1


def _allowed_tokens_fn(generator: Any) -> Any:
    return getattr(generator.search, "prefix_allowed_tokens_fn", None)


def _diverse_groups(generator: Any) -> tuple[int, float] | None:
    search, size = generator.search, generator.beam_size
    if type(search) is not DiverseBeamSearch:
        return None
    if size % search.num_groups:
        raise UsageError(f"a beam of {size} cannot be split into {search.num_groups} equal groups")
    return search.num_groups, -search.diversity_strength  # fairseq stores it negated


def _sampling(generator: Any) -> tuple[int, float] | None:
    search = generator.search
    return (search.sampling_topk, search.sampling_topp) if type(search) is Sampling else None
