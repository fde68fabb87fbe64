"""The one batcher: items of similar sizes go together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from fairseq.data import data_utils

from fairseq_plugin.engine.submission import Limits
from fairseq_plugin.pipeline.items import Item

_by_size = attrgetter("size")


def size_multiple(dataset_cfg: Any) -> int:
    """Return the number of which a full batch's size is a multiple."""
    multiple = dataset_cfg.required_batch_size_multiple
    # fairseq's git main drops a last batch that is not a multiple. No sentence may go missing.
    kept = data_utils.batch_by_size(
        np.arange(1), lambda _: 1, required_batch_size_multiple=multiple
    )
    return multiple if len(kept) else 1


def batches(
    items: Iterable[Item], limits: Limits, multiple: int, order: Callable[[Item], int] = _by_size
) -> Iterator[list[Item]]:
    """Yield the longest first, so that memory runs out early if it is going to.

    An item that is over the limit on tokens gets a batch of its own.
    """
    groups: defaultdict[Hashable, list[Item]] = defaultdict(list)
    for item in sorted(items, key=order):
        groups[item.group].append(item)
    for group in reversed(groups.values()):
        sizes = np.fromiter(map(_by_size, group), np.int64)
        sizes = np.minimum(sizes, limits.tokens or sizes.max())
        how = limits.tokens, limits.sentences, multiple
        for rows in reversed(data_utils.batch_by_size(np.arange(len(group)), None, sizes, *how)):
            yield [group[row] for row in rows.tolist()]
