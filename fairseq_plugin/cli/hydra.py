"""`fairseq-hydra-generate`: the same driver, configured by Hydra's keys."""

import inspect
import os
import sys
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import hydra
import omegaconf
from fairseq import utils
from fairseq.dataclass.configs import FairseqConfig
from fairseq.dataclass.initialize import hydra_init
from fairseq.scoring.bleu import SacrebleuConfig
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.utils import get_original_cwd
from omegaconf import MISSING, OmegaConf

from fairseq_plugin import hooks
from fairseq_plugin.cli import own_config, sweep
from fairseq_plugin.errors import UsageError, error_line
from fairseq_plugin.formats.atomic import NamedPaths
from fairseq_plugin.formats.configs import ConfigLoader
from fairseq_plugin.hooks import commands
from fairseq_plugin.loading import speech_choice
from fairseq_plugin.notices import notice
from fairseq_plugin.options import STOCK_LIMIT, names_stock_limit
from fairseq_plugin.options.fields import flag
from fairseq_plugin.pipeline.job import Job
from fairseq_plugin.speech import task as speech_task

CONFIGS = "../../fairseq_plugin_data/configs"  # Hydra reads this as a path among packages


@dataclass
class SacrebleuByLanguage(SacrebleuConfig):
    sacrebleu_tokenizer: Any = None  # the target language's, unless one is given


def main() -> None:
    hooks.install()
    commands.prepare_process()
    try:
        sys.argv[1:], files = own_config.read(sys.argv[1:])
    except UsageError as error:
        sys.exit(error_line(error))
    # Hydra fixes the schema before it reads any key, so tasks must be registered by then.
    for word in sys.argv:
        if word.startswith("common.user_dir="):
            utils.import_user_module(Namespace(user_dir=word.partition("=")[2].strip("'")))
    _choose_task(sys.argv)
    # The dataclass's default is the number of GPUs, which would decode only one share of the data.
    FairseqConfig.distributed_training.distributed_world_size = 1
    hydra_init()
    ConfigStore.instance().store("sacrebleu", SacrebleuByLanguage("sacrebleu"), "scoring")
    # Hydra reads the files of a user's own groups through this.
    omegaconf._utils.get_yaml_loader = lambda: ConfigLoader
    configs = [("the config", str(path.absolute())) for path in files]
    is_recent = "version_base" in inspect.signature(hydra.main).parameters
    version = {"version_base": None} if is_recent else {}
    runs = sweep.collect_runs()
    hydra.main(CONFIGS, "generate", **version)(lambda cfg: _run(cfg, configs))()
    if runs and os.environ.get("RANK", "0") == "0":
        print(sweep.table([(list(run.overrides), run.return_value) for run in runs]))
    if failed := sum("error" in run.return_value for run in runs):
        sys.exit(f"error: {failed} of {len(runs)} runs failed")


def _choose_task(words: list[str]) -> None:
    """Add the task of a speech checkpoint to the overrides, unless they name one."""
    names = [word.partition("=")[0] for word in words]
    keys = {word.partition("=")[0]: word.partition("=")[2].strip("'") for word in words}
    task_words = [flag(key.removeprefix("task.")) for key in keys if key.startswith("task.")]
    if "task" not in keys and "task.data" in keys:
        task_words.append(keys["task.data"])
        if speech_choice.is_speech_run(keys.get("common_eval.path"), "{}", task_words):
            words.insert(names.index("task.data"), f"task={speech_task.NAME}")


def _run(cfg: Any, configs: NamedPaths) -> sweep.Report:
    hooks.install()  # a launcher may start this in a new process
    os.chdir(get_original_cwd())  # Hydra 1.0 moves each run of a sweep to a folder of its own
    job = HydraConfig.get().job
    given = {word.lstrip("+").partition("=")[0] for word in HydraConfig.get().overrides.task}
    named = [name for name in STOCK_LIMIT if f"generation.{name}" in given]
    if names_stock_limit(cfg.generation, named):
        cfg.generation.length_limit = "fixed"
    in_sweep = not OmegaConf.is_missing(job, "num")
    try:
        if in_sweep:
            notice.cache_clear()  # each run says what it decodes with, and what it warns of
            sweep.number_outputs(cfg, int(job.num))
        return run_job(cfg, configs)
    except UsageError as error:
        if not in_sweep or "TORCHELASTIC_RUN_ID" in os.environ:  # ranks must stay in step
            sys.exit(error_line(error))
        print(error_line(error), file=sys.stderr)
        return {"error": error_line(error).removeprefix("error: ")}  # and the sweep goes on


def run_job(cfg: Any, configs: NamedPaths = ()) -> sweep.Report:
    cfg.model = None  # the checkpoint describes it
    task: Any = OmegaConf.to_container(cfg.task)
    if task.get("data", "not needed") in (None, MISSING):
        if not os.path.isdir(cfg.common_eval.path or ""):
            raise UsageError("task.data is required, unless common_eval.path is a model's folder")
        cfg.task.data = cfg.common_eval.path
    cfg = OmegaConf.create(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))
    OmegaConf.set_struct(cfg, True)
    utils.import_user_module(cfg.common)
    job = Job(cfg, configs)
    job.run()
    return job.report() | {"output": cfg.generation.output_file}
