"""`fairseq-hydra-generate`: the same driver, configured by Hydra's keys."""

import inspect
import os
import sys
from argparse import Namespace
from typing import Any

import hydra
from fairseq import utils
from fairseq.dataclass.configs import FairseqConfig
from fairseq.dataclass.initialize import hydra_init
from hydra.utils import get_original_cwd
from omegaconf import MISSING, OmegaConf

from fairseq_plugin import host
from fairseq_plugin.errors import UsageError, error_line
from fairseq_plugin.host import commands

CONFIGS = "../../fairseq_plugin_data/configs"  # Hydra reads this as a path among packages


def main() -> None:
    host.install()
    # Hydra fixes the schema before it reads any key, so tasks must be registered by then.
    for word in sys.argv:
        if word.startswith("common.user_dir="):
            utils.import_user_module(Namespace(user_dir=word.partition("=")[2]))
    # The dataclass's default is the number of GPUs, which would decode only one share of the data.
    FairseqConfig.distributed_training.distributed_world_size = 1
    hydra_init()
    is_recent = "version_base" in inspect.signature(hydra.main).parameters
    version = {"version_base": None} if is_recent else {}
    hydra.main(CONFIGS, "generate", **version)(_run)()


def _run(cfg: Any) -> None:
    os.chdir(get_original_cwd())  # Hydra 1.0 moves each run of a sweep to a folder of its own
    cfg.model = None  # the checkpoint describes it
    try:
        task: Any = OmegaConf.to_container(cfg.task)
        if task.get("data", "not needed") in (None, MISSING):
            raise UsageError("task.data is required: it names the data folder")
        cfg = OmegaConf.create(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))
        OmegaConf.set_struct(cfg, True)
        commands.run_generate(cfg)
    except UsageError as error:
        sys.exit(error_line(error))
