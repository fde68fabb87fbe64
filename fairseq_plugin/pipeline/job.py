"""One run of fairseq-generate: from its config to its files, its scores and its report."""

import contextlib
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats import shards
from fairseq_plugin.formats.atomic import NamedPaths, open_output, refuse_to_overwrite
from fairseq_plugin.formats.journal import Counts
from fairseq_plugin.formats.lines import open_input
from fairseq_plugin.formats.settings import RECORDINGS, Settings
from fairseq_plugin.formats.streams import is_stream
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.pipeline import checks, choice, resume, settings
from fairseq_plugin.pipeline.log import LogFile, log_path, open_log
from fairseq_plugin.pipeline.metrics import ADDED, scoring_name
from fairseq_plugin.pipeline.progress import Progress, ShownProgress
from fairseq_plugin.pipeline.run import run, summarise
from fairseq_plugin.pipeline.sharding import join_ranks, shard_of
from fairseq_plugin.pipeline.writers.log_lines import LogWriter, write_log
from fairseq_plugin.pipeline.writers.scores import ScoreWriter

REPORT_VERSION = 1


class Job:
    def __init__(self, cfg: Any, configs: NamedPaths = ()):
        """`configs` are the files that `cfg` was read from, which no output may replace."""
        self.configs = list(configs)
        self.ranks = join_ranks(cfg)
        self.kind = choice.source_kind(cfg, GenerationOptions.read(cfg.generation), self.ranks)
        self.kind.complete_flags(cfg)
        self.cfg, self.options = cfg, GenerationOptions.read(cfg.generation)
        self.writers = choice.file_writers(cfg, self.options, self.kind)
        self.totals = Counts()

    def run(self) -> None:
        cfg, options, is_first = self.cfg, self.options, self.ranks.rank == 0
        with contextlib.ExitStack() as stack:
            for writer in self.writers:
                stack.enter_context(writer.reserve())
            if not is_first:
                logging.disable(logging.INFO)
            refuse_to_overwrite(self._written(), [*self.configs, *settings.input_files(cfg)])
            log = stack.enter_context(open_log(log_path(cfg) if is_first else None))
            self.kind.check_flags(cfg, options)
            checks.check_job(cfg, options, self.ranks, self.kind.is_ordered)
            self.shard = shard_of(cfg)
            if is_first and (output := self._output()):
                resume.check_side_files(output, self.shard)
            self.source = choice.open_source(self.kind, cfg, self.shard)
            refuse_to_overwrite(self._written(), self._read())
            self.metrics = choice.metrics_of(self.source)
            self.writers.append(ScoreWriter(options, self.metrics))
            if checks.prints_fairseqs_lines(cfg, options):
                self.writers.append(LogWriter(options, log))
            gc.freeze()  # or each window's objects set off a search of all of torch's for cycles
            stack.callback(gc.unfreeze)
            begin = log.begin if isinstance(log, LogFile) else lambda: None
            self._decode(begin)
            if is_first:
                begin()
                self._finish(log)
        summarise(self.totals, self.source.unit)

    def report(self) -> dict[str, Any]:
        totals = self.totals
        return {
            "version": REPORT_VERSION,
            "sentences": totals.sentences,
            "failed": totals.failed,
            "cut": totals.cut,
            "tokens": totals.tokens,
            "seconds": totals.seconds,
            "sentences_per_second": totals.sentences / totals.seconds if totals.seconds else 0,
            **({"audio_seconds": totals.audio_seconds} if totals.audio_seconds else {}),
            "scores": self.metrics.as_json(),
        }

    def _decode(self, begin: Callable[[], None]) -> None:
        source, ranks, journalled = self.source, self.ranks, self._journalled()
        job = self._describe() if journalled or ranks.size > 1 else Settings({})
        others = ranks.gather(job)
        if changed := ranks.from_first(", ".join(filter(None, map(job.differences, others)))):
            raise UsageError(f"the ranks have different jobs: see {changed}")
        size = source.size and len(self.shard.positions(source.layout, source.size))
        writers, journal, progress = list(self.writers), None, Progress(begin)
        is_finished = False
        with _unwinding_when_killed(), contextlib.ExitStack() as saving:
            if ranks.rank == 0 and journalled:
                work = self._work(journalled, job, size)
                journal, is_finished = saving.enter_context(resume.open_journal(work))
                if is_finished:
                    notice(f"{journalled} was finished, and stays as it is: no edit is scored")
                    writers = list(map(resume.sparing_its_files, writers))
            with contextlib.ExitStack() as stack:
                for writer in writers if ranks.rank == 0 else ():
                    stack.enter_context(writer.open())
                if ranks.rank == 0 and source.is_ordered:
                    progress = ShownProgress(self.cfg, size, source.unit, begin)
                    stack.callback(progress.close)
                seed = (self.cfg.common.seed or 0) if source.is_ordered else None
                self.totals = run(source, writers, ranks, journal, progress, seed)
            if ranks.rank == 0 and (output := self._output()):
                self._label(output, job, is_finished)

    def _label(self, output: str, job: Settings, was_finished: bool) -> None:
        """Say which shard the output holds, so that no other shard replaces it."""
        if shards.has_label(output) and not was_finished:
            os.unlink(output + shards.SUFFIX)
        if self.shard.of > 1 and not shards.has_label(output):
            lines, essential = 0, job.essential()
            essential.values.pop(RECORDINGS, None)  # Each shard has its own.
            if self.options.writes_lines:
                with open_input(output) as file:
                    lines = sum(1 for _ in file)
            else:
                essential = essential.with_values({"--wspecifier": True})
            label = shards.Label(
                self.shard, self.source.layout, self.source.size or 0, lines, essential
            )
            shards.write_label(output, label)

    def _finish(self, log: TextIO) -> None:
        source, metrics, totals = self.source, self.metrics, self.totals
        source.log_speed(totals)
        if metrics.sentences:
            lines = metrics.lines(lambda text: source.score_line(totals, metrics.sentences, text))
            write_log(log, "".join(f"{line}\n" for line in lines))
        elif unused := self.options.changed(*ADDED):
            warn(f"{', '.join(unused)}: no effect without references")
        elif scoring_name(self.cfg) != "bleu":
            warn("--scoring: no effect without references")
        if self.options.report_file is not None:
            with open_output(self.options.report_file) as file:
                file.write(f"{json.dumps(self.report(), indent=1)}\n".encode())

    def _output(self) -> str | None:
        """Return the file of lines, or else the Kaldi table's, beside which our own files lie."""
        has_output = self.options.writes_lines or self.options.wspecifier is not None
        paths = [path for _, path in self.writers[0].files()] if has_output else []
        return paths[0] if paths and not is_stream(paths[0]) else None

    def _journalled(self) -> str | None:
        """Return the output, if it has a journal. Large frame scores get one only on request."""
        options = self.options
        if output := self._output():
            is_wanted = options.resume or options.generator != "logprobs"
            return output if is_wanted or resume.journal_path(output).exists() else None
        if options.resume and options.output_file not in (None, "-"):
            raise UsageError(f"--resume needs a file, and {options.output_file} is a stream")
        if options.resume:
            raise UsageError("--resume needs --output-file")
        return None

    def _work(self, output: str, job: Settings, items: int | None) -> resume.Work:
        this_run: dict[str, object] = {
            "--num-shards": self.shard.of,
            "--shard-id": self.shard.number,
        }
        # The journal holds only what these writers rendered, wherever their files now go.
        for name in self.options.changed("lattice_file", "plot_attention", "wspecifier"):
            this_run[name] = True
        if self.options.wspecifier:
            this_run["--wspecifier"] = self.options.wspecifier.partition(":")[0]
        essential = job.with_values(this_run).essential()
        return resume.Work(
            output, essential, items, settings.piped_flag(self.cfg), self.options.resume
        )

    def _describe(self) -> Settings:
        with as_usage_error("cannot read a file of this job"):
            return settings.describe(self.cfg).with_values(self.source.settings())

    def _written(self) -> list[tuple[str, str]]:
        files = [file for writer in self.writers for file in writer.files()]
        if journalled := self._journalled():
            files.append(("the journal of --resume", str(resume.journal_path(journalled))))
        if (output := self._output()) and self.cfg.dataset.num_shards > 1:
            files.append(("the shard's label", output + shards.SUFFIX))
        others = [
            ("--report-file", self.options.report_file),
            ("--results-path", log_path(self.cfg)),
        ]
        return files + [(flag, path) for flag, path in others if path is not None]

    def _read(self) -> Iterator[tuple[str, str]]:
        """Yield the inputs again, now that the checkpoint and the data have named more of them."""
        yield from settings.input_files(self.cfg)
        yield from (("the data's", path) for path in self.source.files())
        loaded = self.source.loaded
        if data_cfg := getattr(loaded.task, "data_cfg", None):  # as speech_to_text has
            names = {
                "config": getattr(self.cfg.task, "config_yaml", None),
                "dictionary": getattr(data_cfg, "vocab_filename", None),
                "others": getattr(data_cfg, "config", None),
            }
            yield from (
                ("the data's", path) for path in settings.named_files(names, self.cfg.task.data)
            )
        for path in settings.named_files(getattr(loaded.saved_cfg.model, "w2v_path", None)):
            yield "the pretrained model", path


@contextlib.contextmanager
def _unwinding_when_killed() -> Iterator[None]:
    """On SIGTERM, delete temporary files and stop a pipe's reader.

    A partial output then never looks complete.
    """
    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield
