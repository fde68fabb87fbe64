"""A flag that lists words takes them bare, as in its own default: HuBERT's `--labels ltr`."""

from typing import Any

from fairseq.dataclass import utils


def apply() -> bool:
    as_python = utils.eval_str_list

    def eval_str_list(x: Any, x_type: Any = float) -> Any:
        if x_type is str and isinstance(x, str) and all(map(str.isidentifier, x.split(","))):
            return x.split(",")
        return as_python(x, x_type)

    utils.eval_str_list = eval_str_list
    return True
