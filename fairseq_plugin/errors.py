"""The errors that are meant for users."""


class UsageError(ValueError):
    """Bad input or flags. The commands print the message as one line, with no traceback."""


class UnsupportedError(UsageError):
    """A generator or engine cannot serve this model or these flags, so `auto` tries the next."""


def error_line(error: UsageError) -> str:
    return "error: " + " ".join(str(error).split())
