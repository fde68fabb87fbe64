"""Text from `--input-file`, or from fairseq-interactive's input."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from fairseq.tasks import FairseqTask

from fairseq_plugin.engine import samples
from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats.lines import BadLine, numbered_lines, place
from fairseq_plugin.formats.records import parse_record
from fairseq_plugin.formats.shards import Shard
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline.inference import Inference
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.sharding import share_of, windows_of
from fairseq_plugin.pipeline.sources import Source, collating
from fairseq_plugin.pipeline.sources.encoding import TextSource
from fairseq_plugin.pipeline.sources.references import Line, References
from fairseq_plugin.text.guides import check_keys
from fairseq_plugin.text.lines import has_overlong_word
from fairseq_plugin.text.workers import Tokenizers


class TextFile(TextSource):
    """`--input-file`: plain lines or JSON Lines, and their references."""

    @staticmethod
    def check_flags(cfg: Any, options: GenerationOptions) -> None:
        if (
            flags := options.changed("score_reference", "prefix_size")
        ) and not options.reference_files:
            raise UsageError(f"{flags[0]} needs --reference-file")
        if cfg.dataset.gen_subset != "test":
            warn("--gen-subset: no effect with --input-file")
        if not is_stream(path := str(options.input_file)):
            for number, line, _ in _reread(path, References(options)):
                if options.reads_json:
                    record = parse_record(line, where := place(path, number))
                    with as_usage_error(where, usage_errors_too=True):
                        check_keys(record)

    def __init__(self, inference: Inference, shard: Shard):
        workers = inference.loaded.cfg.dataset.num_workers
        tokenizers = Tokenizers.of(inference.subwords, workers, inference.loaded.uses_cuda)
        self.reads_languages = inference.options.reads_json
        super().__init__(inference, shard, tokenizers)
        self.path, self.reads_json = str(self.options.input_file), self.options.reads_json
        self.name = "standard input" if self.path == "-" else self.path
        self.references = References(self.options)
        self.reference_count = len(self.references)
        self.keeps_going = is_stream(self.path)
        self.windows_ahead = 0 if self.keeps_going or self.references.has_streams else 1
        if not self.keeps_going:
            self._survey()

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        lines = share_of(self.references.beside(self._lines(), self.path), self.shard)
        return windows_of(items_of(lines, self.path), self.options.window_lines * ranks)

    def submissions(self, window: list[Item]) -> Iterator[Submission[Item]]:
        return super().submissions([*map(self._parsed, window)] if self.reads_json else window)

    def _parsed(self, item: Item) -> Item:
        try:
            item.record = parse_record(item.text or "", item.name)
        except UsageError as error:
            self.reject(item, error)
        return item

    def _survey(self) -> None:
        """Count the lines, and refuse one that is too long before any is decoded."""
        self.size, own = 0, self.shard.positions(self.layout, sys.maxsize)
        longest_source, longest_target = self.longest_source, self.longest_target
        if self.skips or self.truncates:
            longest_source = longest_target = sys.maxsize
        for number, line, references in _reread(self.path, self.references):
            self.size = number
            # A token takes at least a byte.
            is_suspect = len(line.encode()) >= longest_source or (
                self.options.score_reference
                and any(len(each.encode()) >= longest_target for each in references)
            )
            if (is_suspect or has_overlong_word(line)) and number - 1 in own:
                (item,) = items_of([(number, line, references)], self.path)
                self.prepare(self._parsed(item) if self.reads_json else item)

    def _lines(self) -> Iterator[tuple[int, str]]:
        number, assumes_text = 0, self.options.input_format == "auto" and not self.reads_json
        for number, line in numbered_lines(self.path, self.keeps_going):
            if number == 1 and assumes_text and line.startswith('{"') and '"text"' in line:
                advice = "pass --input-format jsonl, or text to translate it as it is"
                raise UsageError(f"{self.name} looks like JSON Lines: {advice}")
            if "\r" in line:
                warn(f"{self.name} has a CR inside a line, which does not end it: only LF does")
            yield number, line
        self.size = number
        if not number:
            warn(f"{self.name} is empty")


class TypedLines(Source):
    """The lines of fairseq-interactive, which are answered a buffer at a time."""

    windows_ahead = 0
    reads_languages = False

    def __init__(self, inference: Inference):
        super().__init__(inference)
        self.path = self.loaded.cfg.interactive.input
        self.keeps_going, self.size_multiple = is_stream(self.path), 1

    def windows(self, ranks: int) -> Iterator[list[Item]]:
        lines = ((*line, ()) for line in numbered_lines(self.path, self.keeps_going))
        return windows_of(items_of(lines, self.path), self.loaded.cfg.interactive.buffer_size)


class TypedText(TypedLines, TextSource):
    """Typed lines of text. Under `--prefix-size`, the start of a line's output follows a tab."""

    def __init__(self, inference: Inference):
        super().__init__(inference)
        # To a language model, a blank line is a prompt like any other.
        self.decodes_blank_lines = not any(hasattr(each, "encoder") for each in self.loaded.models)

    def prepare(self, item: Item) -> None:
        if self.options.prefix_size:
            item.text, tab, prefix = (item.text or "").strip().partition("\t")
            item.reference_tokens = self.encoder.target(prefix)[: self.options.prefix_size]
            item.group = bool(tab)  # a task may supply its own prefix to lines that have none
            if tab:  # The multilingual task forces its tag only when it is given no prefix.
                item.prefix = (*self.frame.before_target, *item.reference_tokens)
            else:
                warn("--prefix-size: no effect on a line without a tab and a target after it")
        super().prepare(item)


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

    def collate(self, items: list[Item]) -> Submission[Item]:
        inputs, sizes = [item.inputs for item in items], [int(item.size) for item in items]
        sample = collating.collate_by_task(self.loaded.task, inputs, sizes)
        items = [items[row] for row in sample["id"].tolist()]
        net_input = {key: sample["net_input"][key] for key in ("src_tokens", "src_lengths")}
        numbers = torch.tensor([item.number for item in items])
        if (tokens := samples.host_tokens(net_input)) is not None:
            for item, source in zip(items, tokens.tolist(), strict=True):
                item.source = source
        return Submission(items, {"id": numbers, "net_input": net_input})


def _reread(path: str, references: References) -> Iterator[Line]:
    """Read a file for checking. References that are a pipe are left for the run itself."""
    lines = numbered_lines(path)
    if references.has_streams:
        return ((number, line, ()) for number, line in lines)
    return references.beside(lines, path)


def items_of(lines: Iterable[Line], path: str) -> Iterator[Item]:
    name = place(path, 0).removesuffix("0")
    for number, line, references in lines:
        item = Item(number - 1, f"{name}{number}", {}, text=line, references=references)
        if type(line) is BadLine:
            item.text, item.error = None, str(line)
        yield item
