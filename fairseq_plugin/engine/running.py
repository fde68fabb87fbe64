"""The sentences that are being decoded: which slot, place and pages each one has.

The beam holds the live sentences in its first places. `order` is the host's copy of which slot is
at each place. A finished sentence keeps its slot and its pages until it is collected.
"""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fairseq_plugin.engine.runners import Runner
from fairseq_plugin.kernels.transfers import Download, upload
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
        self._occupied = 0  # no live sentence lies past this many places
        # The rest are by slot.
        self._is_live = np.zeros(capacity.slots, dtype=bool)
        self._admissions, self._steps, self._limits, self._prefix_lengths, self._source_widths = (
            np.zeros((5, capacity.slots), dtype=np.int64)
        )
        self._pages = np.zeros((capacity.slots, capacity.positions), dtype=np.int64)
        self._source_rows: dict[int, np.ndarray] = {}

    def can_step_without_waiting(self) -> bool:
        return len(self._polls) <= self.runner.lag or self._polls[0].done.has_arrived()

    def admit(self, requests: Sequence[Request]) -> None:
        """Start these beside the live sentences. There must be room for them."""
        self.collect()
        self._compact()
        first, cache, device = len(self.live), self.search.cache, self.capacity.device
        places = slice(first, first + len(requests))
        slots = self._order[places]
        lengths = [request.source_length for request in requests]
        source_rows = np.split(cache.source.take(sum(lengths)), np.cumsum(lengths[:-1], dtype=int))
        self._pages[slots, 0] = pages = cache.target.take(len(requests))
        self._steps[slots], self._is_live[slots] = 0, True
        self._admissions[slots] += 1
        self._limits[slots] = [request.limit for request in requests]
        self._prefix_lengths[slots] = [len(request.prefix) for request in requests]
        self._source_widths[slots] = [request.source_width for request in requests]
        self._source_rows.update(zip(slots.tolist(), source_rows, strict=True))
        self.live.update(zip(slots.tolist(), requests, strict=True))
        self._occupied = places.stop

        beam = self.search.beam.select(places)
        admission = Admission(requests, beam.slots, source_rows, self.live)
        self.search.admit(admission, beam, upload(pages, device))
        if self.prompts:
            self._read_prompts(self.prompts, places)
        saved_rows = len(requests) * (self.capacity.beam_size - 1) * (not self._steps[slots].any())
        if first and not self.runner.lag and saved_rows >= ROWS_WORTH_A_STEP:
            self._launch(places)

    def step(self) -> None:
        """Launch a step of every live sentence."""
        size = self.runner.batch_size(len(self.live))
        if self._occupied > size:
            self._compact()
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
            cache.target.give_back(self._pages[slot, : self._steps[slot] + 1])
            cache.source.give_back(self._source_rows.pop(slot))

    def collect(self) -> None:
        """Start to copy out the finished sentences, and free their slots and pages."""
        if not self.finished:
            return
        cache, device, slots = self.search.cache, self.capacity.device, np.array([*self.finished])
        counts = self._steps[slots] + 1
        table = self._pages[slots, : counts.max()]
        pages = table[np.arange(table.shape[1]) < counts[:, None]]
        download = self.search.download(upload(slots, device), upload(pages, device))
        self._collections.append(_Collection(download, [*self.finished.values()], counts))
        cache.target.give_back(pages)
        cache.source.give_back(np.concatenate([*map(self._source_rows.pop, self.finished)]))
        self.finished.clear()

    def outcomes(self) -> Iterator[tuple[Request, Outcome]]:
        """Yield the collected sentences. This waits for the device only if none is live."""
        while self._collections and (not self.live or self._collections[0].download.has_arrived()):
            collection = self._collections.popleft()
            yield from zip(collection.requests, self.search.outcomes(*collection), strict=True)

    def _read_prompts(self, reader: PromptReader, places: slice) -> None:
        search, slots = self.search, self._order[places]
        lengths = self._steps[slots] = [reader.length(self.live[slot]) for slot in slots]
        pages = np.split(search.cache.target.take(sum(lengths)), np.cumsum(lengths[:-1], dtype=int))
        prompts = []
        for place, (slot, own) in enumerate(zip(slots, pages, strict=True), places.start):
            if len(own):
                self._pages[slot, 1 : len(own) + 1] = own
                all_pages = self._pages[slot, : len(own) + 1]
                prompts.append(Prompt(self.live[slot], place, all_pages, self._source_rows[slot]))
        if prompts:
            reader.read(prompts, search.beam, search.trellis, search.nan_checks)

    def _launch(self, places: slice) -> None:
        slots = self._order[places]
        is_live = self._is_live[slots]
        live = slots[is_live]
        steps = self._steps[live]
        extent = Extent(
            first_step=int(steps.min()),
            last_step=int(steps.max()),
            source_width=int(self._source_widths[live].max()),
            steps_left=int((self._limits[live] - steps).min()),
            in_prefix=bool((steps < self._prefix_lengths[live]).any()),
        )
        pages = np.zeros_like(slots)
        pages[is_live] = self._pages[live, steps + 1] = self.search.cache.target.take(len(live))
        self._steps[live] = steps + 1

        beam = self.search.beam.select(places)
        beam.next_pages.copy_(upload(pages, self.capacity.device))
        self.runner.run(beam, extent)
        self._polls.append(_Poll(Download([beam.done.clone()]), slots, self._admissions[slots]))

    def _compact(self) -> None:
        """Move the live sentences to the first places, in their order."""
        count = self._occupied
        self._occupied = len(self.live)
        if 0 < len(self.live) < count:
            order = np.argsort(~self._is_live[self._order[:count]], kind="stable")
            self.search.beam.select(slice(count)).permute(upload(order, self.capacity.device))
            self._order = np.concatenate([self._order[order], self._order[count:]])
