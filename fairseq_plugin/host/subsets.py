"""This run's share of a task's own data, in batches."""

from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset, data_utils
from fairseq.logging import progress_bar

from fairseq_plugin.errors import UsageError
from fairseq_plugin.host.translator import Translator
from fairseq_plugin.notices import warn


def shard_of(cfg: Any) -> tuple[int, int]:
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


def load_subset(cfg: Any, translator: Translator) -> Any:
    translator.task.load_dataset(cfg.dataset.gen_subset, task_cfg=translator.saved_cfg.task)
    return translator.task.dataset(cfg.dataset.gen_subset)


def workers(cfg: Any, dataset: Any) -> int:
    # Text takes no time to batch, and after a fork each page that decoding writes is copied first.
    is_needless = cfg.dataset.num_workers == 1 and type(dataset) is LanguagePairDataset
    return 0 if is_needless else cfg.dataset.num_workers


def subset_batches(cfg: Any, translator: Translator, shards: int, shard: int) -> tuple[Any, Any]:
    dataset = load_subset(cfg, translator)
    batch_size = cfg.dataset.batch_size
    if cfg.dataset.num_shards > 1:  # shards take whole batches, so there must be enough of them
        batch_size = min(batch_size or len(dataset), -(-len(dataset) // shards))
    epochs = translator.task.get_batch_iterator(
        dataset=dataset,
        max_tokens=cfg.dataset.max_tokens,
        max_sentences=batch_size,
        max_positions=translator.max_positions,
        ignore_invalid_inputs=cfg.dataset.skip_invalid_size_inputs_valid_test,
        required_batch_size_multiple=_batch_multiple(cfg.dataset.required_batch_size_multiple),
        seed=cfg.common.seed,
        num_shards=shards,
        shard_id=shard,
        num_workers=workers(cfg, dataset),
        data_buffer_size=cfg.dataset.data_buffer_size,
    )
    return dataset, progress_bar.progress_bar(
        epochs.next_epoch_itr(shuffle=False),
        log_format=cfg.common.log_format,
        log_interval=cfg.common.log_interval,
        default_log_format="simple" if cfg.common.no_progress_bar else "tqdm",
    )


def batch_limits(cfg: Any) -> dict[str, Any]:
    return {
        "max_tokens": cfg.dataset.max_tokens,
        "max_sentences": cfg.dataset.batch_size,
        "required_batch_size_multiple": _batch_multiple(cfg.dataset.required_batch_size_multiple),
    }


def group_by_size(indices: np.ndarray, sizes: np.ndarray, limits: dict[str, Any]) -> list[Any]:
    """Batches of neighbours. A sentence of more than `--max-tokens` gets one of its own."""
    sizes = np.minimum(sizes, limits["max_tokens"] or sizes.max())
    return data_utils.batch_by_size(indices, None, sizes, **limits)


def _batch_multiple(wanted: int) -> int:
    """fairseq's git main drops a last batch that is not a multiple. No sentence may go missing."""
    kept = data_utils.batch_by_size(np.arange(1), lambda _: 1, required_batch_size_multiple=wanted)
    return wanted if len(kept) else 1
