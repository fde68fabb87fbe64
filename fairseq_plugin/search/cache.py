"""The paged cache, which grows with the tokens that are really there.

A page of the target cache is one position of one sentence, with a cache slot for each of its K
hypotheses. A page of the source cache is one source position. Keys, values and the trellis are
tables indexed in this way, and each entry is written once. The host hands out the pages.
"""

import numpy as np
import torch

from fairseq_plugin.kernels import MovableTable
from fairseq_plugin.search.capacity import Capacity

# Growing copies the tables, so it happens in large steps.
GROWTH = 1.5
# The target cache starts with this many positions for each sentence, and this many slots in all.
FIRST_POSITIONS, FEWEST_CACHE_SLOTS = 12, 256


class PagePool:
    """Numbered pages. Page 0 is never handed out: idle rows of a graph read and write there."""

    def __init__(self, page_size: int, pages: int, device: torch.device, most_pages: int = 0):
        self.page_size = page_size
        self.device = device
        self.tables: list[tuple[MovableTable, bool]] = []  # with whether each is zeroed
        self.size = pages + 1
        self._reserved = most_pages + 1
        # This is a stack, so that a CPU reuses memory that it has already touched.
        self._free = np.arange(pages, -1, -1)
        self._free_count = pages

    def table(self, dtype: torch.dtype, *shape: int) -> MovableTable:
        """Add a table with a row for each slot of a page. It moves when the pool grows."""
        rows = torch.empty(self.size * self.page_size, *shape, dtype=dtype, device=self.device)
        self.tables.append((table := MovableTable(rows), False))
        return table

    def small_table(self, dtype: torch.dtype, *shape: int) -> MovableTable:
        """Add one that has room for `most_pages` from the start, so that any graph may read it.

        It is zeroed, since idle rows follow the indices in it.
        """
        count = max(self.size, self._reserved) * self.page_size
        table = MovableTable(torch.zeros(count, *shape, dtype=dtype, device=self.device))
        self.tables.append((table, True))
        return table

    def take(self, count: int) -> np.ndarray:
        if count > self._free_count:
            roomy = int(self.size * GROWTH)
            roomy = min(roomy, self._reserved) if self._reserved > 1 else roomy
            self._grow(max(self.size + count - self._free_count, roomy))
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def give_back(self, pages: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(pages)] = pages[::-1]
        self._free_count += len(pages)

    def _grow(self, size: int) -> None:
        for (
            table,
            is_zeroed,
        ) in self.tables:  # one at a time, so that there is no second copy of all
            old = table.rows
            if len(old) < size * self.page_size:
                allocate = old.new_zeros if is_zeroed else old.new_empty
                table.move_to(allocate(size * self.page_size, *old.shape[1:]))
                table.rows[: len(old)] = old
        free = np.concatenate([np.arange(self.size, size)[::-1], self._free[: self._free_count]])
        self.size, self._free, self._free_count = size, np.resize(free, size), len(free)


class Cache:
    def __init__(self, capacity: Capacity, serves_graphs: bool = False):
        size = capacity.beam_size
        pages = max(capacity.slots * FIRST_POSITIONS, FEWEST_CACHE_SLOTS // size)
        most_pages = capacity.slots * capacity.positions if serves_graphs else 0
        self.target = PagePool(size, pages, capacity.device, most_pages)
        self.source = PagePool(1, capacity.source_width, capacity.device)
