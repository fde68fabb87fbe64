"""Faster decoding for fairseq.

Every Python process in the environment imports this file at start-up, so it imports nothing.
"""


def enable() -> None:
    """Add the plugin's flags and generators to fairseq. Call it before a task is set up."""
    from fairseq_plugin import compat

    compat.install()  # before anything imports fairseq

    from fairseq_plugin import host

    host.install()
