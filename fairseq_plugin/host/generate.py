"""The driver behind `fairseq-generate`: batches in, fairseq's own lines out."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fairseq_plugin.errors import UsageError
from fairseq_plugin.host.log import log_speed, logger, open_log
from fairseq_plugin.host.log_lines import hypothesis_lines
from fairseq_plugin.host.quality import Quality
from fairseq_plugin.host.subsets import shard_of, subset_batches
from fairseq_plugin.host.text import Source, Text
from fairseq_plugin.host.translator import Translator, one_line


class Sentence(NamedTuple):
    number: int
    source: Source
    source_text: str | None
    reference_text: str | None
    reference_tokens: list[int]


def main(cfg: Any) -> Any:
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        cfg.dataset.max_tokens = 12000
    if cfg.generation.replace_unk is not None and cfg.dataset.dataset_impl != "raw":
        raise UsageError("--replace-unk needs the source's words: pass --dataset-impl raw")
    shard = shard_of(cfg)

    with open_log(cfg) as output:
        translator = Translator(cfg, logger)
        with one_line(f"cannot read the subset {cfg.dataset.gen_subset}"):
            dataset, batches = subset_batches(cfg, translator, *shard)
        fusion = {"lm_model": translator.lm, "lm_weight": translator.options.lm_weight}
        generator = translator.build_generator(extra_gen_cls_kwargs=fusion)
        with one_line("cannot set up the text processing"):
            text = Text(cfg, translator.task, generator)
            quality = Quality(cfg, text)

        options, quiet = translator.options, cfg.common_eval.quiet
        sentences = tokens = 0
        for sample in batches:
            if "net_input" not in sample:
                continue
            if options.constraints and sample.get("constraints") is None:
                raise UsageError("--constraints reads phrases from fairseq-interactive's input")
            inputs = list(_sentences(sample, dataset, text))
            results = translator.translate(sample, _prefix(sample, options.prefix_size))
            lines: list[str] = []
            for sentence, hypotheses in zip(inputs, results, strict=True):
                if not quiet:
                    lines += _input_lines(sentence)
                    lines += hypothesis_lines(
                        sentence.number, hypotheses, sentence.source, text, options
                    )
                if sentence.reference_text is not None:
                    _score(quality, sentence, hypotheses[0], text)
                tokens += len(hypotheses[0]["tokens"])
            output.write("".join(lines))
            sentences += len(inputs)
            batches.log({"wps": round(tokens / translator.seconds)})

        log_speed(sentences, tokens, translator.seconds)
        if quality.sentences:
            subset = cfg.dataset.gen_subset
            print(f"Generate {subset} with beam={options.beam}: {quality.summary()}", file=output)
        return quality.scorer


def _prefix(sample: dict[str, Any], size: int) -> Any:
    if size and sample.get("target") is None:
        raise UsageError("--prefix-size takes its tokens from the references, and there are none")
    return sample["target"][:, :size] if size else None


def _sentences(sample: dict[str, Any], dataset: Any, text: Text) -> Iterator[Sentence]:
    sources: Any = sample["net_input"].get("src_tokens")
    references = sample.get("target")
    has_tokens = sources is not None and not sources.is_floating_point()
    sources = sources.numpy() if has_tokens else None
    if has_tokens and text.source_dictionary and sources.max() >= len(text.source_dictionary):
        raise UsageError("the data was binarised with a larger dictionary than the one beside it")
    for row, number in enumerate(sample["id"].tolist()):
        words = None if text.replacements is None else _original_text(dataset, "src", number)
        source = Source(sources[row] if has_tokens else None, words)
        source_text = text.source(source) if words is None else words
        reference_text, tokens = None, []
        if references is not None:
            tokens = [token for token in references[row].tolist() if token != text.pad]
            reference_text = text.decode(
                text.target(tokens, escape_unk=True)
                if words is None
                else _original_text(dataset, "tgt", number)
            )
        source_text = None if source_text is None else text.decode(source_text)
        yield Sentence(number, source, source_text, reference_text, tokens)


def _original_text(dataset: Any, side: str, number: int) -> str:
    lines: Any = getattr(dataset, side, None)
    while not hasattr(lines, "get_original_text"):
        # Tasks wrap the lines to truncate them, or to add a token.
        if (lines := getattr(lines, "dataset", None)) is None:
            raise UsageError("--replace-unk: this task's data does not keep its original text")
    return lines.get_original_text(number)


def _input_lines(sentence: Sentence) -> Iterator[str]:
    for letter, line in (("S", sentence.source_text), ("T", sentence.reference_text)):
        if line is not None:
            yield f"{letter}-{sentence.number}\t{line}\n"


def _score(quality: Quality, sentence: Sentence, best: dict[str, Any], text: Text) -> None:
    assert sentence.reference_text is not None
    output = text.decode(text.hypothesis(best, sentence.source))
    quality.add(sentence.reference_text, sentence.reference_tokens, output, best["tokens"].tolist())
