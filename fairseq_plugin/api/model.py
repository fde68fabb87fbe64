"""The model: its calls, what it keeps between them, and its end."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from fairseq_plugin.api import keywords
from fairseq_plugin.api.futures import Futures, is_in_callback, open_futures
from fairseq_plugin.api.results import Result, Transcript, as_result, as_transcript
from fairseq_plugin.engine.engine import Engine
from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.versions import version_of
from fairseq_plugin.generators import registry
from fairseq_plugin.heap import trim_heap
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import is_hushed, warn
from fairseq_plugin.options import scope_of
from fairseq_plugin.options.fields import flag
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.pipeline import choice, settings
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.run import Flow
from fairseq_plugin.pipeline.sources import Source
from fairseq_plugin.pipeline.sources.audio.given import GivenAudio
from fairseq_plugin.pipeline.sources.audio.source import AudioSource
from fairseq_plugin.pipeline.sources.encoding import TextSource
from fairseq_plugin.pipeline.writers import Writer
from fairseq_plugin.pipeline.writers.text import line_of
from fairseq_plugin.speech import task as speech_task
from fairseq_plugin.text.guides import LANGUAGE_KEYS
from fairseq_plugin.text.subwords import Subwords
from fairseq_plugin.text.workers import Tokenizers

Input = str | Mapping[str, Any]
Value = TypeVar("Value")

MOST_SETUPS = 8  # sets of options that are kept ready
STREAM_WINDOW = 256  # `stream` holds at most two windows of this many inputs.
STREAM_SECONDS = 0.05  # It waits about this long for a window to fill.


class Parts(NamedTuple):
    """What `load` makes, and what the copies of a model have in common."""

    loaded: LoadedModels
    subwords: Subwords
    side_writers: list[Writer]
    is_speech: bool


class _Setup(NamedTuple):
    """What serves the calls with one set of options."""

    source: Source
    futures: Futures
    versions: dict[str, str | None]  # of the files that the options name


@dataclasses.dataclass
class _Held:
    """What is let go of when the model is closed or dropped."""

    parts: Parts | None
    tokenizers: Tokenizers | None


class Model:
    """An ensemble that is ready to decode. Threads may share it."""

    def __init__(self, parts: Parts):
        self._engine = Engine()
        self._setups: dict[Hashable, _Setup] = {}  # The most recently built is last.
        workers = parts.loaded.cfg.dataset.num_workers
        self._held = _Held(parts, Tokenizers.of(parts.subwords, workers, uses_cuda=False))
        self._release = weakref.finalize(self, _release, self._engine, self._setups, self._held)
        self._release.atexit = False
        self._setup({})  # Bad options fail now.

    @classmethod
    def load(cls, path: Any, data: Any, options: dict[str, Any]) -> "Model":
        cfg = keywords.config_of_load(path, data, options)
        is_speech = speech_task.name_of(cfg) == speech_task.NAME
        loaded, subwords = choice.load(cfg, logging.getLogger("fairseq_plugin"), is_speech)
        model = cls(Parts(loaded, subwords, [], is_speech))
        model._open.side_writers.extend(choice.side_writers(cfg, loaded.options))
        return model

    def translate(self, sentences: Iterable[Input], **options: Any) -> list[str]:
        """Return one translation for each sentence, in order. Raise `UsageError` if one fails."""
        items = _items(sentences, "translate", options)
        source = self._text_setup(options).source
        # Sampling requires --nbest, and a reranker chooses among the samples.
        given = [flag(name) for name in options if name != "nbest" or not source.options.sampling]
        if given and (
            unused := [each for each in source.options.unused(Where.PLAIN) if each in given]
        ):
            warn(f"{', '.join(unused)}: no effect in translate(): call generate()")
        return self._decode_all(source, items, _line_or_error)

    def generate(self, inputs: Iterable[Input], **options: Any) -> list[Result]:
        """Return a result for each input, which is a string or has the keys of a JSON line."""
        items = _items(inputs, "generate", options)
        source = self._text_setup(options).source
        return self._decode_all(source, items, functools.partial(as_result, source.options))

    def stream(self, inputs: Iterable[Input], **options: Any) -> Iterator[Result]:
        """Yield what `generate` would return. The inputs are read only a little way ahead."""
        items = _items(inputs, "stream", options)
        source = copy.copy(self._text_setup(options).source)
        source.keeps_going = True  # As in a pipe, a bad line gets an error and ends nothing.
        flow = self._flow(source, functools.partial(as_result, source.options))
        size = min(source.options.window_lines, STREAM_WINDOW)
        return self._results(flow, _timely_windows(items, size, flow))

    def submit(self, item: Input, **options: Any) -> "concurrent.futures.Future[Result]":
        """Start one input, and return the future of its result. Cancelling that stops the work."""
        (own,) = _items([item], "submit", options)
        setup = self._text_setup(options)
        render = functools.partial(self._render_and_write, setup.source)
        return setup.futures.submit(own, render, self)

    def score(
        self, sources: Iterable[Input], translations: Iterable[str], **options: Any
    ) -> list[Result]:
        """Return the models' score of each translation, as `--score-reference` does."""
        items = list(_items(sources, "score", options))
        references = [] if isinstance(translations, str | None) else list(translations)
        if len(references) != len(items) or not all(isinstance(each, str) for each in references):
            raise UsageError(f"score() needs a list of {len(items)} translation(s), as strings")
        for item, reference in zip(items, references, strict=True):
            item.references = [reference]
        source = self._text_setup(options, scores=True).source
        return self._decode_all(source, items, functools.partial(as_result, source.options))

    def transcribe(
        self, audio: Any, sample_rate: int | None = None, **options: Any
    ) -> list[Transcript]:
        """Return a transcript of each recording in `audio`, which is one of these or a list.

        A path names a file or a folder. An array comes as `(array, rate)`, or with `sample_rate`.
        """
        source = copy.copy(self._setup(options).source)  # Each call has a corpus of its own.
        if not isinstance(source, AudioSource):
            raise UsageError("transcribe() needs a speech model, and this one reads text")
        if source.options.generator == "logprobs":
            raise UsageError("generator logprobs is for fairseq-generate")
        corpus = GivenAudio(source.loaded, source.front_end, audio, sample_rate)
        source.take(corpus, list(corpus.entries))
        flow = self._flow(source, functools.partial(as_transcript, source.options))
        return list(self._results(flow, source.windows(1)))

    def close(self) -> None:
        """Wait for the futures that are not done, and then free the threads and the memory."""
        if is_in_callback():  # This thread has yet to settle the other futures.
            threading.Thread(target=self.close).start()
            return
        concurrent.futures.wait(open_futures(self))
        self._release()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            for future in open_futures(self):
                future.cancel()
        self.close()

    def __copy__(self) -> "Model":
        return Model(self._open)  # Nothing changes the weights, so a copy can share them.

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        from fairseq_plugin import pickling

        return pickling.reduce(self._open, self._open.loaded.cfg.common.user_dir)

    @property
    def _open(self) -> Parts:
        if self._held.parts is None:
            raise UsageError("the model is closed")
        return self._held.parts

    def _decode_all(
        self, source: Source, items: Iterable[Item], render: Callable[[Answer], Value]
    ) -> list[Value]:
        items, size = list(items), source.options.window_lines
        windows = (items[first : first + size] for first in range(0, len(items), size))
        return list(self._results(self._flow(source, render), windows))

    def _flow(self, source: Source, render: Callable[[Answer], Value]) -> Flow[tuple[Value, Any]]:
        writers = [] if source.options.score_reference else self._open.side_writers
        return Flow(source, lambda answer: (render(answer), [w.render(answer) for w in writers]))

    def _results(
        self, flow: Flow[tuple[Value, Any]], windows: Iterable[list[Item]]
    ) -> Iterator[Value]:
        with contextlib.closing(flow.decode(windows)) as decoded:
            for _, rows in decoded:
                by_writer = zip(*(parts for _, parts in rows), strict=True)
                for writer, parts in zip(self._open.side_writers, by_writer, strict=False):
                    writer.write([part for part in parts if part is not None])
                yield from (result for result, _ in rows)

    def _render_and_write(self, source: Source, answer: Answer) -> Result:
        for writer in self._open.side_writers:
            if (part := writer.render(answer)) is not None:
                writer.write([part])
        return as_result(source.options, answer)

    def _text_setup(self, options: dict[str, Any], scores: bool = False) -> _Setup:
        if self._open.is_speech:
            raise UsageError("this is a speech model: call transcribe()")
        return self._setup(options, scores)

    def _setup(self, options: dict[str, Any], scores: bool = False) -> _Setup:
        """Return what serves these options. It is built again if a file of theirs has changed."""
        key = repr(options), scores, len(registry.registered)
        kept = self._setups.get(key)
        if kept and all(_is_current(*each, options) for each in kept.versions.items()):
            return kept
        hushed = is_hushed.set(True)
        try:
            built = self._build_setup(options, scores)
        finally:
            is_hushed.reset(hushed)
        for old in list(self._setups)[: 1 - MOST_SETUPS]:
            self._setups.pop(old, None)
        self._setups[key] = built
        gc.collect(1)  # OmegaConf leaves tracebacks that would keep a dropped model alive.
        return built

    def _build_setup(self, options: dict[str, Any], scores: bool) -> _Setup:
        parts = self._open
        generation = keywords.generation_of_call(parts.loaded.cfg.generation, options, scores)
        named = [generation[name] for name in generation if scope_of(name).reads_files]
        versions = {path: version_of(path) for path in settings.named_files(named)}
        how = keywords.limits_of_call(options), self._engine
        inference = Inference(parts.loaded, generation, parts.subwords, *how, frees_models=False)
        source: Source
        if parts.is_speech:
            source = AudioSource(inference)
        else:
            source = TextSource(inference, tokenizers=self._held.tokenizers)
        if unused := inference.options.unused(Where.AUDIO if parts.is_speech else Where.TEXT):
            warn(f"{', '.join(unused)}: no effect on {source.unit}")
        return _Setup(source, Futures(source), versions)


