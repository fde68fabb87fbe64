"""The CTC beam search, which an n-gram model in `--lm-path` or a `--lexicon` turns on."""

import functools
import importlib.util
import itertools
import os
import sys
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

import numpy as np
from torch import Tensor

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.extras import require
from fairseq_plugin.formats.versions import version_of
from fairseq_plugin.generators.base import note_nan
from fairseq_plugin.generators.registry import GeneratorRequest
from fairseq_plugin.generators.transcripts import CtcGenerator
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.search.request import Request
from fairseq_plugin.speech.ctc import sentences
from fairseq_plugin.speech.ctc.beam import BeamSettings, Language
from fairseq_plugin.speech.ctc.paths import Transcript
from fairseq_plugin.speech.ctc.workers import Workers

SENTENCES_AHEAD = 4  # for each worker: how far the model may lead within a long recording

Searches = list[Future[list[Transcript]]]  # one for each sentence of an utterance


class CtcBeamGenerator(CtcGenerator):
    """A hypothesis has `text` too, since a lexicon's words need not be their tokens joined."""

    kind = Where.CTC_SEARCH

    def __init__(self, request: GeneratorRequest):
        options = request.options
        _require_flashlight()
        super().__init__(request)
        self.beam_size = options.beam
        weights = (options.beam_threshold, options.lm_weight, options.word_score)
        self.settings = BeamSettings(options.beam, *weights, request.context.nbest or options.beam)
        files = (options.lm_path if options.lm_weight else None, options.lexicon)
        versions = tuple(map(version_of, filter(None, files)))
        language = Language(tuple(self.alphabet.symbols), self.alphabet.blank, *files)
        self.key = (language, options.search_workers, versions)
        self.most_ahead = SENTENCES_AHEAD * options.search_workers
        self.process, self.workers = os.getpid(), _workers(*self.key, os.getpid())
        for message in self.workers.warnings:
            warn(message)
        if not options.changed("beam"):
            notice(f"--beam {options.beam} is narrow for a CTC search: 50 or more is usual")
        if options.nbest > options.beam:
            warn(f"--nbest {options.nbest}: a beam of {options.beam} gives no more than that")

    def submit(self, submission: Submission[Request]) -> None:
        if self.process != os.getpid():  # A forked child cannot share its parent's workers.
            self.process, self.workers = os.getpid(), _workers(*self.key, os.getpid())
        sample = submission.sample or {}
        searches = [self._start(blocks) for blocks in self.scorer.in_blocks(sample)]
        submission.complete = functools.partial(self._complete, searches)
        everything = [search for own in searches for search in own]
        unfinished = itertools.count(len(everything), -1)

        def count_down(_: object = None) -> None:
            if not next(unfinished):
                submission.finish()

        for search in everything:
            search.add_done_callback(count_down)
        count_down()

    def _start(self, blocks: Iterator[Tensor]) -> Searches:
        """Send each sentence off as soon as it is scored. Scores with NaN get no search."""
        searches: Searches = []
        for offset, scores in sentences.cut(map(Tensor.numpy, blocks), self.alphabet):
            if np.isnan(scores).any():
                return []
            if len(searches) >= self.most_ahead:
                searches[-self.most_ahead].result()
            searches.append(self.workers.submit(scores, self.settings, offset))
        return searches

    def _complete(self, searches: list[Searches], submission: Submission[Request]) -> None:
        rate = (submission.sample or {}).get("inputs_a_second")
        for request, own in zip(submission.requests, searches, strict=True):
            best = sentences.join([search.result() for search in own], self.settings.nbest)
            request.hypotheses = [self.hypothesis(transcript, rate) for transcript in best]
            for hypothesis, transcript in zip(request.hypotheses, best, strict=True):
                hypothesis.text = " ".join(word.text for word in transcript.words)
            if not best:
                note_nan(request)


def _require_flashlight() -> None:
    if sys.version_info >= (3, 13) and importlib.util.find_spec("flashlight") is None:
        raise UsageError(
            "a CTC beam search needs flashlight-text, which has wheels only up to Python 3.12"
        )
    require("flashlight.lib.text.decoder.kenlm", "ctc")


@functools.lru_cache(maxsize=1)
def _workers(language: Language, count: int, versions: Hashable, process: int) -> Workers:
    """Keep the last language model loaded, for callers that build a generator on every call."""
    return Workers(language, count)
