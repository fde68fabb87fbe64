"""Every hook into fairseq: its commands, hub, flags, tasks and dictionaries."""

import functools


@functools.cache
def install() -> None:
    # Importing these registers their architectures and tasks.
    from fairseq_plugin import models  # noqa: F401
    from fairseq_plugin.hooks import commands, config, dictionaries, flags, hub, tasks
    from fairseq_plugin.speech import task  # noqa: F401

    for hook in (commands, config, dictionaries, flags, hub, tasks):
        hook.install()
