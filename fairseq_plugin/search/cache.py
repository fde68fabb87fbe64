"""The paged cache, which grows with the tokens that are really there.

A page of the target cache is one position of one sentence, with a cache slot for each of its K
hypotheses. A page of the source cache is one source position. Keys, values and the trellis are
tables indexed in this way, and each entry is written once. The host hands out the pages.
"""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.search.capacity import Capacity

# Growing moves the tables, after which graphs are captured again, so it happens in large steps.
GROWTH = 1.5
# The target cache starts with this many positions for each sentence, and this many slots in all.
FIRST_POSITIONS, FEWEST_CACHE_SLOTS = 12, 256


class PagedTable:
    """A tensor with a row for each slot of a pool's pages. `rows` is replaced when that grows."""

    def __init__(self, rows: Tensor, is_zeroed: bool):
        self.rows = rows
        self.is_zeroed = is_zeroed

    def resize(self, count: int) -> None:
        old = self.rows
        allocate = old.new_zeros if self.is_zeroed else old.new_empty
        self.rows = allocate(count, *old.shape[1:])
        self.rows[: len(old)] = old


class PagePool:
    """Numbered pages. Page 0 is never handed out: idle rows of a graph read and write there."""

    def __init__(self, page_size: int, pages: int, device: torch.device):
        self.page_size = page_size
        self.device = device
        self.tables: list[PagedTable] = []
        self.size = pages + 1
        # This is a stack, so that a CPU reuses memory that it has already touched.
        self._free = np.arange(pages, -1, -1)
        self._free_count = pages

    def table(self, dtype: torch.dtype, *shape: int, is_zeroed: bool = False) -> PagedTable:
        """Add a table. One that holds indices must be zeroed, since idle rows follow them."""
        rows = torch.empty(0, *shape, dtype=dtype, device=self.device)
        self.tables.append(table := PagedTable(rows, is_zeroed))
        table.resize(self.size * self.page_size)
        return table

    def take(self, count: int) -> np.ndarray:
        if count > self._free_count:
            self._grow(max(self.size + count - self._free_count, int(self.size * GROWTH)))
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def give_back(self, pages: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(pages)] = pages[::-1]
        self._free_count += len(pages)

    def _grow(self, size: int) -> None:
        for table in self.tables:  # one at a time, so that there is never a second copy of all
            table.resize(size * self.page_size)
        free = np.concatenate([np.arange(self.size, size)[::-1], self._free[: self._free_count]])
        self.size, self._free, self._free_count = size, np.resize(free, size), len(free)


class Cache:
    def __init__(self, capacity: Capacity):
        size = capacity.beam_size
        pages = max(capacity.slots * FIRST_POSITIONS, FEWEST_CACHE_SLOTS // size)
        self.target = PagePool(size, pages, capacity.device)
        self.source = PagePool(1, capacity.source_width, capacity.device)

    @property
    def layout(self) -> tuple[int, int]:
        """The pools' sizes, which change whenever the tables move."""
        return self.target.size, self.source.size
