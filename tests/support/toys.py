"""Seeded settings and sentences, and our search on the toy models."""

import contextlib
import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from oracle import EOS, PAD, SEARCHES, SYMBOLS, UNK, Sentence, ToyScorer, toy_allowed_tokens

from fairseq_plugin.engine.ensemble import Ensemble
from fairseq_plugin.engine.runners import Runner, bucket_size
from fairseq_plugin.engine.running import RunningBatch
from fairseq_plugin.engine.scheduler import Scheduler
from fairseq_plugin.engine.shortlist import Shortlist
from fairseq_plugin.engine.submission import Limits, Submission
from fairseq_plugin.kernels import in_pytorch
from fairseq_plugin.search.builder import build_search
from fairseq_plugin.search.cache import Cache
from fairseq_plugin.search.finalizers import Ranking
from fairseq_plugin.search.output_trie import OutputTrie
from fairseq_plugin.search.phrase_index import PhraseIndex, Speller
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.settings import SearchSettings
from fairseq_plugin.search.state import Extent

LONGEST = 8
WORDS = ["a", "b", "ab", "aa", "ba", "aab", "w10"]


def random_settings(chance, vocabulary, beam_size):
    weights = [chance.uniform(0.2, 1) for _ in range(chance.choice([1, 1, 2, 3]))]
    return SearchSettings(
        vocabulary=vocabulary,
        pad=PAD,
        unk=UNK,
        eos=EOS,
        beam_size=beam_size,
        min_length=chance.choice([0, 1, 2, 4]),
        ranking=Ranking(chance.choice([0, 0.6, 1, 2])),
        unk_penalty=chance.choice([0, 0, 1.5, -2]),
        temperature=1,
        no_repeat_ngram_size=chance.choice([0, 1, 2, 3]),
        member_weights=tuple(weight / sum(weights) for weight in weights),
        sums_probabilities=chance.random() < 0.5,
        lm_weight=0,
        wants_attention=False,
        wants_graph=False,
    )


def random_sentences(chance, vocabulary, longest=LONGEST):
    tokens = [token for token in range(min(vocabulary, 6)) if token != PAD]
    return [
        Sentence(
            source=chance.randrange(10**6),
            limit=chance.randint(0, longest),
            prefix=tuple(chance.choices(tokens, k=chance.choice([0, 0, 1, 3]))),
        )
        for _ in range(chance.randint(1, 4))
    ]


def random_avoided(chance):
    def phrase():
        words = chance.choices(WORDS, k=chance.choice([1, 1, 2, 3]))
        return (*["<s>"] * (chance.random() < 0.2), *words, *["</s>"] * (chance.random() < 0.2))

    return tuple(phrase() for _ in range(chance.choice([0, 2, 5])))


def index_of(phrases, vocabulary):
    speller = Speller(
        {symbol: token for token, symbol in enumerate(SYMBOLS[:vocabulary])}, [EOS], [0]
    )
    return PhraseIndex(phrases, speller)


def guided_settings(chance, style):
    vocabulary, size = chance.choice([11, 11, 14, 140]), chance.randint(1, 5)
    plain = random_settings(chance, vocabulary, 1 if style == "greedy" else size)
    ranking = Ranking(plain.ranking.alpha, chance.choice([0, 5]), chance.choice([0, 0.7]))
    rewarded = chance.sample(range(EOS, 11), chance.choice([0, 3]))
    listed = index_of(random_avoided(chance), vocabulary)
    return dataclasses.replace(
        plain,
        style=style,
        no_repeat_ngram_size=chance.choice([0, 0, 2, 3]),
        ranking=Ranking(0) if style == "caffe2" else ranking,
        wanted=chance.choice([None, 1, 1, 2]),
        stops_at_first=style == "sockeye" and chance.random() < 0.4,
        post_eos_penalty=chance.choice([0, -3]) * (style == "caffe2"),
        wants_lattice=style == "caffe2",
        exact_length=chance.random() < 0.1,
        bans_unk=chance.random() < 0.3,
        rewards=tuple((token, chance.choice([-2, 1.5, 3, -math.inf])) for token in rewarded),
        phrases_are_ordered=chance.random() < 0.5,
        avoid_list=listed or None,
        continuing_tokens=(5, 8),
    )


def guided_sentences(chance, settings, shortlisted):
    sentences = []
    for _ in range(chance.randint(1, 3)):
        prefix = tuple(chance.choices(range(3, 10), k=chance.choice([0, 0, 2])))
        required = tuple(
            tuple(chance.choices(range(4, 8), k=chance.choice([1, 1, 2, 3])))
            for _ in range(chance.choice([0, 1, 2]))
        )
        needed = [*prefix, *(token for phrase in required for token in phrase)]
        shortlist = {0, PAD, EOS, UNK, *needed, *chance.sample(range(settings.vocabulary), 5)}
        listed = settings.avoid_list.numbers if settings.avoid_list else ()
        heeded = tuple(phrase for phrase in listed if not required or chance.random() < 0.7)
        sentence = Sentence(
            source=chance.randrange(10**6),
            limit=chance.randint(len(needed), LONGEST),
            prefix=prefix,
            required=required,
            avoided=heeded + random_avoided(chance),
            shortlist=tuple(shortlist) if shortlisted else None,
            expected_length=chance.uniform(0, 8),
        )
        sentences.append(sentence)
    return sentences


