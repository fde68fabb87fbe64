"""What `fairseq_plugin.load` returns: the pipeline of `--input-file`, for Python's lists."""

import argparse
import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from fairseq import options as parsers
from fairseq import utils

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.hooks.commands import as_config
from fairseq_plugin.hooks.decoder import Decoder
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import quietly
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.fields import flag
from fairseq_plugin.pipeline.choice import side_writers
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.run import run
from fairseq_plugin.pipeline.sources import Source, subwords_of
from fairseq_plugin.pipeline.sources.audio import loading as speech_loading
from fairseq_plugin.pipeline.sources.audio.given import GivenAudio
from fairseq_plugin.pipeline.sources.audio.source import AudioSource
from fairseq_plugin.pipeline.sources.text import TextList
from fairseq_plugin.pipeline.writers import Writer
from fairseq_plugin.pipeline.writers.json_lines import record_of
from fairseq_plugin.pipeline.writers.text import TextWriter
from fairseq_plugin.pipeline.writers.transcripts import transcript_of
from fairseq_plugin.speech import task as speech_task

Input = str | Mapping[str, Any]

ONLY_IN_COMMANDS = (
    *("input_file", "input_format", "reference_file", "num_refs", "output_file", "output_format"),
    *("resume", "report_file", "num_shards", "shard_id", "results_path", "wspecifier"),
    *("scoring", "sacrebleu", "chrf", "ter", "score_reference", "prefix_size"),
)
# These shape the models or open files, so one call cannot change them.
ONLY_IN_LOAD = (
    *("lm_path", "retain_dropout", "retain_dropout_modules", "no_seed_provided"),
    *("iter_decode_with_external_reranker", "lattice_file", "plot_attention"),
)
# The options of `load` that `score` keeps. The rest are for a search.
FOR_SCORING = (
    *("engine", "quantize", "ensemble_mode", "ensemble_weights", "no_seed_provided"),
    *("token_scores", "print_alignment", "truncate_input", "window_lines"),
)
BATCH_LIMITS = {"batch_size", "max_tokens"}
MOST_DECODERS = 8  # sets of options that are kept ready


@dataclass(frozen=True)
class Hypothesis:
    """One translation. A field is None where JSON output would lack its key."""

    translation: str
    score: float | None  # in base 2; None for a blank or failed input
    tokens: list[str] | None = None
    token_scores: list[float] | None = None
    alignment: list[list[float]] | None = None
    steps: int | None = None
    history: list[str] | None = None
    _record: dict[str, Any] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the line of JSON output, with any factors and the input's own keys."""
        return copy.deepcopy(self._record)


@dataclass(frozen=True)
class Result(Hypothesis):
    """The best translation of one input."""

    id: Any = None
    error: str | None = None
    nbest: list[Hypothesis] | None = None


@dataclass(frozen=True)
class Word:
    """A word of a transcript. Its times are in seconds."""

    word: str
    start: float
    end: float
    confidence: float


