"""Makes fairseq's hub read a line as the commands do, and give each sentence its own arguments.

The hub sorts its sentences into batches, and BART's does so twice, but both hand every batch the
whole call's arguments.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from fairseq.hub_utils import GeneratorHubInterface
from fairseq.models.bart import BARTHubInterface

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats.records import Record
from fairseq_plugin.generators.beam import BeamGenerator
from fairseq_plugin.notices import warn
from fairseq_plugin.options import GenerationOptions, names_stock_limit, scope_of
from fairseq_plugin.options.scopes import Where
from fairseq_plugin.text.lines import LineEncoder, split_phrases
from fairseq_plugin.text.subwords import Subwords

ORDERS = ("ordered", "unordered")  # as `constraints`, these name fairseq's search and no phrase
GENERATE = inspect.signature(GeneratorHubInterface.generate)
ROW_ARGUMENTS = ("prefix_tokens", "constraints")  # of `inference_step_args`


@dataclasses.dataclass
class _Call:
    """A user's call. The hub's own code lies between it and the generator."""

    count: int  # of the user's sentences
    numbers: Sequence[int]  # among those, of the sentences that are being put into batches
    records: Sequence[Record] = ()  # of the user's sentences
    subwords: Subwords | None = None
    stripped: set[int] = dataclasses.field(default_factory=set)  # such as language tags
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # `inference_step_args`
    for_batch: dict[str, Any] = dataclasses.field(default_factory=dict)  # its rows of those


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def install() -> None:
    hub, bart = GeneratorHubInterface, BARTHubInterface
    hub.sample = _sample
    hub.generate = functools.partialmethod(_generate, hub.generate)
    bart.generate = functools.partialmethod(_as_one_call, bart.generate)
    hub._build_batches = functools.partialmethod(_build_batches, hub._build_batches)


def note_generator(generator: Any) -> None:
    """Show the current call, if there is one, the generator that it will use."""
    if (call := _call.get()) is None:
        return
    if any(call.records) and not isinstance(generator, BeamGenerator):
        raise UsageError("phrases to require or to avoid need the plugin's beam search")
    call.stripped |= getattr(generator, "symbols_to_strip_from_output", None) or set()


@contextlib.contextmanager
def _during(call: _Call) -> Iterator[_Call]:
    previous = _call.set(call)
    try:
        yield call
    finally:
        _call.reset(previous)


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
    else:
        encoder = LineEncoder(hub.task, subwords)
        start = [hub.src_dict.bos()] * bool(getattr(hub.cfg.task, "prepend_bos", False))
        sources = {
            number: torch.tensor([*start, *tokens, hub.src_dict.eos()])
            for number, line in enumerate(lines)
            if (tokens := encoder.source(line.strip())[1])
        }
        records = list(map(encoder.with_phrases_spelt, records))
    with _during(_Call(len(lines), [*sources], records, subwords)) as call:
        results = hub.generate([*sources.values()], beam, verbose, **keywords) if sources else []
    for number, (first, *_) in zip(sources, results, strict=False):
        if "error" in first:  # An empty string would pass for a translation.
            which = f"sentence {number}" if len(results) == len(sources) else "a sentence"
            raise UsageError(f"{which}: {first['error']}")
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


def _as_one_call(hub: Any, generate: Any, tokenized_sentences: Any, *more: Any, **how: Any) -> Any:
    """Call `generate`, as part of the user's call if this is not that call itself."""
    call, count = _call.get(), len(tokenized_sentences)
    if call is None or len(call.numbers) != count:
        call = _Call(count, range(count))
    # BART's hub would leave its own prefix in the user's dictionary, for the next call to meet.
    how["inference_step_args"] = dict(how.get("inference_step_args") or {})
    with _during(call):
        return generate(hub, tokenized_sentences, *more, **how)


def _generate(hub: Any, generate: Any, *arguments: Any, **keywords: Any) -> Any:
    named = GENERATE.bind(hub, *arguments, **keywords).arguments
    del named["self"]
    options = named.pop("kwargs", {})
    if "avoid" in options or isinstance(options.get("constraints"), list | tuple):
        raise UsageError("phrases are text, so they go to the hub's translate() or sample()")
    # Someone else's task may read any keyword.
    if type(hub.task).__module__.startswith(("fairseq.", "fairseq_plugin.")):
        for name in options:
            is_option = name in GenerationOptions.__dataclass_fields__
            if not (is_option and scope_of(name).covers(Where.HUB)):
                warn(f"{name}: no effect in the hub")
    if names_stock_limit(options, options):
        options["length_limit"] = "fixed"
    sentences = named.pop("tokenized_sentences")
    if torch.is_tensor(sentences) and sentences.dim() == 1:  # fairseq would drop some arguments.
        return _generate(hub, generate, sentences.unsqueeze(0), **named, **options)[0]
    return _as_one_call(hub, functools.partial(_by_row, generate), sentences, **named, **options)


def _by_row(generate: Any, hub: Any, sentences: Any, **keywords: Any) -> Any:
    """Call fairseq's `generate` with arguments that `_batches` fits to each batch."""
    call = _call.get()
    assert call is not None
    numbers, call.for_batch = call.numbers, keywords["inference_step_args"]
    call.given = {
        key: rows for key in ROW_ARGUMENTS if (rows := call.for_batch.get(key)) is not None
    }
    for key, rows in call.given.items():
        if len(rows) not in (call.count, len(numbers), 1):
            raise UsageError(f"{key} has {len(rows)} row(s) for {call.count} sentence(s)")
    if allowed := keywords.get("prefix_allowed_tokens_fn"):
        keywords["prefix_allowed_tokens_fn"] = lambda row, tokens: allowed(numbers[row], tokens)
    try:
        return generate(hub, sentences, **keywords)
    finally:
        call.given = {}


def _build_batches(hub: Any, build: Any, *arguments: Any, **keywords: Any) -> Any:
    batches, call = build(hub, *arguments, **keywords), _call.get()
    return _batches(batches, call) if call else batches


def _batches(batches: Any, call: _Call) -> Iterator[dict[str, Any]]:
    numbers = call.numbers
    for batch in batches:
        rows = batch["id"].tolist()
        call.numbers = own = [numbers[row] for row in rows]
        for key, given in call.given.items():
            chosen = own if len(given) == call.count else [row % len(given) for row in rows]
            call.for_batch[key] = given[chosen]
        if any(call.records):
            batch |= {"records": [call.records[each] for each in own], "subwords": call.subwords}
        yield batch | {"names": [f"sentence {number}" for number in own]}
    call.numbers = numbers