def _is_current(path: str, version: str | None, options: dict[str, Any]) -> bool:
    """A file that only `load` named may since have been deleted, as temporary ones are."""
    now = version_of(path)
    return now == version or (now is None and path not in repr(options))


def _release(engine: Engine, setups: dict[Hashable, _Setup], held: _Held) -> None:
    while setups:
        setups.popitem()[1].futures.stop()
    engine.stop()
    held.parts = held.tokenizers = None
    gc.collect()  # fairseq's models and tasks refer to themselves.
    trim_heap()
    torch.cuda.empty_cache()


def _line_or_error(answer: Answer) -> str:
    if answer.has_failed:
        raise UsageError(f"{answer.item.name}: {answer.item.error}")
    return answer.output if answer.item.gaps else line_of(answer)  # A paragraph keeps its breaks.


def _timely_windows(items: Iterator[Item], size: int, flow: Flow[Any]) -> Iterator[list[Item]]:
    """Yield windows that close early if the items come slowly, and are then answered at once."""
    window: list[Item] = []
    deadline, failure = 0.0, None  # Until the second item, nothing shows how fast they come.
    try:
        for item in items:
            window.append(item)
            is_late = time.monotonic() > deadline
            if is_late or len(window) == size:
                flow.windows_ahead = 0 if is_late or size == 1 else 1
                yield window
                window, deadline = [], time.monotonic() + STREAM_SECONDS
    except Exception as error:  # The inputs before it still get their results.
        failure = error
    if window:
        yield window
    if failure is not None:
        raise failure


