"""hydra 1.0 prints a job's error with `etype=`, which Python 3.10 removed."""

import traceback

from hydra._internal import utils


def apply() -> bool:
    if ("etype", "value", "tb") not in utils.run_and_report.__code__.co_consts:
        return False
    vars(utils)["print_exception"] = lambda etype, value, tb: traceback.print_exception(
        etype, value, tb
    )
    return True
