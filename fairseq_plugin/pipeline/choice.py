"""Which source, metrics and writers the flags choose. A new kind of any is added here."""

import logging
from typing import Any

from fairseq_plugin.formats.atomic import refuse_to_overwrite
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline import settings
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.log import logger
from fairseq_plugin.pipeline.metrics import ErrorRate, Metrics, scoring_name
from fairseq_plugin.pipeline.sharding import Ranks
from fairseq_plugin.pipeline.sources import Source, audio
from fairseq_plugin.pipeline.sources.audio import loading as speech_loading
from fairseq_plugin.pipeline.sources.binarised import OrderedSubset, SortedSubset
from fairseq_plugin.pipeline.sources.text import TextFile
from fairseq_plugin.pipeline.writers import Writer
from fairseq_plugin.pipeline.writers.json_lines import JsonWriter
from fairseq_plugin.pipeline.writers.kaldi import KaldiWriter
from fairseq_plugin.pipeline.writers.lattices import LatticeWriter
from fairseq_plugin.pipeline.writers.plots import PlotWriter
from fairseq_plugin.pipeline.writers.text import OutputFile, TextWriter
from fairseq_plugin.pipeline.writers.transcripts import CtmWriter, TranscriptWriter
from fairseq_plugin.text.subwords import Subwords


def source_kind(cfg: Any, options: GenerationOptions, ranks: Ranks) -> type[Source]:
    if audio.serves(cfg):
        return audio.Utterances
    if options.input_file is not None:
        return TextFile
    is_ordered = options.writes_lines or options.reference_files or ranks.size > 1
    return OrderedSubset if is_ordered else SortedSubset


def load(cfg: Any, logger: logging.Logger, is_speech: bool) -> tuple[LoadedModels, Subwords]:
    if is_speech:
        return speech_loading.load(cfg, logger)
    loaded = LoadedModels(cfg, logger)
    return loaded, loaded.subwords()


def open_source(kind: type[Source], cfg: Any, shard: Shard) -> Source:
    """Load fairseq-generate's models, and return the source that feeds them."""
    loaded, subwords = load(cfg, logger, kind is audio.Utterances)
    fusion = {"lm_model": loaded.lm, "lm_weight": loaded.options.lm_weight}
    return kind(Inference(loaded, cfg.generation, subwords, extra_gen_cls_kwargs=fusion), shard)


def metrics_of(source: Source) -> Metrics:
    cfg, options = source.loaded.cfg, source.options
    if not isinstance(source, audio.Utterances):
        return Metrics(cfg, options, source.detokenizer, references=source.reference_count)
    rates = [ErrorRate("WER", str.split), ErrorRate("CER", str)] if source.corpus.references else []
    is_asked = scoring_name(cfg) != "bleu" or options.sacrebleu
    return Metrics(cfg, options, source.detokenizer, rates, has_main=is_asked)


def file_writers(cfg: Any, options: GenerationOptions, kind: type[Source]) -> list[Writer]:
    """Return the writers of files. The journal of `--resume` lies beside the first one's."""
    writers: list[Writer] = []
    if options.writes_lines:
        writers.append(_line_writer(options, kind)(options))
    if options.wspecifier is not None:
        writers.append(KaldiWriter(options))
    return writers + _side_writers(cfg, options)


def side_writers(cfg: Any, options: GenerationOptions, starts: bool = True) -> list[Writer]:
    """Return the writers of lattices and plots, for a caller that answers line by line."""
    writers = _side_writers(cfg, options)
    written = [file for writer in writers for file in writer.files()]
    refuse_to_overwrite(written, settings.input_files(cfg))
    if starts:
        start_empty(writers)
    return writers


def start_empty(writers: list[Writer]) -> None:
    for writer in writers:
        with writer.open():
            pass


def _line_writer(options: GenerationOptions, kind: type[Source]) -> type[OutputFile]:
    is_speech = kind is audio.Utterances
    if options.writes_json:
        return TranscriptWriter if is_speech else JsonWriter
    return CtmWriter if is_speech and options.writes_ctm else TextWriter


def _side_writers(cfg: Any, options: GenerationOptions) -> list[Writer]:
    writers: list[Writer] = []
    if options.lattice_file is not None:
        shard = cfg.dataset.shard_id if cfg.dataset.num_shards > 1 else None
        writers.append(LatticeWriter(options.lattice_file, shard))
    if options.plot_attention is not None:
        writers.append(PlotWriter(options.plot_attention))
    return writers