@dataclass(frozen=True)
class Transcript:
    """What was said in one recording. A field is None where JSON output would lack its key."""

    text: str
    score: float | None  # in base 2; None for a failed input
    words: list[Word] | None  # None from an attention decoder, which gives no times
    id: Any = None
    error: str | None = None
    nbest: "list[Transcript] | None" = None
    _record: dict[str, Any] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the line of JSON output."""
        return copy.deepcopy(self._record)


class Model:
    """An ensemble that is ready to decode. Threads may share it."""

    def __init__(self, path: Any, data: Any, options: dict[str, Any]):
        _refuse(options, ONLY_IN_COMMANDS, "is for fairseq-generate")
        paths = _as_flag_value(path, os.pathsep)
        data = os.path.dirname(utils.split_paths(paths)[0]) if data is None else data
        parser = _raising(parsers.get_generation_parser())
        words = [os.path.abspath(data), f"--path={paths}", *_as_flags(options)]
        cfg = as_config(parsers.parse_args_and_arch(parser, words))
        cfg.generation.no_seed_provided = "seed" not in options  # the caller's state is theirs
        logger = logging.getLogger("fairseq_plugin")
        self._hears = speech_task.name_of(cfg) == speech_task.NAME
        if self._hears:
            loaded, self._subwords = speech_loading.load(cfg, logger)
        else:
            loaded = LoadedModels(cfg, logger)
            self._subwords = subwords_of(loaded)
        self._loaded = loaded
        self._source_for = functools.lru_cache(MOST_DECODERS)(self._build_source)
        self._source_for((), (), False)  # bad options fail now
        self._side_writers = side_writers(cfg, loaded.options)

    def translate(self, sentences: Iterable[Input], **options: Any) -> list[str]:
        """Return one translation for each sentence, in order."""
        source = self._source(_items(sentences, "translate"), options)
        return self._run(source, TextWriter(source.options).render, self._side_writers)

    def generate(self, inputs: Iterable[Input], **options: Any) -> list[Result]:
        """Return a result for each input, which is a string or has the keys of a JSON line."""
        return self._results(self._source(_items(inputs, "generate"), options), self._side_writers)

    def score(
        self, sources: Iterable[Input], translations: Iterable[str], **options: Any
    ) -> list[Result]:
        """Return the models' score of each translation, as `--score-reference` does."""
        items = list(_items(sources, "score"))
        references = [] if isinstance(translations, str) else list(translations)
        if len(references) != len(items) or not all(isinstance(each, str) for each in references):
            raise UsageError(f"score() needs a list of {len(items)} translation(s), as strings")
        for item, reference in zip(items, references, strict=True):
            item.references = [reference]
        return self._results(self._source(items, options, scores=True), [])

    def transcribe(
        self, audio: Any, sample_rate: int | None = None, **options: Any
    ) -> list[Transcript]:
        """Return a transcript of each recording in `audio`, which is one of these or a list.

        A path names a file or a folder. An array comes as `(array, rate)`, or with `sample_rate`.
        """
        if not self._hears:
            raise UsageError("transcribe() needs a speech model, and this one reads text")
        source = self._copy_of_source(options)
        if source.options.generator == "logprobs":
            raise UsageError("generator logprobs is for fairseq-generate")
        corpus = GivenAudio(self._loaded, source.front_end, audio, sample_rate)
        source.take(corpus, list(corpus.entries))
        render = functools.partial(transcript_of, options=source.options)
        return list(map(_transcript, self._run(source, render, self._side_writers)))

    def _results(self, source: TextList, writers: list[Writer]) -> list[Result]:
        def render(answer: Answer) -> Result:
            record = record_of(answer, source.options)
            nbest = source.options.nbest > 1 and [_typed(Hypothesis, h) for h in record["nbest"]]
            return _typed(Result, record, nbest=None if nbest is False else nbest)

        return self._run(source, render, writers)

    def _run(self, source: Source, render: Callable[[Answer], Any], writers: list[Writer]) -> Any:
        collector = _Collector(render)
        run(source, source.decoder, [collector, *writers])
        return collector.results

    def _source(
        self, items: Iterable[Item], options: dict[str, Any], scores: bool = False
    ) -> TextList:
        if self._hears:
            raise UsageError("this is a speech model: call transcribe()")
        source = self._copy_of_source(options, scores)
        source.items = items
        return source

    def _copy_of_source(self, options: dict[str, Any], scores: bool = False) -> Any:
        _refuse(options, ONLY_IN_COMMANDS, "is for fairseq-generate")
        _refuse(options, ONLY_IN_LOAD, "is for load(), and not for one call")
        return copy.copy(self._source_for(tuple(options), tuple(_as_flags(options)), scores))

    def _build_source(self, names: tuple[str, ...], flags: tuple[str, ...], scores: bool) -> Source:
        """Build a decoder and its source, for `load`'s options with these in their place."""
        cfg = self._loaded.cfg
        generation = copy.deepcopy(cfg.generation)
        parser = _raising(argparse.ArgumentParser(allow_abbrev=False))
        parsers.add_generation_args(parser)
        known = {each.name for each in dataclasses.fields(GenerationOptions)}
        for name in set(names) - known - BATCH_LIMITS:
            raise UsageError(f"{name} is not an option of one call: see fairseq-generate --help")
        parser.add_argument("--batch-size", type=int)
        parser.add_argument("--max-tokens", type=int)
        given = vars(parser.parse_args(flags))
        changed = {*names, *(known - {*FOR_SCORING} if scores else ())}
        for name in changed & known & given.keys():
            generation[name] = given[name]
        generation.score_reference = scores
        if generation.sampling and "nbest" not in names:
            generation.nbest = generation.beam
        with quietly():
            decoder = Decoder(self._loaded, generation, self._subwords, frees_models=False)
        source = (AudioSource if self._hears else TextList)(decoder, self._subwords, Shard())
        if BATCH_LIMITS & {*names}:
            if any(given[key] is not None and given[key] < 1 for key in BATCH_LIMITS):
                raise UsageError("batch_size and max_tokens must be greater than 0")
            source.limits = source.limits._replace(
                tokens=given["max_tokens"], items=given["batch_size"]
            )
        return source


class _Collector(Writer):
    name = "results"

    def __init__(self, render: Callable[[Answer], Any]):
        self.render, self.results = render, list[Any]()  # type: ignore[method-assign, assignment]

    def write(self, parts: list[Any]) -> None:
        self.results += parts


def _typed(kind: type[Any], record: dict[str, Any], **more: Any) -> Any:
    known = {name: record[name] for name in kind.__dataclass_fields__ if name in record}
    return kind(**known | more | {"_record": record})


def _transcript(record: dict[str, Any]) -> Transcript:
    words = record["words"] and [Word(**word) for word in record["words"]]
    nbest = record.get("nbest") and list(map(_transcript, record["nbest"]))
    return _typed(Transcript, record, words=words, nbest=nbest)


def _items(inputs: Iterable[Input], method: str) -> list[Item]:
    if isinstance(inputs, str | Mapping):
        kind = "string" if isinstance(inputs, str) else "dict"
        raise UsageError(f"{method}() takes a list of strings or dicts, not one {kind}")
    items = []
    for number, given in enumerate(inputs):
        name = f"sentence {number}"
        if isinstance(given, str):
            items.append(Item(number, name, {}, given))
        elif isinstance(given, Mapping) and isinstance(given.get("text"), str):
            record = {k: list(v) if isinstance(v, tuple) else v for k, v in given.items()}
            items.append(Item(number, name, record))
        else:
            wanted = 'not a string, or a dict with a string under "text"'
            raise UsageError(f"{name} is a {type(given).__name__}, {wanted}")
    return items


def _refuse(options: dict[str, Any], names: tuple[str, ...], reason: str) -> None:
    for name in options.keys() & names:
        raise UsageError(f"{name} {reason}")


def _as_flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if value is True:
            yield flag(name)
        elif value is not None and value is not False:
            yield f"{flag(name)}={_as_flag_value(value, ',')}"


def _as_flag_value(value: Any, separator: str) -> str:
    if isinstance(value, list | tuple):
        return separator.join(_as_flag_value(each, separator) for each in value)
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _raising(parser: Any) -> Any:
    def refuse(message: str) -> NoReturn:
        raise UsageError(message)

    parser.error = refuse
    return parser
