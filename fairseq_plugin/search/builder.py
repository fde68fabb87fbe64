"""Chooses a search's logits processors, selector and finalizer from its settings."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Kernels, Rules, Truncation
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search import processors
from fairseq_plugin.search.allowed import AskForAllowedTokens, FollowTrie
from fairseq_plugin.search.avoided import AvoidListed, AvoidOwn
from fairseq_plugin.search.cache import Cache
from fairseq_plugin.search.capacity import Capacity
from fairseq_plugin.search.custom import CustomProcessors
from fairseq_plugin.search.diverse import DiverseGroups, DiverseSiblings
from fairseq_plugin.search.finalizers import Finalizer
from fairseq_plugin.search.finalizers.first import FirstToFinish
from fairseq_plugin.search.finalizers.fixed import FixedSteps
from fairseq_plugin.search.finalizers.frozen import FreezeInBeam
from fairseq_plugin.search.finalizers.shrinking import ShrinkingBeam
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.prompts import PrefillScorer, PromptReader
from fairseq_plugin.search.required import DynamicAllocation, PhraseInsteadOfEnd, RequirePhrases
from fairseq_plugin.search.sampling import Sampler
from fairseq_plugin.search.scores import padded_size
from fairseq_plugin.search.selectors import RewardedTopK, Selector, TopK
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.search.step import Scorer, Search


def build_search(
    scorer: Scorer,
    settings: SearchSettings,
    capacity: Capacity,
    cache: Cache,
    kernels: Kernels,
    observers: Sequence[LogitsProcessor] = (),
) -> Search:
    """Assemble a search. `observers` see the scores before any processor has edited them."""
    is_guided = capacity.required_width or capacity.avoided_words or settings.avoid_list
    continuing = [(token, 1) for token in settings.continuing_tokens] if is_guided else []
    continues = _by_token(settings, continuing, capacity).bool()
    rules = _rules(settings, capacity)
    chosen = [*observers, *_processors(settings, capacity, kernels, rules, continues)]
    selector: Selector
    selector = plain = _selector(settings, capacity, kernels)
    if capacity.required_width:
        ends, slack = (settings.eos, *settings.other_ends), int(not settings.forces_end)
        ordered, sampled = settings.phrases_are_ordered, bool(settings.sampling)
        symbols = continues, ends, settings.unprinted_tokens
        chosen.append(phrases := RequirePhrases(capacity, *symbols, ordered, slack, sampled))
        if isinstance(plain, Sampler):
            selector = PhraseInsteadOfEnd(phrases, plain)
        else:
            selector = DynamicAllocation(phrases, plain)
    finalizer, factor_starts = _finalizer(settings, capacity, kernels), settings.factor_starts
    parts = scorer, chosen, selector, finalizer
    return Search(capacity, cache, kernels, rules, *parts, factor_starts)


def build_prompt_reader(search: Search, settings: SearchSettings) -> PromptReader | None:
    """Return what takes a long prefix in one pass, unless some part has to see every step."""
    live_rows = {TopK: 1, Sampler: settings.beam_size}.get(type(search.selector))
    if not live_rows or not all(each.is_stateless for each in search.processors):
        return None
    scorer, ends = cast(PrefillScorer, search.scorer), (settings.eos, *settings.other_ends)
    return PromptReader(search.capacity, scorer, search.processors, settings.pad, ends, live_rows)


def _rules(settings: SearchSettings, capacity: Capacity) -> Rules:
    limits = torch.full((capacity.slots,), capacity.positions, device=capacity.device)
    prefixes = limits.new_full((capacity.slots, capacity.prefix_width + 1), settings.pad)
    numbers = settings.pad, settings.unk, settings.eos, settings.unk_penalty, settings.min_length
    return Rules(*numbers, limits, prefixes, torch.zeros_like(limits))


def _processors(
    settings: SearchSettings, capacity: Capacity, kernels: Kernels, rules: Rules, continues: Tensor
) -> Iterator[LogitsProcessor]:
    """Yield the processors in fairseq's order, where a forced token escapes only later bans."""
    pad, eos = settings.pad, settings.eos
    if settings.processors:
        yield CustomProcessors(settings.processors, settings.vocabulary, pad)
    if settings.asks_for_allowed_tokens:
        yield AskForAllowedTokens(settings.vocabulary)
    rewards = [(token, reward) for token, reward in settings.rewards if reward > -torch.inf]
    if rewards and not settings.rewards_after_offers:
        yield processors.RewardTokens(rewards, capacity.device)
    if settings.post_eos_penalty:
        yield processors.AddAfterEnd(eos, settings.post_eos_penalty)
    yield processors.ApplyRules(rules, kernels, settings.forces_end)
    if settings.exact_length:
        yield processors.EndOnlyAtLimit(rules)

    banned = [token for token, reward in settings.rewards if reward == -torch.inf]
    if banned := [*banned, *settings.suppressed_tokens, *[settings.unk] * settings.bans_unk]:
        yield processors.RewardTokens([(token, -torch.inf) for token in banned], capacity.device)
    if settings.allowed_outputs:
        yield FollowTrie(capacity, settings.allowed_outputs, pad)
    if settings.no_repeat_ngram_size:
        yield processors.BanRepeatedNgrams(settings.no_repeat_ngram_size, pad)
    if settings.avoid_list:
        yield AvoidListed(capacity, continues, pad, settings.avoid_list)
    if capacity.avoided_words:
        yield AvoidOwn(capacity, continues, pad)


def _selector(settings: SearchSettings, capacity: Capacity, kernels: Kernels) -> TopK:
    if settings.sampling:
        return Sampler(capacity, kernels, Truncation(*settings.sampling, settings.sampling_epsilon))
    if settings.rewards and settings.rewards_after_offers:
        rewards = _by_token(settings, settings.rewards, capacity).nan_to_num(neginf=0)
        return RewardedTopK(settings.beam_size, kernels, rewards)
    replaces_finished_rows = settings.style == "fairseq" and not settings.shrinks_beam
    count = settings.beam_size * (2 if replaces_finished_rows else 1)
    if settings.diverse_groups:
        return DiverseGroups(count, kernels, *settings.diverse_groups, settings.pad)
    if settings.diversity_rate is not None:
        return DiverseSiblings(count, kernels, settings.diversity_rate)
    return TopK(count, kernels)


def _finalizer(settings: SearchSettings, capacity: Capacity, kernels: Kernels) -> Finalizer:
    common = capacity, settings.eos, settings.ranking, settings.wanted or settings.beam_size
    if settings.style in ("caffe2", "greedy"):
        return FixedSteps(*common, settings.style == "greedy", settings.wants_lattice)
    if settings.sampling:
        return FreezeInBeam(*common, False, settings.stops_at_first)
    if settings.shrinks_beam:
        return ShrinkingBeam(*common)
    gives_up = bool(capacity.required_width and settings.wanted)
    if settings.style == "sockeye":
        return FreezeInBeam(*common, gives_up, settings.stops_at_first)
    return FirstToFinish(*common, gives_up, kernels)


def _by_token(
    settings: SearchSettings, pairs: Sequence[tuple[int, float]], capacity: Capacity
) -> Tensor:
    table = np.zeros(padded_size(settings.vocabulary), dtype=np.float32)
    table[[token for token, _ in pairs]] = [value for _, value in pairs]
    return upload(table, capacity.device)