def search_case(chance, name, shortlisted, calls):
    """Return settings and some calls' sentences, for sampling or one of the oracle's searches."""
    style = name.split()[0]
    settings = guided_settings(chance, style if style in SEARCHES else "fairseq")
    changes, own = {}, {}
    if style == "sampling":
        changes = {"sampling": (chance.choice([0, 3]), 0)}
        changes["sampling_epsilon"] = chance.choice([0, 0.1])
    elif style == "groups":
        groups = chance.randint(1, 3)
        changes = {"diverse_groups": (groups, chance.choice([0.5, 4, -0.7]))}
        changes["beam_size"], own = groups * chance.randint(1, 3), {"required": ()}
    elif style == "siblings":
        changes, own = {"diversity_rate": chance.choice([0, 0.3, 2])}, {"required": ()}
    elif style == "asked":
        changes = {"asks_for_allowed_tokens": True}
    if name.endswith("trie"):
        lines = [(*chance.choices(range(4, 9), k=chance.randint(1, 5)), EOS) for _ in range(60)]
        own = {"outputs": (*lines, (EOS,))}  # the last one fits any limit
        changes["allowed_outputs"] = trie_of(own["outputs"], settings.vocabulary)
    settings = dataclasses.replace(settings, **changes)
    listed = tuple(settings.avoid_list.numbers if settings.avoid_list else ())

    def adapted(sentence):
        avoided = sentence.avoided + listed * ("required" in own)  # none is exempt
        return dataclasses.replace(sentence, avoided=avoided, **own)

    drawn = (guided_sentences(chance, settings, shortlisted) for _ in range(calls))
    return settings, [list(map(adapted, sentences)) for sentences in drawn]


def trie_of(lines, vocabulary):
    return OutputTrie(np.concatenate(lines), np.array([*map(len, lines)]), vocabulary)


def _ask(source, tokens):
    return toy_allowed_tokens(source, tuple(tokens[1:].tolist()))


class AsAGraphWould(Runner):
    """With the widest extent, idle rows up to a bucket's size, and a step after the end."""

    lag, pages_ahead = 1, 3

    def batch_size(self, live):
        return min(bucket_size(live), self.search.capacity.slots)

    def run(self, beam, extent):
        self.search.step(beam, Extent.widest(self.search.capacity)._replace(last_step=LONGEST + 1))
        return 1


RUNNERS = (Runner, AsAGraphWould)


class ToyBackend:
    device, can_refill = torch.device("cpu"), True
    generic_models = ()
    activate = stepping = contextlib.nullcontext

    def __init__(self, settings, runner=Runner):
        self.settings, self.runner, self.beam_size = settings, runner, settings.beam_size
        self.batches = []

    def build(self, capacity):
        settings = self.settings
        weights, size = settings.member_weights, settings.vocabulary
        members = [
            ToyScorer(
                model,
                size,
                capacity.shortlist_width and Shortlist(capacity, size, PAD, torch.float32),
            )
            for model in range(len(weights))
        ]
        scorer = members[0]
        if len(members) > 1:
            scorer = Ensemble(members, weights, settings.sums_probabilities, size, capacity)
        search = build_search(scorer, settings, capacity, Cache(capacity), in_pytorch)
        self.batches.append(RunningBatch(search, self.runner(search)))
        return self.batches[-1]


def toy_scheduler(settings, runner=Runner, *limits):
    return Scheduler(ToyBackend(settings, runner), Limits(*limits), lambda: None)


def step(scheduler, times=1):
    for _ in range(times):
        scheduler.step(np.zeros(1, np.int32))


def submit(scheduler, sentences, caller=None):
    settings = scheduler.backend.settings
    listed = settings.avoid_list.numbers if settings.avoid_list else {}
    requests = [
        Request(
            limit=each.limit,
            start_token=EOS,
            prefix=each.prefix,
            required=each.required,
            avoided=index_of([p for p in each.avoided if p not in listed], settings.vocabulary),
            exempt=[number for phrase, number in listed.items() if phrase not in each.avoided],
            shortlist=each.shortlist and np.array(each.shortlist),
            expected_length=each.expected_length,
            allowed_tokens=functools.partial(_ask, each.source),
            seed=each.source,
            size=1 + each.source % 5,
            encodings=[each.source],
        )
        for each in sentences
    ]
    submission = Submission(requests)
    submission.caller = caller
    scheduler.add(submission)
    return submission


def outcomes_of(scheduler, submission):
    while not submission.done():
        assert scheduler.is_busy
        step(scheduler)
    return submission.wait()


def run(scheduler, sentences):
    return outcomes_of(scheduler, submit(scheduler, sentences))


def outputs(outcome):
    return [tuple(each.tokens.tolist()) for each in outcome.hypotheses]


def assert_finds(outcome, expected, settings):
    expected = expected[: settings.wanted]
    assert not outcome.saw_nan
    assert outputs(outcome) == [tokens for _, tokens in expected]
    scores = [each.score for each in outcome.hypotheses]
    assert scores == pytest.approx([score for score, _ in expected], abs=1e-4)
