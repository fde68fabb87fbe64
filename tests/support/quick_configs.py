"""Speeds up omegaconf 2.0, in which the tests otherwise spend a fifth of their time.

At each read or write it asks whether a value is an interpolation, slowly. A plain value is answered
here, and omegaconf still judges every other. Commands in processes of their own are not changed.
"""

import omegaconf
from omegaconf import _utils


def install():
    if not omegaconf.__version__.startswith("2.0."):
        return
    slow_kind_of = _utils.get_value_kind

    def kind_of(value, return_match_list=False):
        plain = value._value() if isinstance(value, omegaconf.ValueNode) else value
        is_plain_text = type(plain) is str and "$" not in plain and plain != "???"
        if is_plain_text or plain is None or type(plain) in (bool, int, float):
            return (_utils.ValueKind.VALUE, None) if return_match_list else _utils.ValueKind.VALUE
        return slow_kind_of(value, return_match_list)

    for name in ("_utils", "base", "basecontainer", "dictconfig", "listconfig"):
        getattr(omegaconf, name).get_value_kind = kind_of
