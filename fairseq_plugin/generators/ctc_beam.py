"""The CTC beam search, which an n-gram model in `--lm-path` or a `--lexicon` turns on."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from torch import Tensor

from fairseq_plugin.errors import UsageError
from fairseq_plugin.extras import require
from fairseq_plugin.generators.frame_scores import FrameScorer
from fairseq_plugin.generators.registry import GeneratorRequest
from fairseq_plugin.generators.transcripts import CtcResults
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options.speech import FOR_CTC_BEAM
from fairseq_plugin.speech.ctc import sentences
from fairseq_plugin.speech.ctc.beam import BeamSettings, Language
from fairseq_plugin.speech.ctc.paths import Transcript
from fairseq_plugin.speech.ctc.workers import Workers

HEEDED = ("beam", "nbest", "lm_path", "lm_weight", "print_alignment", "sacrebleu", *FOR_CTC_BEAM)
SENTENCES_AHEAD = 4  # for each worker: how far the model may lead within a long recording

Searches = list[Future[list[Transcript]]]  # one for each sentence of an utterance
Hypotheses = list[dict[str, Any]]


class CtcBeamGenerator:
    """A hypothesis has `text` too, since a lexicon's words need not be their tokens joined."""

    def __init__(self, request: GeneratorRequest):
        options = request.options
        _require_flashlight()
        self.scorer = FrameScorer(request, also_heeded=HEEDED)
        self.results = CtcResults(request, self.scorer)
        self.eos, self.beam_size = request.task.target_dictionary.eos(), options.beam
        self.is_lazy = request.caller.reads_lazily
        weights = (options.beam_threshold, options.lm_weight, options.word_score)
        self.settings = BeamSettings(options.beam, *weights, request.caller.nbest or options.beam)
        files = (options.lm_path if options.lm_weight else None, options.lexicon)
        found = filter(os.path.isfile, filter(None, files))
        versions = tuple(os.stat(each).st_mtime_ns for each in found)
        alphabet = self.results.alphabet
        language = Language(tuple(alphabet.symbols), alphabet.blank, *files)
        self.key = (language, options.search_workers, versions)
        self.most_ahead = SENTENCES_AHEAD * options.search_workers
        self.process, self.workers = os.getpid(), _workers(*self.key, os.getpid())
        for message in self.workers.warnings:
            warn(message)
        if not options.changed("beam"):
            notice(f"--beam {options.beam} is narrow for a CTC search: 50 or more is usual")
        if options.nbest > options.beam:
            warn(f"--nbest {options.nbest}: a beam of {options.beam} gives no more than that")

    def generate(
        self, models: Sequence[Any], sample: dict[str, Any], **unused: Any
    ) -> Sequence[Hypotheses]:
        if self.process != os.getpid():  # A forked child cannot share its parent's workers.
            self.process, self.workers = os.getpid(), _workers(*self.key, os.getpid())
        searches = [self._start(blocks) for blocks in self.scorer.in_blocks(sample)]
        pending = _Pending(searches, lambda row: self._finish(sample, row, searches[row]))
        return pending if self.is_lazy else list(pending)

    def _start(self, blocks: Iterator[Tensor]) -> Searches:
        """Send each sentence off as soon as it is scored. Scores with NaN get no search."""
        searches: Searches = []
        for offset, scores in sentences.cut(map(Tensor.numpy, blocks), self.results.alphabet):
            if np.isnan(scores).any():
                return []
            if len(searches) >= self.most_ahead:
                searches[-self.most_ahead].result()
            searches.append(self.workers.submit(scores, self.settings, offset))
        return searches

    def _finish(self, sample: dict[str, Any], row: int, searches: Searches) -> Hypotheses:
        best = sentences.join([search.result() for search in searches], self.settings.nbest)
        return [
            {
                **self.results.hypothesis(transcript, sample.get("inputs_a_second")),
                "text": " ".join(word.text for word in transcript.words),
            }
            for transcript in best
        ] or [self.results.placeholder(sample, row)]


class _Pending(Sequence[Hypotheses]):
    """A batch's hypotheses. Reading a row waits for its search."""

    def __init__(self, searches: list[Searches], finish: Callable[[int], Hypotheses]):
        self.searches, self.finish = searches, functools.cache(finish)

    def done(self) -> bool:
        return all(search.done() for row in self.searches for search in row)

    def __len__(self) -> int:
        return len(self.searches)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        return [self.finish(row) for row in rows] if isinstance(rows, range) else self.finish(rows)


def _require_flashlight() -> None:
    if sys.version_info >= (3, 13) and importlib.util.find_spec("flashlight") is None:
        raise UsageError(
            "a CTC beam search needs flashlight-text, which has wheels only up to Python 3.12"
        )
    require("flashlight.lib.text.decoder.kenlm", "ctc")


@functools.lru_cache(maxsize=1)
def _workers(language: Language, count: int, versions: tuple[int, ...], process: int) -> Workers:
    """Keep the last language model loaded, for callers that build a generator on every call."""
    return Workers(language, count)
