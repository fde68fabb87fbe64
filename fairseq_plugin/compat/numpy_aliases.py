"""Language models, CRFs and span masking use `np.compat`, `np.float` and `np.int`, now gone."""

import warnings
from types import SimpleNamespace

import numpy as np


def apply() -> bool:
    aliases = {"float": float, "int": int, "compat": SimpleNamespace(long=int)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some releases warn when asked for one
        missing = {name: alias for name, alias in aliases.items() if not hasattr(np, name)}
    vars(np).update(missing)
    return bool(missing)
