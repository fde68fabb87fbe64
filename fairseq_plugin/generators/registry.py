"""The generators that `--generator` can name, and how `auto` chooses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fairseq_plugin.engine.engine import Engine
from fairseq_plugin.engine.fast.model import Ownership
from fairseq_plugin.engine.submission import Limits
from fairseq_plugin.errors import UnsupportedError, UsageError
from fairseq_plugin.notices import notice
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.text.subwords import Subwords


@dataclass(frozen=True)
class Context:
    """What the commands and `load` tell a generator. The defaults suit any other caller."""

    nbest: int | None = None  # how many hypotheses will be read, if not all
    wants_attention: bool = True
    seed: int | None = None  # of sampling; without one, each call draws its own from torch
    subwords: Subwords = field(default_factory=Subwords)  # how phrases become tokens
    owns_models: bool = False  # whether nobody will change the models or the generator
    frees_models: bool = False  # whether nobody will run the models either
    allows_rounding: bool = False  # whether --fp16 or --bf16 was given for models kept in fp32
    limits: Limits = field(default_factory=Limits)
    engine: Engine | None = None  # where searches run, if the caller has an engine of its own

    @property
    def ownership(self) -> Ownership:
        return "taken" if self.frees_models else "owned" if self.owns_models else "shared"


@dataclass(frozen=True)
class GeneratorRequest:
    task: Any
    models: Sequence[Any]  # without the reranker
    options: GenerationOptions
    build_stock: Callable[..., Any]  # the task's own generator; keywords override options
    context: Context = field(default_factory=Context)


Factory = Callable[[GeneratorRequest], Any]

_factories: dict[str, Factory] = {}
_automatic: list[str] = []
# Each generator and logits processor, so that a caller can tell that its own are out of date.
registered: list[str] = []


def register_generator(name: str, *, auto: bool = False) -> Callable[[Factory], Factory]:
    """Offer `factory(request)` as `--generator NAME`.

    With `auto`, `--generator auto` tries it before those registered earlier, and moves on if it
    raises `UnsupportedError`.
    """

    def register(factory: Factory) -> Factory:
        if name == "auto" or name in _factories:
            raise ValueError(f"there is a generator called {name} already")
        _factories[name] = factory
        registered.append(name)
        if auto:
            _automatic.insert(0, name)
        return factory

    return register


def check_name(name: str) -> None:
    if name != "auto" and name not in _factories:
        raise UsageError(f"--generator {name} is not one of {', '.join(['auto', *_factories])}")


def build(request: GeneratorRequest) -> tuple[str, Any]:
    """Return the chosen generator's name, and the generator."""
    name = request.options.generator
    check_name(name)
    if name != "auto":
        return name, _factories[name](request)
    refusals = []
    for name in _automatic:
        try:
            return name, _factories[name](request)
        except UnsupportedError as refusal:
            refusals.append(str(refusal))
    reason = refusals[-1]  # the beam search's, which is the generator of last resort
    try:
        generator = _factories["stock"](request)
    except UnsupportedError as refusal:
        raise UsageError(f"{reason}, and {refusal}") from None
    notice(f"using fairseq's own generator: {reason}")
    return "stock", generator
