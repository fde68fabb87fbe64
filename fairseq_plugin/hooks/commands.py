"""Puts our drivers behind fairseq's commands, whenever those are imported."""

import atexit
import functools
import gc
import importlib
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, TracebackType
from typing import Any

from fairseq import options as parsers
from fairseq import utils

from fairseq_plugin.errors import UsageError, as_usage_error, drop_unwritten_output, error_line
from fairseq_plugin.generators.scoring import build_lm_scorer
from fairseq_plugin.hooks.config import config_of, decodes
from fairseq_plugin.loading import checkpoints, folders, speech_choice
from fairseq_plugin.notices import ignore_fairseqs_warnings, warn
from fairseq_plugin.speech import task as speech_task

# A driver is imported when it is called, so that training never loads the pipeline.
DRIVERS = {
    "fairseq_cli.generate": "fairseq_plugin.cli.generate",
    "fairseq_cli.interactive": "fairseq_plugin.cli.interactive",
}
# This command keeps its own driver, and gets our scorer.
EVAL_LM = "fairseq_cli.eval_lm"
_half_imported: list[ModuleType] = []  # commands whose own imports enabled the plugin


def install() -> None:
    """Take over the commands that are imported now or later. It may be called many times."""
    _install_hooks()
    for key in [key for key in sys.modules if key.startswith(("fairseq_cli.", "__main__"))]:
        _take_over(sys.modules[key])


def as_config(given: Any) -> Any:
    """Return the config of a command that was given either one or its parsed flags."""
    if isinstance(given, Namespace):
        with as_usage_error("cannot read the flags"):
            given = config_of(given)
    utils.import_user_module(given.common)
    return given


@functools.cache
def _install_hooks() -> None:
    sys.meta_path.insert(0, _CommandFinder())
    parsers.parse_args_and_arch = functools.partial(_parse, parsers.parse_args_and_arch)


def _take_over(module: ModuleType) -> None:
    # Under `python -m`, only the spec has a module's own name. Under pdb there may be no spec.
    name = getattr(getattr(module, "__spec__", None), "name", "")
    if name.startswith("fairseq_cli."):
        prepare_process()
    if name in (*DRIVERS, EVAL_LM) and not hasattr(module, "cli_main"):
        _half_imported.append(module)  # it would define its own `main` over ours
        return
    if name in DRIVERS:
        vars(module)["main"] = functools.partial(_drive, DRIVERS[name])
    if name == EVAL_LM:
        vars(module)["SequenceScorer"] = build_lm_scorer
        vars(module).setdefault("_stock_main", module.main)
        vars(module)["main"] = functools.partial(_evaluate_lm, module.__name__)
    if name == "fairseq_cli.generate":  # for a script that took fairseq's `main` before `enable`
        vars(module)["_main"] = lambda cfg, _: _drive(DRIVERS[name], cfg)


def _drive(driver: str, cfg: Any) -> Any:
    return importlib.import_module(driver).main(cfg)


def _evaluate_lm(module_name: str, cfg: Any, **kwargs: Any) -> Any:
    """Run fairseq's own driver. Its module is named, so that a spawned process can find it too."""
    module, cfg = importlib.import_module(module_name), as_config(cfg)
    folders.open_path(cfg)
    try:
        return getattr(module, "_stock_main", module.main)(cfg, **kwargs)
    except Exception as error:
        path, _, names, _ = checkpoints.peek(cfg)
        checkpoints.forget_preview()
        if all(any(part in name for name in names) for part in ("encoder.", "decoder.embed")):
            advice = "score it with fairseq-generate --score-reference"
            raise UsageError(
                f"{path} has an encoder, so it is no language model: {advice}"
            ) from error
        raise


class _CommandFinder:
    """Takes a command over as soon as its module has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in (*DRIVERS, EVAL_LM) else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_take_over(module: ModuleType) -> None:
                execute(module)
                _take_over(module)

            spec.loader.exec_module = execute_and_take_over  # type: ignore[method-assign]
        return spec


@functools.cache
def prepare_process() -> None:
    """Change what only a command may change, since it has the process to itself."""
    gc.freeze()  # or each later collection walks all that torch and fairseq have imported
    atexit.register(gc.freeze)  # and so would the last ones, as Python exits
    ignore_fairseqs_warnings()
    sys.excepthook = functools.partial(_report_in_one_line, sys.excepthook)
    if sum(word.partition("=")[0] == "--user-dir" for word in sys.argv) > 1:
        warn("only the last --user-dir counts: call fairseq_plugin.enable() from your own instead")


def _parse(parse: Any, parser: ArgumentParser, *args: Any, **kwargs: Any) -> Any:
    for _ in range(len(_half_imported)):
        _take_over(_half_imported.pop(0))
    words = args[0] if args else kwargs.get("input_args")
    if decodes(parser):
        known, others = parser.parse_known_args(words)
        _choose_task(parser, known, others)
        # A path that does not exist may be a mistyped folder, which loading then names.
        may_be_folder = known.path and os.pathsep not in known.path
        if may_be_folder and not os.path.isfile(known.path) and len(args) < 4:
            own = kwargs.get("modify_parser")
            kwargs["modify_parser"] = functools.partial(_default_data, known.path, own)
    try:
        return parse(parser, *args, **kwargs)
    except ValueError as error:
        # fairseq takes --bf16 to mean a TPU, and words its complaint so.
        if "--fp16 and --tpu" in str(error):
            raise UsageError("--fp16 cannot be combined with --bf16 or --tpu") from error
        raise


def _choose_task(parser: ArgumentParser, known: Namespace, others: list[str]) -> None:
    """Let a speech checkpoint choose fairseq-generate's default task, whose flags come with it."""
    is_open = known.task == "translation" and parser.get_default("buffer_size") is None
    if is_open and speech_choice.is_speech_run(known.path, known.model_overrides, others):
        parser.set_defaults(task=speech_task.NAME)


def _default_data(folder: str, modify_parser: Any, parser: ArgumentParser) -> None:
    """Let a model's folder be the data folder too, which the task's flags would require."""
    if modify_parser:
        modify_parser(parser)
    for action in parser._actions:
        if action.dest == "data":
            action.required, action.default = False, folder


def _report_in_one_line(
    usual: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    is_expected = isinstance(error, UsageError | KeyboardInterrupt)
    if not is_expected or logging.getLogger().isEnabledFor(logging.DEBUG):
        usual(kind, error, trace)
    else:
        print(
            error_line(error) if isinstance(error, UsageError) else "interrupted", file=sys.stderr
        )
        drop_unwritten_output()
