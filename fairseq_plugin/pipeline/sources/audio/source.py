"""Turns a corpus's utterances into batches, for fairseq-generate and for `transcribe`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fairseq_plugin.engine.submission import Limits, Submission
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.generators.ctc_beam import CtcBeamGenerator
from fairseq_plugin.generators.frame_scores import FrameScorer
from fairseq_plugin.notices import notice
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.options.speech import SpeechOptions
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.log import logger
from fairseq_plugin.pipeline.sources import WHOLE_INPUT, Source
from fairseq_plugin.pipeline.sources.audio.corpora import Corpus
from fairseq_plugin.pipeline.sources.audio.front_end import FrontEnd
from fairseq_plugin.speech.acoustic import acoustic, encoders
from fairseq_plugin.speech.acoustic.chunks import LongInput
from fairseq_plugin.speech.audio.reader import SizeError

BATCHES_A_WINDOW = 4  # Only two windows' audio is held in memory.
SECONDS_A_BATCH = {"cpu": 30, "cuda": 240}
TYPICAL_SECONDS = 10  # of an utterance whose length is not known until it is read


class AudioSource(Source):
    """A source of utterances. It has no items until `take` gives it a corpus."""

    unit = "utterances"
    layout = "blocks"

    def __init__(self, inference: Inference, shard: Shard = WHOLE_INPUT):
        super().__init__(inference, shard)
        loaded, generator, subwords = self.loaded, inference.generator, inference.subwords
        self.subwords, self.detokenizer.tidies_spaces = subwords, True
        if isinstance(generator, CtcBeamGenerator):  # It writes whole words.
            self.detokenizer.subwords = dataclasses.replace(subwords, bpe=None)
        self.has_frame_scores = isinstance(getattr(generator, "scorer", None), FrameScorer)
        if not self.has_frame_scores:
            self._check_search()
        self.front_end = FrontEnd(loaded, self.has_frame_scores)
        self.may_pad = self.has_frame_scores
        if isinstance(generator, BeamGenerator):
            self.may_pad = encoders.encode_apart(loaded.models, self.options.engine)
        if not self.may_pad:
            notice("only utterances of one length share a batch: padding would change the output")
        self.size_multiple = 1
        if not any(self.limits):
            seconds = SECONDS_A_BATCH["cuda" if loaded.uses_cuda else "cpu"]
            self.limits = Limits(tokens=seconds * self.front_end.per_second)

    def take(self, corpus: Corpus, keys: list[str]) -> None:
        """Make an item of each key. A bad header is found now, before anything is decoded."""
        self.corpus, self.size, self.keeps_going = corpus, len(corpus.entries), corpus.keeps_going
        # These seed samples and name lattices, so no batch or shard may change them.
        numbers = corpus.numbers or {key: n for n, key in enumerate(sorted(corpus.entries))}
        self.items, self.keys = [], {numbers[key]: key for key in keys}
        for key in keys:
            label, record = str(corpus.numbers.get(key, key)), {"id": corpus.ids.get(key, key)}
            self.items.append(Item(numbers[key], f"utterance {key}", record, label=label))
            # An utterance that fails or is skipped counts as one in which no word was heard.
            if (reference := corpus.references.get(key)) is not None:
                if corpus.has_token_references:
                    reference = self.subwords.decode(reference)
                self.items[-1].references = [" ".join(reference.split())]
            self._attempt(self._check, self.items[-1])

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        limits, window, size = self.limits, [], 0
        most = min(
            BATCHES_A_WINDOW * (limits.sentences or self.size or 1), self.options.window_lines
        )
        for item in self.items:
            window.append(dataclasses.replace(item))  # The copy's audio is freed with its window.
            size += item.size
            is_full = limits.tokens and size >= BATCHES_A_WINDOW * limits.tokens * ranks
            if is_full or len(window) >= most * ranks:
                yield window
                window, size = [], 0
        if window:
            yield window

    def prepare(self, item: Item) -> None:
        self._attempt(self._read, item)

    def collate(self, items: list[Item]) -> Submission[Item]:
        sample: dict[str, Any] = {"id": torch.tensor([item.number for item in items])}
        sample["inputs_a_second"] = self.front_end.per_second
        inputs = [item.inputs for item in items]
        if isinstance(inputs[0], LongInput):
            return Submission(items, sample | {"net_input": {}, "long_input": inputs[0]})
        sample["net_input"] = acoustic.net_input(self.loaded.models[0], inputs)
        return Submission(items, sample)

    def find_fault(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item.inputs, LongInput):
                continue  # It was alone already, and decoding it again could take an hour.
            try:
                self.inference.submit(
                    alone := self.collate([dataclasses.replace(item, encodings=())])
                )
                alone.wait()
            except (RuntimeError, UsageError) as error:
                cause = str(error).removeprefix(f"{item.name}: ")
                if not isinstance(error, UsageError):
                    size = " x ".join(map(str, item.inputs.shape))
                    cause = f"the model fails on its {size} numbers: {cause}"
                raise UsageError(f"{item.name}: {cause}") from error

    def _check_search(self) -> None:
        for_speech = self.options.changed(*SpeechOptions.__dataclass_fields__)
        if flags := [each for each in self.options.unused(Where.SEARCH) if each in for_speech]:
            raise UsageError(f"{flags[0]} needs frame scores: --generator ctc or logprobs")
        if any(not hasattr(each, "decoder") for each in self.loaded.models):
            advice = "--generator ctc decodes its frame scores"
            raise UsageError(f"a model in --path has no decoder to search: {advice}")
        if self.detokenizer.source_dictionary is not None:
            flags = for_speech or ["--output-format ctm"]
            raise UsageError(f"{flags[0]} is for speech, and this task reads text")

    def _check(self, item: Item) -> None:
        typical = TYPICAL_SECONDS * self.front_end.per_second
        item.size = self.corpus.check(self.keys[item.number]) or typical

    def _read(self, item: Item) -> None:
        key = self.keys[item.number]
        item.inputs = self.corpus.read(key)
        item.size = len(item.inputs)
        item.audio_seconds = item.size / self.front_end.per_second
        item.group = None if self.may_pad else item.size
        if isinstance(item.inputs, LongInput):
            item.group = key  # Its own chunks fill a batch.

    def _attempt(self, step: Callable[[Item], None], item: Item) -> None:
        """Run a step. If the item is bad, skip it, give it an error record or end the run."""
        try:
            step(item)
        except SizeError as error:
            if self.loaded.cfg.dataset.skip_invalid_size_inputs_valid_test:
                logger.warning("%s; it is left out", error)
                item.error, item.is_skipped = str(error), True
            else:
                hint = "--skip-invalid-size-inputs-valid-test leaves it out"
                self.reject(item, UsageError(f"{error} ({hint})"))
        except UsageError as error:
            self.reject(item, error)
