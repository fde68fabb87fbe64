"""Faster decoding for fairseq. docs/api.md lists what is public.

Every Python process in the environment imports this file at start-up, so it imports nothing.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fairseq_plugin.api import Hypothesis, Model, Result, Transcript, Word
    from fairseq_plugin.errors import UnsupportedError, UsageError
    from fairseq_plugin.generators.processors import register_logits_processor
    from fairseq_plugin.generators.registry import GeneratorRequest, register_generator

__all__ = [
    "GeneratorRequest",
    "Hypothesis",
    "Model",
    "Result",
    "Transcript",
    "UnsupportedError",
    "UsageError",
    "Word",
    "enable",
    "load",
    "register_generator",
    "register_logits_processor",
]


def enable() -> None:
    """Add the plugin's flags and generators to fairseq. Call it before a task is set up."""
    from fairseq_plugin import compat

    if compat.is_off():
        return
    compat.install()  # before anything imports fairseq

    from fairseq_plugin import hooks

    hooks.install()


def load(path: object, data: object = None, **options: object) -> "Model":
    """Load a checkpoint, or a list of them as an ensemble, to translate and score with.

    `data` is the folder of dictionaries, by default the checkpoint's. `options` are the flags of
    fairseq-generate, such as `beam=4` or `remove_bpe=True`.
    """
    from fairseq_plugin import compat
    from fairseq_plugin.notices import quietly

    compat.require_on()
    with quietly():
        enable()

        from fairseq_plugin.api import Model

        return Model.load(path, data, options)


def __getattr__(name: str) -> object:
    if name in ("UnsupportedError", "UsageError"):
        from fairseq_plugin import errors

        return getattr(errors, name)
    if name in ("Hypothesis", "Model", "Result", "Transcript", "Word"):
        from fairseq_plugin import api

        return getattr(api, name)
    if name in ("GeneratorRequest", "register_generator", "register_logits_processor"):
        from fairseq_plugin.notices import quietly

        with quietly():
            from fairseq_plugin.generators import processors, registry

        return getattr(processors if name == "register_logits_processor" else registry, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