def _items(inputs: Iterable[Input], method: str, options: dict[str, Any]) -> Iterator[Item]:
    """Take the languages out of `options`, so that calls for all pairs share one set-up."""
    if isinstance(inputs, str | Mapping) or not (
        isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    ):
        kind = "string" if isinstance(inputs, str) else type(inputs).__name__
        raise UsageError(f"{method}() takes a list of strings or dicts, not one {kind}")
    source, target = (options.pop(key, None) for key in LANGUAGE_KEYS)
    languages = None if source is target is None else (source, target)
    items = (_item(number, given, languages) for number, given in enumerate(inputs))
    return items if method == "stream" else map(_valid, items)


def _valid(item: Item) -> Item:
    if item.error:
        raise UsageError(f"{item.name} {item.error.removeprefix('it ')}")
    return item


def _item(number: int, given: Input, languages: tuple[object, object] | None) -> Item:
    name = f"sentence {number}"
    if isinstance(given, str):
        return Item(number, name, {}, text=given, languages=languages)
    if isinstance(given, Mapping) and isinstance(given.get("text"), str):
        record = {k: list(v) if isinstance(v, list | tuple) else v for k, v in given.items()}
        return Item(number, name, record, languages=languages)
    wanted = 'not a string, or a dict with a string under "text"'
    return Item(number, name, error=f"it is a {type(given).__name__}, {wanted}")
