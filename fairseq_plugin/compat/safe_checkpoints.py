"""torch 2.6 loads with `weights_only`, which refuses the plain records in a checkpoint."""

import argparse
import collections
import typing
from typing import Any

import numpy as np
import omegaconf
import torch
from fairseq.data import Dictionary
from fairseq.distributed.utils import _TensorPlaceholder
from fairseq.logging import meters


def apply() -> bool:
    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        return False  # this torch does not restrict what it loads
    torch.serialization.add_safe_globals([*_fairseq_records(), *_arrays(), *_configs()])
    return True


def _fairseq_records() -> list[Any]:
    kinds = [meters.AverageMeter, meters.StopwatchMeter, meters.TimeMeter]
    old_names = [(kind, f"fairseq.meters.{kind.__name__}") for kind in kinds]
    # The placeholder is in what the first worker sends to the others when training resumes.
    return [argparse.Namespace, Dictionary, _TensorPlaceholder, *kinds, *old_names]


def _arrays() -> list[Any]:
    builders = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    named_builders = [
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in builders
        for core in ("core", "_core")  # as numpy 1 and numpy 2 write them
    ]
    codes = "?SU" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
    return [np.ndarray, np.dtype, *named_builders, *{type(np.dtype(code)) for code in codes}]


def _configs() -> list[Any]:
    base, nodes = omegaconf.base, omegaconf.nodes
    containers = [omegaconf.DictConfig, omegaconf.ListConfig, base.ContainerMetadata, base.Metadata]
    values = [
        nodes.AnyNode,
        nodes.BooleanNode,
        nodes.FloatNode,
        nodes.IntegerNode,
        nodes.StringNode,
    ]
    # A config records the types of its keys and values.
    types = [(typing.Any, "typing.Any"), bool, dict, float, int, list, str]
    return [*containers, *values, *types, collections.defaultdict]
