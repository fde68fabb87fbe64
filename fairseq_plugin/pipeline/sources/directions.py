"""A language for each line: what a multilingual task does for each pair of languages."""

import copy
from typing import Any, NamedTuple

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading.nllb_languages import as_flores
from fairseq_plugin.pipeline.detokenizer import Detokenizer
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item, Route
from fairseq_plugin.pipeline.sources import collating
from fairseq_plugin.text.guides import GUIDING_KEYS, LANGUAGE_KEYS
from fairseq_plugin.text.languages import check_language, language_of
from fairseq_plugin.text.lines import LineEncoder

MOST_KEPT = 512  # NLLB has 40,000 pairs.


class Direction(NamedTuple):
    """All that serves one pair of languages."""

    languages: tuple[str | None, str | None]
    inference: Inference
    encoder: LineEncoder
    detokenizer: Detokenizer
    frame: collating.Frame


class Directions(dict[Route | None, Direction]):
    """Makes each direction when it is first asked for. None stands for the loaded pair."""

    def __init__(self, inference: Inference, detokenizer: Detokenizer, start: list[int]):
        self.task, self.start = inference.loaded.task, start
        self.open_keys = inference.loaded.open_languages
        settings = getattr(self.task, "args", None) or self.task.cfg
        source, target = (getattr(settings, key, None) for key in LANGUAGE_KEYS)
        self.loaded = self[None] = self._direction((source, target), inference, detokenizer)
        self.is_mbart = isinstance(self.task, TranslationFromPretrainedBARTTask)
        is_tagged = self.is_mbart or isinstance(self.task, TranslationMultiSimpleEpochTask)
        own = list(self.task.langs) if is_tagged else []
        self.codes = dict(zip([*as_flores(own), *own], own * 2, strict=True))
        guides = ("avoid_list", "allowed_outputs", "shortlist", "rerank_mbr")
        self.guides_every_line = bool(inference.options.changed(*guides))

    def route_of(self, item: Item) -> Route | None:
        """Read the line's languages. Raise `UsageError` if the model lacks one."""
        given = (
            usual if (own := item.record.get(key)) is None else own
            for key, usual in zip(LANGUAGE_KEYS, item.languages or (None, None), strict=True)
        )
        source, target = map(self._code, LANGUAGE_KEYS, given, self.loaded.languages)
        if (source, target) == self.loaded.languages:
            return None
        # A search must know the target's tag if it ends on it, or if it reads its output as words.
        is_guided = self.guides_every_line or any(map(item.record.get, GUIDING_KEYS))
        return Route(source, target, self.is_mbart or is_guided)

    def __missing__(self, route: Route | None) -> Direction:
        assert route is not None
        usual, task = self.loaded.inference, self._task_for(route)
        subwords = usual.subwords.for_languages(route.source, route.target, task)
        inference = usual.for_task(task, subwords, route.has_own_generator)
        detokenizer = Detokenizer(inference)
        if not route.has_own_generator and (tag := _tag(self.task)) in detokenizer.stripped:
            detokenizer.stripped = detokenizer.stripped - {tag} | {_tag(task)}
        if len(self) > MOST_KEPT:
            self.pop(list(self)[1], None)
        self[route] = made = self._direction(route[:2], inference, detokenizer)
        return made

    def _direction(
        self, languages: tuple[Any, Any], inference: Inference, detokenizer: Detokenizer
    ) -> Direction:
        encoder = LineEncoder(inference.loaded.task, inference.subwords)
        frame = collating.frame_of(inference, self.start)
        return Direction(languages, inference, encoder, detokenizer, frame)

    def _code(self, key: str, given: object, loaded: Any) -> Any:
        """Return the model's own code for a language."""
        if given is None and key in self.open_keys:
            raise UsageError(f"the model is multilingual, so it needs a {key}")
        if given is None or given == loaded:
            return loaded
        if self.codes:
            check_language(given, self.codes)
            return self.codes[str(given)]
        if (language := language_of(str(given))) is None or language != language_of(loaded):
            raise UsageError(f"{key} is {given!r:.60}, and the model has only {loaded}")
        return loaded

    def _task_for(self, route: Route) -> Any:
        """Return the task as if it had been set up for this pair. It shares the dictionaries."""
        task = copy.copy(self.task)
        task.args = copy.copy(task.args)
        task.args.source_lang, task.args.target_lang = route[:2]
        if not self.is_mbart:
            task.data_manager = manager = copy.copy(task.data_manager)
            own = {route.source: task.source_dictionary, route.target: task.target_dictionary}
            manager.dicts = own | manager.dicts
        return task


def _tag(task: Any) -> int | None:
    return task.data_manager.get_decoder_langtok(
        task.args.target_lang, task.args.langtoks["main"][1]
    )
