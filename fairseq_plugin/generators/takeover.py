"""Whether our search can stand in for the generator that a task builds."""

from fairseq import search
from fairseq.sequence_generator import (
    EnsembleModel,
    EnsembleModelWithAlignment,
    SequenceGenerator,
    SequenceGeneratorWithAlignment,
)

from fairseq_plugin.engine import samples
from fairseq_plugin.errors import UnsupportedError
from fairseq_plugin.generators.registry import GeneratorRequest

# We apply these ourselves, since some tasks drop them, and fairseq refuses most pairs of them.
OWN_SEARCHES = {
    "sampling": False,
    "sampling_topk": -1,
    "sampling_topp": -1.0,
    "diverse_beam_groups": -1,
    "diversity_rate": -1.0,
    "match_source_len": False,
    "constraints": None,
}
KNOWN_SEARCHES = (
    search.BeamSearch,
    search.Sampling,
    search.DiverseBeamSearch,
    search.DiverseSiblingsSearch,
    search.PrefixConstrainedBeamSearch,
)


def replaceable_stock(request: GeneratorRequest, name: str) -> SequenceGenerator:
    """Return the task's own generator, if our search can do all that it would."""
    ours = f"--generator {name}"
    if any(map(samples.is_refined, request.models)):
        raise UnsupportedError(f"{ours} cannot run a non-autoregressive model")
    if request.options.score_reference:
        raise UnsupportedError(f"{ours} does not cover --score-reference")
    stock = request.build_stock(**OWN_SEARCHES)
    if type(stock) not in (SequenceGenerator, SequenceGeneratorWithAlignment):
        raise UnsupportedError(f"{ours} cannot replace the task's {type(stock).__name__}")
    if part := foreign_part(stock):
        raise UnsupportedError(f"{ours} does not cover {part}")
    return stock


def foreign_part(generator: SequenceGenerator) -> str | None:
    """Name any class of its own that a task or a script has put in the generator."""
    if type(generator.model) not in (EnsembleModel, EnsembleModelWithAlignment):
        return type(generator.model).__name__
    if type(generator.search) not in KNOWN_SEARCHES:
        return type(generator.search).__name__
    return None
