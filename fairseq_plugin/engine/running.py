"""The sentences that are being decoded: which slot, place and pages each one has.

A step computes the first places of the beam, which hold all the live sentences. `order` is the
host's copy of which slot is at each place. A finished sentence keeps its slot and its pages until
it is collected.
"""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fairseq_plugin.engine.runners import Runner
from fairseq_plugin.kernels import PAGES_AHEAD, Rows
from fairseq_plugin.kernels.transfers import Download
from fairseq_plugin.search.capacity import Admission
from fairseq_plugin.search.prompts import Prompt, PromptReader
from fairseq_plugin.search.request import Request
from fairseq_plugin.search.state import Extent
from fairseq_plugin.search.step import Outcome, Search

# At step 0 a sentence has one real row. New sentences take that step apart from the others if
# this many rows are saved, which pays for reading the weights once more.
ROWS_WORTH_A_STEP = 16


class _Poll(NamedTuple):
    """Which sentences were done after a step."""

    done: Download
    slots: np.ndarray  # at the places that it covers
    admissions: np.ndarray  # tells the sentences that had those slots from later ones


class _Collection(NamedTuple):
    download: Download
    requests: list[Request]
    page_counts: np.ndarray


class RunningBatch:
    def __init__(self, search: Search, runner: Runner, prompts: PromptReader | None = None):
        self.search = search
        self.runner = runner
        self.prompts = prompts
        self.capacity = capacity = search.capacity
        self.live: dict[int, Request] = {}  # by slot, those not yet known to be done
        self.finished: dict[int, Request] = {}
        self._polls: deque[_Poll] = deque()
        self._collections: deque[_Collection] = deque()
        self._order = np.arange(capacity.slots)
        # The rest are by slot.
        self._is_live = np.zeros(capacity.slots, dtype=bool)
        self._admissions, self._steps, self._limits, self._prefix_lengths, self._source_widths = (
            np.zeros((5, capacity.slots), dtype=np.int64)
        )
        self._pages = np.zeros((capacity.slots, capacity.positions), dtype=np.int64)
        self._page_counts = np.zeros_like(self._steps)
        self._source_rows: dict[int, np.ndarray] = {}

    def admit(self, requests: Sequence[Request]) -> None:
        """Start these beside the live sentences. There must be room for them."""
        self.collect()
        first, cache = len(self.live), self.search.cache
        may_step_apart = not (self.runner.lag or self.runner.skips_empty_rows)
        if may_step_apart:
            self._compact(first)
        places = np.flatnonzero(~self._is_live[self._order])[: len(requests)]
        slots = self._order[places]
        offsets = [0, *accumulate(request.source_length for request in requests)]
        taken = cache.source.take(offsets[-1])
        source_rows = [taken[start:end] for start, end in pairwise(offsets)]
        self._page_counts[slots], self._is_live[slots] = 0, True
        self._steps[slots] = [*map(self.prompts.length, requests)] if self.prompts else 0
        self._admissions[slots] += 1
        self._limits[slots] = [request.limit for request in requests]
        self._prefix_lengths[slots] = [len(request.prefix) for request in requests]
        self._source_widths[slots] = [request.source_width for request in requests]
        self._source_rows.update(zip(slots.tolist(), source_rows, strict=True))
        self.live.update(zip(slots.tolist(), requests, strict=True))

        admission = Admission(requests, slots, source_rows, self.live, [self._give_pages(places)])
        self.search.admit(admission, places, self._pages[slots, 0])
        saved_rows = len(requests) * (self.capacity.beam_size - 1)
        if self.prompts and self._steps[slots].any():
            self._read_prompts(self.prompts, places)
        elif first and may_step_apart and saved_rows >= ROWS_WORTH_A_STEP:
            self._launch(slice(first, first + len(requests)))

    def step(self, bell: np.ndarray | None = None, patience: int = 1) -> None:
        """Launch a step of every live sentence, or several if the runner can.

        It may go on until the bell rings, or `patience` sentences have ended.
        """
        self.runner.bell, self.runner.patience = bell, patience
        size = self.runner.batch_size(len(self.live)) if self.runner.lag else len(self.live)
        self._compact(size)
        self._launch(slice(0, size))

    def poll(self) -> list[Request]:
        """Find out which sentences have ended, and return them.

        A graph's answers are read one step late, which leaves the device a step to work on.
        """
        ended = []
        while len(self._polls) > self.runner.lag:
            done, slots, admissions = self._polls.popleft()
            is_same = self._is_live[slots] & (self._admissions[slots] == admissions)
            for slot in slots[done.wait()[0] & is_same].tolist():
                self._is_live[slot] = False
                ended.append(self.finished.setdefault(slot, self.live.pop(slot)))
        return ended

    def cancel(self, requests: Container[Request]) -> None:
        """Stop those that are live. They get no outcome."""
        cache = self.search.cache
        for slot in [slot for slot, request in self.live.items() if request in requests]:
            place = int((self._order == slot).argmax())
            self.search.beam.select(slice(place, place + 1)).clear()
            self._is_live[slot] = False
            del self.live[slot]
            cache.target.give_back(self._pages[slot, : self._page_counts[slot]])
            cache.source.give_back(self._source_rows.pop(slot))

    def collect(self) -> None:
        """Start to copy out the finished sentences, and free their slots and pages."""
        if not self.finished:
            return
        cache, slots = self.search.cache, np.array([*self.finished])
        counts = self._steps[slots] + 1
        download = self.search.download(slots, self._first_pages(slots, counts))
        self._collections.append(_Collection(download, [*self.finished.values()], counts))
        cache.target.give_back(self._first_pages(slots, self._page_counts[slots]))
        cache.source.give_back(np.concatenate([*map(self._source_rows.pop, self.finished)]))
        self.finished.clear()

    def outcomes(self) -> Iterator[tuple[Request, Outcome]]:
        """Yield the collected sentences. This waits for the device only if none is live."""
        while self._collections and (not self.live or self._collections[0].download.has_arrived()):
            collection = self._collections.popleft()
            yield from zip(collection.requests, self.search.outcomes(*collection), strict=True)

    def _first_pages(self, slots: np.ndarray, counts: np.ndarray) -> np.ndarray:
        table = self._pages[slots, : counts.max()]
        return table[np.arange(table.shape[1]) < counts[:, None]]

    def _give_pages(self, places: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Give the sentences at these places pages for some steps. Return the write to be made."""
        slots = self._order[places]
        last = np.minimum(self._steps[slots] + self.runner.pages_ahead, self._limits[slots] + 1)
        held, wanted = self._page_counts[slots], last + 1
        owners, offsets = (np.arange((wanted - held).max()) < (wanted - held)[:, None]).nonzero()
        pages = self.search.cache.target.take(len(owners))
        self._pages[slots[owners], held[owners] + offsets] = pages
        self._page_counts[slots] = wanted
        following = self._steps[slots, None] + 1
        positions = following + (np.arange(PAGES_AHEAD) - following) % PAGES_AHEAD
        ring = self._pages[slots[:, None], np.minimum(positions, wanted[:, None] - 1)]
        return Rows(self.search.beam.next_pages, places), ring

    def _read_prompts(self, reader: PromptReader, places: np.ndarray) -> None:
        prompts = [
            Prompt(self.live[slot], place, self._pages[slot, : length + 1], self._source_rows[slot])
            for place, slot in zip(places.tolist(), self._order[places].tolist(), strict=True)
            if (length := self._steps[slot])
        ]
        reader.read(prompts, self.search.beam, self.search.trellis)

    def _launch(self, places: slice) -> None:
        slots = self._order[places].copy()
        is_live = self._is_live[slots]
        live = slots[is_live]
        steps, limits = self._steps[live], self._limits[live]
        extent = Extent(
            first_step=int(steps.min()),
            last_step=int(steps.max()),
            source_width=int(self._source_widths[live].max()),
            steps_left=int((limits - steps).min()),
            in_prefix=bool((steps < self._prefix_lengths[live]).any()),
        )
        held, most = self._page_counts[live], self.runner.pages_ahead
        # A sentence that has pages up to its limit will need no more.
        paged_steps = int((held - steps - 1).min(initial=most, where=held < limits + 2))
        self.runner.paged_steps = paged_steps if paged_steps > 0 else most
        if paged_steps < 1:
            write = self._give_pages(places.start + np.flatnonzero(is_live))
            self.search.kernels.write_rows([write])
        beam = self.search.beam.select(places)
        # The host may hear late that a sentence has ended, but knows that none passes its limit.
        self._steps[live] = np.minimum(steps + self.runner.run(beam, extent), limits + 1)
        if beam.done.is_cuda:
            done = Download([beam.done])
        else:  # A download would not copy it.
            done = self.search.kernels.read_rows([Rows(beam.done, np.arange(len(slots)))])
        self._polls.append(_Poll(done, slots, self._admissions[slots]))

    def _compact(self, size: int) -> None:
        """Move the live sentences that lie past the first `size` places to free ones among them."""
        is_live = self._is_live[self._order]
        outside = size + np.flatnonzero(is_live[size:])
        if len(outside):
            free = np.flatnonzero(~is_live)[: len(outside)]
            self.search.kernels.swap_rows(self.search.beam, free, outside)
            self._order[free], self._order[outside] = self._order[outside], self._order[free]
