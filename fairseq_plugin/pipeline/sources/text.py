"""Text from `--input-file`, from fairseq-interactive's input, or from a Python list."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from fairseq.tasks import FairseqTask

from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats.lines import BadLine, numbered_lines, place
from fairseq_plugin.formats.records import parse_record
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.hooks.decoder import Decoder
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.items import Batch, Item
from fairseq_plugin.pipeline.log import logger
from fairseq_plugin.pipeline.metrics import Metrics
from fairseq_plugin.pipeline.sharding import share_of, windows_of
from fairseq_plugin.pipeline.sources import Source, collating, fused_decoder, subwords_of
from fairseq_plugin.pipeline.sources.encoding import TextSource
from fairseq_plugin.pipeline.sources.references import Line, References
from fairseq_plugin.text.subwords import Subwords


class TextFile(TextSource):
    """`--input-file`: plain lines or JSON Lines, and their references."""

    @staticmethod
    def check_flags(cfg: Any, options: GenerationOptions) -> None:
        for needy in () if options.reference_files else ("score_reference", "prefix_size"):
            if flags := options.changed(needy):
                raise UsageError(f"{flags[0]} needs --reference-file")
        if cfg.dataset.gen_subset != "test":
            warn("--gen-subset: no effect with --input-file")

    def __init__(self, cfg: Any, shard: Shard):
        options = GenerationOptions.read(cfg.generation)
        self.path, self.reads_json = str(options.input_file), options.reads_json
        self.name = "standard input" if self.path == "-" else self.path
        self.references = References(options)
        self.keeps_going = is_stream(self.path)
        self.may_block = self.keeps_going or self.references.has_streams
        if not self.keeps_going:
            self._survey()
        loaded = LoadedModels(cfg, logger)
        subwords = subwords_of(loaded)
        super().__init__(fused_decoder(loaded, subwords), subwords, shard)

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        if not (self.keeps_going or self.skips or self.truncates):
            self._refuse_long_lines()
        lines = share_of(self.references.beside(self._lines(), self.path), self.shard)
        return windows_of(items_of(lines, self.path), self.options.window_lines * ranks)

    def prepare(self, item: Item) -> None:
        if self.reads_json:
            item.record = parse_record(item.text or "", item.name)
        super().prepare(item)

    def build_metrics(self) -> Metrics:
        cfg, count = self.loaded.cfg, len(self.references)
        return Metrics(cfg, self.options, self.detokenizer, references=count)

    def _survey(self) -> None:
        """Count the lines, so that a bad one ends the run before the model is even loaded."""
        self.size = 0
        for number, line, _ in self._reread():
            self.size = number
            if self.reads_json:
                parse_record(line, place(self.path, number))

    def _reread(self) -> Iterator[Line]:
        lines = numbered_lines(self.path)
        if self.references.has_streams:
            return ((number, line, ()) for number, line in lines)
        return self.references.beside(lines, self.path)

    def _refuse_long_lines(self) -> None:
        """Refuse a line that is too long before any is decoded.

        Later, the remedy would be a changed flag, which `--resume` refuses.
        """
        longest_target = self.longest_target if self.options.score_reference else sys.maxsize
        suspects = (  # a token takes at least a byte
            (number, line, references)
            for number, line, references in share_of(self._reread(), self.shard)
            if len(line.encode()) >= self.longest_source
            or (references and len(references[0].encode()) >= longest_target)
        )
        for item in items_of(suspects, self.path):
            self.prepare(item)

    def _lines(self) -> Iterator[tuple[int, str]]:
        number, assumes_text = 0, self.options.input_format == "auto" and not self.reads_json
        for number, line in numbered_lines(self.path, self.keeps_going):
            if number == 1 and assumes_text and line.startswith('{"'):
                warn(f"{self.name} is read as text: for JSON Lines, pass --input-format jsonl")
            if "\r" in line:
                warn(f"{self.name} has a CR inside a line, which does not end it: only LF does")
            yield number, line
        self.size = number
        if not number:
            warn(f"{self.name} is empty")


class TypedLines(Source):
    """The lines of fairseq-interactive, which are answered a buffer at a time."""

    may_block = True

    def __init__(self, decoder: Decoder, subwords: Subwords, shard: Shard):
        super().__init__(decoder, subwords, shard)
        self.path = self.loaded.cfg.interactive.input
        self.keeps_going, self.limits = is_stream(self.path), self.limits._replace(multiple=1)

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        lines = ((*line, ()) for line in numbered_lines(self.path, self.keeps_going))
        return windows_of(items_of(lines, self.path), self.loaded.cfg.interactive.buffer_size)


class TypedText(TypedLines, TextSource):
    """Typed lines of text. Under `--prefix-size`, the start of a line's output follows a tab."""

    def __init__(self, decoder: Decoder, subwords: Subwords, shard: Shard):
        super().__init__(decoder, subwords, shard)
        # To a language model, a blank line is a prompt like any other.
        self.decodes_blank_lines = not any(hasattr(each, "encoder") for each in self.loaded.models)

    def prepare(self, item: Item) -> None:
        if self.options.prefix_size:
            item.text, tab, prefix = (item.text or "").strip().partition("\t")
            item.reference_tokens = self.encoder.target(prefix)[: self.options.prefix_size]
            item.group = bool(tab)  # a task may supply its own prefix to lines that have none
            if not tab:
                warn("--prefix-size: no effect on a line without a tab and a target after it")
        super().prepare(item)

    def with_targets(self, batch: Batch) -> Batch:
        if not batch.items[0].group:
            return batch
        # The multilingual task forces its tag itself, but only when it is given no prefix.
        rows = [self.frame.before + (item.reference_tokens or []) for item in batch.items]
        return batch._replace(prefix=collating.padded(rows, self.detokenizer.pad))


class TypedForTask(TypedLines):
    """Lines that the task reads in its own way, such as the paths of audio files."""

    @staticmethod
    def suits(task: Any) -> bool:
        usual = FairseqTask.get_interactive_tokens_and_lengths
        return type(task).get_interactive_tokens_and_lengths is not usual

    def prepare(self, item: Item) -> None:
        read, encode = (
            self.loaded.task.get_interactive_tokens_and_lengths,
            self.detokenizer.subwords,
        )
        if line := (item.text or "").strip():
            with as_usage_error(item.name):
                (item.inputs,), (item.size,) = read([line], encode.encode)

    def collate(self, items: list[Item]) -> Batch:
        inputs, sizes = [item.inputs for item in items], [int(item.size) for item in items]
        sample = collating.collate_by_task(self.loaded.task, inputs, sizes)
        items = [items[row] for row in sample["id"].tolist()]
        net_input = {key: sample["net_input"][key] for key in ("src_tokens", "src_lengths")}
        numbers = torch.tensor([item.number for item in items])
        return Batch.of(items, {"id": numbers, "net_input": net_input})


class TextList(TextSource):
    """Items that a Python caller holds. Each call takes a copy, so that threads can share it."""

    items: Iterable[Item] = ()

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        return windows_of(self.items, self.options.window_lines)


def items_of(lines: Iterable[Line], path: str) -> Iterator[Item]:
    name = place(path, 0).removesuffix("0")
    for number, line, references in lines:
        item = Item(number - 1, f"{name}{number}", {}, line, references)
        if type(line) is BadLine:
            item.text, item.error = None, str(line)
        yield item
