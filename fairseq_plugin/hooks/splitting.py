"""Halves a batch that has run out of memory."""

from typing import Any

import torch


def rows_of(value: Any, rows: slice, size: int) -> Any:
    """Take these rows of everything that has `size` of them. The padding stays as it is."""
    if isinstance(value, dict):
        part = {key: rows_of(each, rows, size) for key, each in value.items()}
        return part | {"nsentences": len(range(size)[rows])} if "nsentences" in part else part
    has_rows = isinstance(value, list) or (torch.is_tensor(value) and value.dim() > 0)
    return value[rows] if has_rows and len(value) == size else value
