"""What every source of text shares: a line and its keys become tokens within the model's limits."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any

import torch
from fairseq.token_generation_constraints import pack_constraints

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.notices import warn
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.inference import KNOWN_TASKS, Inference
from fairseq_plugin.pipeline.items import Item, Route
from fairseq_plugin.pipeline.sources import (
    WHOLE_INPUT,
    Source,
    collating,
    joining,
    keys,
    paragraphs,
)
from fairseq_plugin.pipeline.sources.directions import Directions
from fairseq_plugin.pipeline.sources.references import as_scored
from fairseq_plugin.text.guides import check_keys
from fairseq_plugin.text.lines import has_overlong_word, split_phrases
from fairseq_plugin.text.sentences import Paragraph
from fairseq_plugin.text.workers import Tokenizers

logger = logging.getLogger(__name__)

# Text in the model's own subwords has almost no unknown tokens.
SUSPICIOUS_SHARE = 0.02
FEWEST_SUSPICIOUS = 5
# A line with none of these before its end is plainly one sentence.
MAY_END_SENTENCE = re.compile(r"[^\w ,'-]")


class TextSource(Source):
    """An item's `text` is a plain line, unless its record has a `text` of its own."""

    decodes_blank_lines = False
    reads_languages = True

    def __init__(
        self, inference: Inference, shard: Shard = WHOLE_INPUT, tokenizers: Tokenizers | None = None
    ):
        super().__init__(inference, shard)
        cfg, options, self.task = self.loaded.cfg, self.options, self.loaded.task
        if (known := self.detokenizer.source_dictionary) is None:
            raise UsageError("text as input needs a task whose source is text")
        self.tokenizers, self.may_split = tokenizers, paragraphs.may_split(inference)
        self.encoded: dict[str, str] = {}  # lines that the workers have put into subwords
        self.is_factored = hasattr(self.task, "add_source_factors")
        # mBART's task has this flag, but heeds it only in binarised data.
        self.start = [known.bos()] if getattr(cfg.task, "prepend_bos", False) else []
        with as_usage_error("this task cannot take text"):
            self.directions = Directions(inference, self.detokenizer, self.start)
        self.encoder = self.directions.loaded.encoder
        self.frame = frame = self.directions.loaded.frame
        # A translation task treats every line alike, so its frame can stand in for its samples.
        collater = type(self.task).build_dataset_for_inference.__module__
        is_framed = collater.startswith(KNOWN_TASKS) and "translation" in collater
        self.needs_samples = self.is_factored or not (inference.takes_tokens and is_framed)
        self.needs_targets = options.score_reference or options.prefix_size > 0
        self.truncates = options.truncate_input or getattr(cfg.task, "truncate_source", False)
        self.skips = cfg.dataset.skip_invalid_size_inputs_valid_test
        self.added = len(frame.before_source + frame.after_source)
        source_positions, target_positions = _positions(self.loaded.max_positions)
        self.longest_source = source_positions - self.added
        self.longest_target = target_positions - len(frame.before_target + frame.after_target)
        self.tokens = self.unknowns = 0
        self.has_warned = False

    def submissions(self, window: list[Item]) -> Iterator[Submission[Item]]:
        if self.tokenizers:
            lines = (item.record.get("text", item.text or "").strip() for item in window)
            texts = (text for line in lines for text in (self._split(line, None) or [[line]])[0])
            self.encoded = self.tokenizers.encode([*filterfalse(has_overlong_word, texts)])
        return super().submissions(window)

    def prepare(self, item: Item) -> None:
        try:
            self._read_line(item)
        except UsageError as error:
            raise UsageError(f"{item.name}: {error}") from None
        if item.error:
            return
        if paragraph := self._split(item.text or "", item.route):
            paragraphs.prepare(self, item, paragraph)
        else:
            self.prepare_sentence(item)

    def requests_of(self, items: Sequence[Item]) -> list[Item]:
        requests = []
        for item in super().requests_of(items):
            requests += paragraphs.requests_of(self, item) if item.sentences else [item]
        return requests

    def submit(self, submission: Submission[Item]) -> None:
        self.directions[submission.requests[0].route].inference.submit(submission)

    def finished(self, requests: Sequence[Item]) -> Sequence[Item]:
        lines = []
        for request in requests:
            if line := request.line:
                line.unanswered -= 1
            if not (line and line.unanswered):
                lines.append(line or request)
        return lines

    def answer(self, item: Item) -> Answer:
        direction = self.directions[item.route]
        if item.sentences:
            joining.join(item, direction)
        return Answer(item, direction.detokenizer)

    def _read_line(self, item: Item) -> None:
        """Find the line's own text, and its languages."""
        if item.record:
            check_keys(item.record)
            item.text, item.factors = item.record["text"], item.record.get("factors")
        else:
            if self.options.constraints:
                item.text, item.record["constraints"] = split_phrases(item.text or "")
            if self.is_factored:
                item.text, item.factors = self.task.split_factors(item.text)
        if item.record or item.languages or self.directions.open_keys:
            try:
                item.route = self.directions.route_of(item)
            except UsageError as error:
                item.error = str(error)  # Only this line fails.

    def _split(self, line: str, route: Route | None) -> Paragraph | None:
        is_worth_asking = self.may_split and MAY_END_SENTENCE.search(line.rstrip(" .!?"))
        return paragraphs.split(line, self.directions[route]) if is_worth_asking else None

    def prepare_sentence(self, item: Item) -> None:
        try:
            tokens = self._encode(item)
        except UsageError as error:
            raise UsageError(f"{item.name}: {error}") from None
        if len(tokens) > self.longest_source:
            tokens = self._cut(item, tokens)
        item.size = len(tokens) + self.added
        if self.options.score_reference:
            length = len(item.reference_tokens or ())
            if length > self.longest_target:
                self._skip(item, f"its reference has {length:,}", self.longest_target)
            item.size = max(item.size, length)
        if tokens or self.decodes_blank_lines:
            item.inputs = tokens
        # Without a sample, all directions that share a generator also share a batch.
        if item.route and (self.needs_samples or item.route.has_own_generator):
            item.group = item.group, item.route

    def _encode(self, item: Item) -> list[int]:
        """Return the line's tokens, and read all else that it comes with."""
        direction, line = self.directions[item.route], (item.text or "").strip()
        encoder, frame = direction.encoder, direction.frame
        words = self.encoded.get(line) if encoder.subwords is self.encoder.subwords else None
        item.text, tokens = encoder.source(line, words)
        if item.record and tokens:
            tokens = keys.apply(item, tokens, direction, self.is_factored)
        if item.references:
            if self.needs_targets:
                item.reference_tokens = encoder.target(item.references[0])
            item.references = as_scored(item.references, self.detokenizer.subwords)
            if self.options.score_reference:
                item.given_output = item.references[0]
            elif size := self.options.prefix_size:
                target = frame.before_target + (item.reference_tokens or [])
                item.prefix = tuple(target + frame.after_target)[:size]
        return tokens

    def collate_all(self, items: list[Item]) -> Iterator[Submission[Item]]:
        self.tokens += sum(len(item.inputs) for item in items)
        self.unknowns += sum(item.inputs.count(self.encoder.unk) for item in items)
        is_suspicious = self.unknowns > max(FEWEST_SUSPICIOUS - 1, SUSPICIOUS_SHARE * self.tokens)
        if is_suspicious and not self.has_warned:
            self.has_warned = True
            warn(
                f"{self.unknowns / self.tokens:.0%} of the input's tokens are unknown to the "
                "model: the BPE is probably missing or wrong (see --bpe and --tokenizer)"
            )
        return super().collate_all(items)

    def collate(self, items: list[Item]) -> Submission[Item]:
        if not self.needs_samples:
            for item in items:
                frame = self.directions[item.route].frame
                item.source = frame.before_source + item.inputs + frame.after_source
                item.start_token, item.prefix = frame.start_token, item.prefix or frame.prefix
            return Submission(items)
        direction, end = self.directions[items[0].route], self.detokenizer.source_dictionary.eos()
        sources = [[*self.start, *item.inputs, end] for item in items]
        sample = collating.collate(direction.inference.loaded.task, sources)
        items = [items[row] for row in sample["id"].tolist()]
        sample["id"] = torch.tensor([item.number for item in items])
        for item, source in zip(items, sample["net_input"]["src_tokens"].tolist(), strict=True):
            item.source = source
        if self.options.constraints and not self.inference.reads_guides:
            phrases = [list(map(torch.IntTensor, item.phrases)) for item in items]
            sample["constraints"] = pack_constraints(phrases)
        if self.is_factored:
            factors, texts = [item.factors for item in items], [item.text for item in items]
            named = sample | {"names": [item.name for item in items]}
            self.task.add_source_factors(named, factors, texts)
        if self.needs_targets:
            references = [item.reference_tokens or [] for item in items]
            collating.add_targets(sample, references, direction.frame, self.detokenizer.pad)
        return Submission(items, sample)

    def _cut(self, item: Item, tokens: list[int]) -> list[int]:
        kept = self.longest_source
        if not self.truncates:
            self._skip(item, f"it has {len(tokens):,}", kept, ", or --truncate-input to cut it")
            return []
        logger.warning("%s: cut from %d tokens to %d", item.name, len(tokens), kept)
        # Factors that do not fit the text are left for the task to report.
        if (streams := keys.by_token(item.factors, item.text or "")) is not None:
            item.factors = [" ".join(stream[:kept]) for stream in streams]
        return tokens[:kept]

    def _skip(self, item: Item, length: str, most: int, remedy: str = "") -> None:
        cause = f"{length} tokens, and the model takes {most:,}"
        if not self.skips:
            raise UsageError(
                f"{item.name}: {cause}: "
                f"pass --skip-invalid-size-inputs-valid-test to leave it empty{remedy}"
            )
        logger.warning("%s: %s, so it is left empty", item.name, cause)
        item.error, item.is_skipped = cause, True


def _positions(limit: Any) -> tuple[Any, Any]:
    """Return the source's limit and the target's, from any of the forms that fairseq has."""
    if isinstance(limit, dict):
        limit = next(iter(limit.values()))
    source, target = limit if isinstance(limit, tuple | list) else (limit, limit)
    return (int(source) if source else math.inf), (int(target) if target else math.inf)
