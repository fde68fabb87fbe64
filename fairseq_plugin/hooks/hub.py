"""Makes fairseq's hub read a line as the commands do, and take `constraints` and `avoid`."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from fairseq.hub_utils import GeneratorHubInterface

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.records import Record
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.job import JobOptions
from fairseq_plugin.text.lines import LineEncoder, split_phrases
from fairseq_plugin.text.subwords import Subwords

ORDERS = ("ordered", "unordered")  # as `constraints`, these name fairseq's search and no phrase
# These are generation options, but only the commands or the loading of a model apply them.
UNHEEDED = {
    *("nbest", "prefix_size", "replace_unk", "sacrebleu", "wspecifier"),
    *("retain_dropout", "retain_dropout_modules", *JobOptions.__dataclass_fields__),
}
HEEDED = {
    *GenerationOptions.__dataclass_fields__.keys() - UNHEEDED,
    *inspect.signature(GeneratorHubInterface.generate).parameters,
}


@dataclasses.dataclass
class _Call:
    """A call of `sample`. The hub's own code lies between it and the generator."""

    records: Sequence[Record]  # for each of the sentences that are being put into batches
    subwords: Subwords
    stripped: set[int] = dataclasses.field(default_factory=set)  # such as language tags


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def install() -> None:
    hub = GeneratorHubInterface
    hub.sample = _sample
    hub.generate = functools.partialmethod(_generate, hub.generate)
    hub._build_batches = functools.partialmethod(_build_batches, hub._build_batches)


def note_generator(generator: Any) -> None:
    """Show the current call of `sample`, if there is one, the generator that it will use."""
    if (call := _call.get()) is None:
        return
    if any(call.records) and not isinstance(generator, BeamGenerator):
        raise UsageError("phrases to require or to avoid need the plugin's beam search")
    call.stripped |= getattr(generator, "symbols_to_strip_from_output", None) or set()


def _sample(hub: Any, sentences: Any, beam: int = 1, verbose: bool = False, **keywords: Any) -> Any:
    if isinstance(sentences, str):
        return hub.sample([sentences], beam=beam, verbose=verbose, **keywords)[0]
    lines, records = _with_phrases(list(sentences), keywords)
    subwords = Subwords(hub.tokenizer, hub.tokenizer, hub.bpe)
    if any(records):
        subwords = subwords.with_target_rules(hub.cfg, hub.task)
    # A subclass, such as BART's, adds its own symbols, and a language model's prompt may hold any.
    if _has_own_encoding(hub) or not all(hasattr(model, "encoder") for model in hub.models):
        sources = dict(enumerate(map(hub.encode, lines)))
        call = _Call(records, subwords)
    else:
        encoder = LineEncoder(hub.task, subwords)
        start = [hub.src_dict.bos()] * bool(getattr(hub.cfg.task, "prepend_bos", False))
        sources = {
            number: torch.tensor([*start, *tokens, hub.src_dict.eos()])
            for number, line in enumerate(lines)
            if (tokens := encoder.source(line.strip())[1])
        }
        call = _Call([encoder.with_phrases_spelt(records[each]) for each in sources], subwords)
    previous = _call.set(call)
    try:
        results = hub.generate([*sources.values()], beam, verbose, **keywords) if sources else []
    finally:
        _call.reset(previous)
    stripped = torch.tensor([*call.stripped - {hub.tgt_dict.eos()}], dtype=torch.long)
    best = (hypotheses[0]["tokens"].cpu() for hypotheses in results)
    texts = [hub.decode(tokens[~torch.isin(tokens, stripped)]) for tokens in best]
    if len(texts) < len(sources):  # `skip_invalid_size_inputs` does not say which it left out
        return texts
    by_number = dict(zip(sources, texts, strict=True))
    return [by_number.get(number, "") for number in range(len(lines))]


def _has_own_encoding(hub: Any) -> bool:
    steps = ("encode", "tokenize", "apply_bpe", "binarize")
    usual = (vars(GeneratorHubInterface)[name] for name in steps)
    return [getattr(getattr(hub, name), "__func__", None) for name in steps] != [*usual]


def _with_phrases(lines: list[str], keywords: dict[str, Any]) -> tuple[list[str], list[Record]]:
    """Take the phrases out of the keywords and the lines, and return a record for each line."""
    records: list[Record] = [{} for _ in lines]
    given = {"avoid": keywords.pop("avoid", None)}
    if str(keywords.get("constraints")) not in ORDERS:
        given["constraints"] = keywords.pop("constraints", None)
    elif any("\t" in line for line in lines):
        lines, given["constraints"] = map(list, zip(*map(split_phrases, lines), strict=True))
    for key, phrases in given.items():
        for record, own in zip(records, _by_sentence(key, phrases, len(lines)), strict=True):
            if own:
                record[key] = list(own) if isinstance(own, tuple) else own
    return lines, records


def _by_sentence(key: str, phrases: Any, count: int) -> Sequence[Any]:
    """Return each sentence's phrases.

    A list of lists has one for each sentence. A phrase, or a list of them, is for all.
    """
    if not isinstance(phrases, list | tuple | str | None):
        raise UsageError(f"{key} must be a phrase or a list, not a {type(phrases).__name__}")
    if not phrases or all(isinstance(each, str) for each in phrases):
        return [phrases] * count
    if len(phrases) != count:
        raise UsageError(f"{key} has {len(phrases)} list(s) of phrases for {count} sentence(s)")
    return phrases


def _generate(hub: Any, generate: Any, *arguments: Any, **keywords: Any) -> Any:
    if "avoid" in keywords or isinstance(keywords.get("constraints"), list | tuple):
        raise UsageError("phrases are text, so they go to the hub's translate() or sample()")
    # Someone else's task may read any keyword.
    if type(hub.task).__module__.startswith(("fairseq.", "fairseq_plugin.")):
        for name in keywords.keys() - HEEDED:
            warn(f"{name}: no effect in the hub")
    return generate(hub, *arguments, **keywords)


def _build_batches(hub: Any, build: Any, *arguments: Any, **keywords: Any) -> Any:
    batches, call = build(hub, *arguments, **keywords), _call.get()
    return _with_records(batches, call) if call and any(call.records) else batches


def _with_records(batches: Any, call: _Call) -> Iterator[dict[str, Any]]:
    records = call.records
    for batch in batches:
        # BART's hub batches each batch again, and numbers its rows anew.
        call.records = [records[number] for number in batch["id"].tolist()]
        yield batch | {"records": call.records, "subwords": call.subwords}
    call.records = records
