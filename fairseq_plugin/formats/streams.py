"""Names that stand for a pipe or a device."""

import os

STANDARD_OUTPUT = ("-", "/dev/stdout")


def is_stream(path: str | None) -> bool:
    """Whether it is a pipe or a device, which cannot be read twice, or be replaced."""
    if path is None or path == "-" or path.startswith(("/dev/std", "/dev/fd/")):
        return path is not None
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
