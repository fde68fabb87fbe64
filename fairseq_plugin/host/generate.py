"""The driver behind `fairseq-generate`: batches in, fairseq's own lines out."""

import contextlib
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

import numpy as np
from fairseq import utils
from fairseq.data import LanguagePairDataset, data_utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.logging import progress_bar

from fairseq_plugin.errors import UsageError
from fairseq_plugin.host.log_lines import hypothesis_lines
from fairseq_plugin.host.quality import Quality
from fairseq_plugin.host.text import Source, Text
from fairseq_plugin.host.translator import Translator, one_line
from fairseq_plugin.notices import warn

logger = logging.getLogger("fairseq_cli.generate")  # scripts look for this name


class Sentence(NamedTuple):
    number: int
    source: Source
    source_text: str | None
    reference_text: str | None
    reference_tokens: list[int]


def main(cfg: Any) -> Any:
    if isinstance(cfg, Namespace):
        cfg = convert_namespace_to_omegaconf(cfg)
    utils.import_user_module(cfg.common)
    if cfg.dataset.max_tokens is None and cfg.dataset.batch_size is None:
        cfg.dataset.max_tokens = 12000
    if cfg.generation.replace_unk is not None and cfg.dataset.dataset_impl != "raw":
        raise UsageError("--replace-unk needs the source's words: pass --dataset-impl raw")
    shard = _shard(cfg)

    with _output(cfg) as output:
        logging.basicConfig(
            format="%(asctime)s | %(levelname)s | %(name)s | %(message)s",
            datefmt="%Y-%m-%d %H:%M:%S",
            level=os.environ.get("LOGLEVEL", "INFO").upper(),
            stream=output,
        )
        translator = Translator(cfg, logger)
        with one_line(f"cannot read the subset {cfg.dataset.gen_subset}"):
            dataset, batches = _batches(cfg, translator, *shard)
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

        _log_speed(sentences, tokens, translator.seconds)
        if quality.sentences:
            subset = cfg.dataset.gen_subset
            print(f"Generate {subset} with beam={options.beam}: {quality.summary()}", file=output)
        return quality.scorer


def _output(cfg: Any) -> contextlib.AbstractContextManager[TextIO]:
    folder = cfg.common_eval.results_path
    if folder is None:
        return contextlib.nullcontext(sys.stdout)
    with one_line("cannot write to --results-path"):
        os.makedirs(folder, exist_ok=True)
        shard = f".shard{cfg.dataset.shard_id}" if cfg.dataset.num_shards > 1 else ""
        path = os.path.join(folder, f"generate-{cfg.dataset.gen_subset}{shard}.txt")
        return open(path, "w", buffering=1, encoding="utf-8")


def _shard(cfg: Any) -> tuple[int, int]:
    """How many shares the data has, and which is ours. fairseq heeds only the world size."""
    shards, shard = cfg.dataset.num_shards, cfg.dataset.shard_id
    ranks = cfg.distributed_training.distributed_world_size
    rank = cfg.distributed_training.distributed_rank
    if not 0 <= shard < shards:
        raise UsageError(f"--shard-id {shard} must be at least 0 and below --num-shards {shards}")
    if not 0 <= rank < ranks:
        raise UsageError(
            f"--distributed-rank {rank} must be below --distributed-world-size {ranks}"
        )
    if ranks > 1:
        warn(f"--distributed-world-size {ranks}: this run decodes and scores only share {rank}")
    return shards * ranks, shard * ranks + rank


def _batches(cfg: Any, translator: Translator, shards: int, shard: int) -> tuple[Any, Any]:
    task = translator.task
    task.load_dataset(cfg.dataset.gen_subset, task_cfg=translator.saved_cfg.task)
    dataset = task.dataset(cfg.dataset.gen_subset)
    workers = cfg.dataset.num_workers
    # Text takes no time to batch, and after a fork each page that decoding writes is copied first.
    if workers == 1 and type(dataset) is LanguagePairDataset:
        workers = 0
    batch_size = cfg.dataset.batch_size
    if cfg.dataset.num_shards > 1:  # shards take whole batches, so there must be enough of them
        batch_size = min(batch_size or len(dataset), -(-len(dataset) // shards))
    epochs = task.get_batch_iterator(
        dataset=dataset,
        max_tokens=cfg.dataset.max_tokens,
        max_sentences=batch_size,
        max_positions=translator.max_positions,
        ignore_invalid_inputs=cfg.dataset.skip_invalid_size_inputs_valid_test,
        required_batch_size_multiple=_batch_multiple(cfg.dataset.required_batch_size_multiple),
        seed=cfg.common.seed,
        num_shards=shards,
        shard_id=shard,
        num_workers=workers,
        data_buffer_size=cfg.dataset.data_buffer_size,
    )
    return dataset, progress_bar.progress_bar(
        epochs.next_epoch_itr(shuffle=False),
        log_format=cfg.common.log_format,
        log_interval=cfg.common.log_interval,
        default_log_format="simple" if cfg.common.no_progress_bar else "tqdm",
    )


def _batch_multiple(wanted: int) -> int:
    """fairseq's git main drops a last batch that is not a multiple. No sentence may go missing."""
    kept = data_utils.batch_by_size(np.arange(1), lambda _: 1, required_batch_size_multiple=wanted)
    return wanted if len(kept) else 1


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


def _log_speed(sentences: int, tokens: int, seconds: float) -> None:
    per_second = 1 / seconds if seconds else 0
    logger.info("NOTE: hypothesis and token scores are output in base 2")
    logger.info(
        f"Translated {sentences:,} sentences ({tokens:,} tokens) in {seconds:.1f}s "
        f"({sentences * per_second:.2f} sentences/s, {tokens * per_second:.2f} tokens/s)"
    )
