"""fairseq-generate's source for speech: audio files, a Kaldi data folder or a fairseq manifest."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.journal import Counts
from fairseq_plugin.formats.settings import RECORDINGS, sampled_digest
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.loading import speech_checkpoints, speech_choice
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.speech import SpeechOptions
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.log import log_speed, logger
from fairseq_plugin.pipeline.sources.audio import checks
from fairseq_plugin.pipeline.sources.audio.corpora import Corpus, corpus_of
from fairseq_plugin.pipeline.sources.audio.source import AudioSource
from fairseq_plugin.speech import task as speech_task


def serves(cfg: Any) -> bool:
    """Say whether this run of fairseq-generate is on utterances."""
    options, name = GenerationOptions.read(cfg.generation), speech_task.name_of(cfg)
    if name == speech_task.NAME or options.generator in ("ctc", "logprobs"):
        return True
    if options.changed(*(each.name for each in dataclasses.fields(SpeechOptions))):
        return True
    if options.output_format == "ctm":
        return True
    if name in speech_task.MANIFEST_TASKS:
        return not speech_checkpoints.has_decoder(cfg)
    speech_choice.refuse_audio(cfg)
    return False


class Utterances(AudioSource):
    @staticmethod
    def complete_flags(cfg: Any) -> None:
        """Send a format that was asked for to standard output, unless a file is named."""
        if cfg.generation.output_format != "auto" and cfg.generation.output_file is None:
            cfg.generation.output_file = "-"

    @staticmethod
    def check_flags(cfg: Any, options: GenerationOptions) -> None:
        checks.check_flags(cfg, options)

    def __init__(self, inference: Inference, shard: Shard):
        super().__init__(inference, shard)
        loaded, cfg = self.loaded, self.loaded.cfg
        if self.options.writes_ctm and not self.has_frame_scores:
            raise UsageError("CTM needs the times of words, which only --generator ctc gives")
        self.name, self.logged = cfg.dataset.gen_subset, 0
        corpus = corpus_of(loaded, self.front_end)
        if isinstance(loaded.task.target_dictionary, speech_task.Numbered) and self._has_words:
            notice("the outputs have no names, so their numbers are printed, and none is scored")
            corpus.references = {}
        self.take(corpus, self._keys(corpus))

    def files(self) -> Iterable[str]:
        return self.corpus.files()

    def settings(self) -> dict[str, Any]:
        """Describe the utterances. Other shards' recordings count only by their size."""
        sizes = [os.path.getsize(path) for path in self.files() if os.path.isfile(path)]
        listed = repr((self.corpus.entries, self.corpus.references, sizes)).encode()
        own = dict.fromkeys(self.corpus.files_of(self.keys.values()))
        readable = (path for path in own if os.path.isfile(path) and os.access(path, os.R_OK))
        return {
            "the utterances": f"sha256:{hashlib.sha256(listed).hexdigest()}",
            RECORDINGS: sampled_digest(readable),
        }

    def log_progress(self, totals: Counts) -> None:
        interval = max(1, self.loaded.cfg.common.log_interval)
        for step in range(self.logged // interval + 1, totals.sentences // interval + 1):
            logger.info("%d of %d utterances", step * interval, len(self.items))
        self.logged = totals.sentences

    def log_speed(self, totals: Counts) -> None:
        heard, seconds = totals.audio_seconds, totals.seconds
        logger.info(
            f"Decoded {totals.decoded:,} utterances ({heard:.1f}s of audio) in {seconds:.1f}s "
            f"(real-time factor {seconds / heard if heard else 0:.4f})"
        )
        if self._has_words:
            log_speed(totals.decoded, totals.tokens, seconds)

    def score_line(self, totals: Counts, scored: int, summary: str) -> str:
        if unscored := totals.sentences - scored:
            warn(f"{unscored} utterance(s) have no reference, and are not in the error rates")
        return f"Scored {scored} utterances: {summary}"

    @property
    def _has_words(self) -> bool:
        return self.options.generator != "logprobs"

    def _keys(self, corpus: Corpus) -> list[str]:
        """Return this shard's keys, in Kaldi's order unless a manifest gives another."""
        for_kaldi = checks.writes_for_kaldi(self.options)
        keys = sorted(corpus.entries) if for_kaldi or not corpus.numbers else list(corpus.entries)
        if not keys:
            raise UsageError("the data has no utterances")
        for key in keys if for_kaldi else ():
            if key.split() != [key]:
                raise UsageError(f"utterance {key!r}: a Kaldi key cannot be empty or hold a space")
        return [keys[index] for index in self.shard.positions(self.layout, len(keys))]
