"""The logits processors that `--logits-processors` can name."""

from collections.abc import Callable

from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators.registry import GeneratorRequest, registered
from fairseq_plugin.search.custom import Processor

Factory = Callable[[GeneratorRequest], Processor | None]

_factories: dict[str, Factory] = {}
_automatic: list[str] = []


def register_logits_processor(name: str, *, auto: bool = False) -> Callable[[Factory], Factory]:
    """Offer what `factory(request)` returns as `--logits-processors NAME`.

    With `auto`, the factory is asked for every search, and returns None to stay out of it.
    """

    def register(factory: Factory) -> Factory:
        if name in _factories:
            raise ValueError(f"there is a logits processor called {name} already")
        _factories[name] = factory
        registered.append(name)
        if auto:
            _automatic.append(name)
        return factory

    return register


def build_processors(request: GeneratorRequest) -> tuple[Processor, ...]:
    """Return the automatic ones in the order of registration, and then the named ones."""
    given = request.options.logits_processors or ()
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    for name in names:
        if name not in _factories:
            raise UsageError(f"--logits-processors {name} is not one of {', '.join(_factories)}")
    built = (_factories[name](request) for name in dict.fromkeys([*_automatic, *names]))
    return tuple(each for each in built if each is not None)
