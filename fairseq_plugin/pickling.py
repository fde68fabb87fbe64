"""Pickles a model with its weights, dictionaries and subword model.

The other process may not have imported fairseq yet, so importing this file must not.
"""

import io
import os
import pickle
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import cloudpickle

import fairseq_plugin
from fairseq_plugin.notices import quietly


def reduce(parts: object, user_dir: str | None) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    # fairseq's models hold closures, which the standard library cannot pickle.
    _Pickler(file := io.BytesIO()).dump(parts)
    return restore, (file.getvalue(), user_dir and os.path.abspath(user_dir))


def restore(pickled: bytes, user_dir: str | None) -> Any:
    with quietly():
        fairseq_plugin.enable()
        from fairseq import utils

        from fairseq_plugin.api import Model

        if user_dir and os.path.isdir(user_dir):
            utils.import_user_module(Namespace(user_dir=user_dir))
        return Model(pickle.loads(pickled))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A task's state looks for every attribute among its own, so an empty one cannot be filled.
        if type(value).__name__ == "StatefulContainer":
            return type(value), (), vars(value)
        return super().reducer_override(value)
