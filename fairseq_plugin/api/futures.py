"""`Model.submit`: futures, and the thread that prepares their items and settles them.

That is not the engine's thread, so neither a tokenizer nor a user's callback holds up a step.
"""

import atexit
import functools
import operator
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any, NamedTuple
from weakref import ref

from fairseq_plugin.engine.submission import Submission
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.run import wait_for
from fairseq_plugin.pipeline.sources import Source
from fairseq_plugin.threads import Worker


class _Condition(threading.Condition):
    """Is entered and left with no Python code, in which Ctrl-C could leave it held."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class _Future(Future[Any]):
    """Stays pending until it has its result, so that it can be cancelled while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self.is_settled = False  # Several sentences of a paragraph may fail.


# These are the futures that are not done, each with its owner and its process.
_open: dict[Future[Any], tuple[int, int]] = {}


def open_futures(owner: object = None) -> list[Future[Any]]:
    """Return those of one owner, or of all. A forked child has none of its parent's."""
    own = (each for each in _open.copy().items() if each[1][1] == os.getpid())
    return [future for future, (key, _) in own if owner is None or key == id(owner)]


atexit.register(lambda: wait(open_futures()))  # As with an executor, exiting loses no result.


class _Order(NamedTuple):
    item: Item
    future: _Future
    render: Callable[[Answer], Any]

    def settle(self, source: Source, error: BaseException | None = None) -> None:
        if self.future.is_settled:
            return
        self.future.is_settled = True
        try:
            result = None if error else self.render(source.answer(self.item))
        except Exception as failure:
            error = failure
        if not self.future.set_running_or_notify_cancel():
            return
        if error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)


class Futures:
    """Serves the futures of one source."""

    def __init__(self, source: Source):
        self.source = source
        self._worker = Worker("fairseq-plugin futures", lambda: _serve)
        self.stop = self._worker.stop

    def submit(self, item: Item, render: Callable[[Answer], Any], owner: object) -> Future[Any]:
        self._worker.send((self, _Order(item, future := _Future(), render)))
        _open[future] = id(owner), os.getpid()
        future.add_done_callback(_open.pop)
        return future

    def start(self, orders: list[_Order]) -> None:
        """Submit the items that have arrived together."""
        source, ready, groups = self.source, dict[Item, _Order](), []
        for order in orders:
            try:
                if not order.future.cancelled():
                    source.prepare(order.item)
                requests = source.requests_of([order.item])
            except Exception as error:
                order.settle(source, error)
                continue
            if requests:
                ready |= dict.fromkeys(requests, order)
                groups.append(requests)
            else:
                order.settle(source)
        # The engine makes its own batches, and so can answer each item as soon as it has ended.
        for items in groups if source.inference.is_asynchronous else [[*ready]]:
            self._submit(items, ready)

    def _submit(self, items: list[Item], ready: dict[Item, _Order]) -> None:
        try:
            for submission in self.source.collate_all(items):
                orders = list(dict.fromkeys(map(ready.pop, submission.requests)))
                settle = functools.partial(self._settle, submission, orders)
                submission.on_done = functools.partial(self._worker.send, settle)
                if all(order.future.cancelled() for order in orders):
                    submission.finish(CancelledError())
                    continue
                self.source.submit(submission)
                if len(orders) == 1:
                    orders[0].future.add_done_callback(functools.partial(_cancel, ref(submission)))
        except Exception as error:
            left = [item for item in items if item in ready]
            if len(items) == 1:
                ready.pop(items[0]).settle(self.source, error)
                return
            for item in left:  # Only the bad one is to fail.
                self._submit([item], ready)

    def _settle(self, submission: Submission[Item], orders: list[_Order]) -> None:
        error = None
        try:
            wait_for(submission, self.source)
        except BaseException as failure:
            error = failure
        finished = set(self.source.finished(submission.requests))
        for order in orders:
            if error or order.item in finished:
                order.settle(self.source, error)


def _cancel(submission: ref[Submission[Item]], future: Future[Any]) -> None:
    # The reference is weak, so that a future that its user keeps does not keep the models.
    if own := submission():
        own.cancel()


def _serve(messages: list[Any]) -> bool:
    """Settle the submissions that have ended, and start the new orders."""
    orders = [message for message in messages if isinstance(message, tuple)]
    for settle in filter(callable, messages):
        settle()
    if orders:
        orders[0][0].start([order for _, order in orders])
    return False
