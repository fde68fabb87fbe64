"""`Model.submit`: futures, and the threads that prepare their items and settle them.

Those are not the engine's, so neither a tokenizer nor a user's callback holds up a step.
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

from fairseq_plugin.engine.submission import BEGAN_IN_PARENT, Submission, on_wait
from fairseq_plugin.errors import UsageError
from fairseq_plugin.pipeline.detokenizer import Answer
from fairseq_plugin.pipeline.items import Item
from fairseq_plugin.pipeline.run import wait_for
from fairseq_plugin.pipeline.sources import Source
from fairseq_plugin.threads import Worker

THREAD_NAME = "fairseq-plugin futures"
HELPERS = 4  # threads for items whose start takes long


class _Condition(threading.Condition):
    """Is entered and left with no Python code, in which Ctrl-C could leave it held."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class _Future(Future[Any]):
    """Stays pending until it has its result, so that it can be cancelled while it runs."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self.process = os.getpid()
        self.is_settled = False  # Several sentences of a paragraph may fail.

    def result(self, timeout: float | None = None) -> Any:
        self._refuse_endless_wait()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_endless_wait()
        return super().exception(timeout)

    def _refuse_endless_wait(self) -> None:
        if self.process != os.getpid():
            self._condition = _Condition()  # The thread that held the old one is not here.
            if not self.done():
                raise UsageError(BEGAN_IN_PARENT)
        if is_in_callback() and not self.done():
            raise UsageError("a future's callback cannot wait for another: call generate() there")


def is_in_callback() -> bool:
    return threading.current_thread().name == THREAD_NAME


_open: dict[_Future, int] = {}  # These futures are not done. Each has its owner's identity.


def open_futures(owner: object = None) -> list[_Future]:
    """Return those of one owner, or of all. A forked child has none of its parent's."""
    own = (pair for pair in _open.copy().items() if pair[0].process == os.getpid())
    return [future for future, key in own if owner is None or key == id(owner)]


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
    """Serves the futures of one source.

    Its first thread never waits. An item that makes it wait, as refinement and a paragraph's
    phrases do, goes to a helper, together with all that arrive while no helper is free.
    """

    def __init__(self, source: Source):
        self.source = source
        self._first = Worker(THREAD_NAME, lambda: _Desk().serve)
        self.helpers = [Worker(THREAD_NAME, lambda: _run_all) for _ in range(HELPERS)]

    def submit(self, item: Item, render: Callable[[Answer], Any], owner: object) -> Future[Any]:
        self._first.send((self, _Order(item, future := _Future(), render)))
        _open[future] = id(owner)
        future.add_done_callback(_open.pop)  # type: ignore[arg-type]
        return future

    def stop(self) -> None:
        for worker in (*self.helpers, self._first):
            worker.stop()

    def may_wait(self, item: Item) -> bool:
        has_phrases = item.record.get("constraints") or self.source.options.constraints
        is_paragraph = getattr(self.source, "may_split", False) and has_phrases
        return is_paragraph or not self.source.inference.is_asynchronous

    def help(self, helper: int, orders: list[_Order]) -> None:
        """Start these on a helper's thread, where cancelling a lone one stops what it waits for."""
        on_wait.set(None if orders[1:] else functools.partial(_cancel_with, orders[0].future))
        try:
            self.start(orders)
        finally:
            on_wait.set(None)
            self._first.send((self, helper))

    def start(self, orders: list[_Order]) -> None:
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
                submission.on_done = functools.partial(self._first.send, settle)
                if all(order.future.cancelled() for order in orders):
                    submission.finish(CancelledError())
                    continue
                self.source.submit(submission)
                if len(orders) == 1:
                    _cancel_with(orders[0].future, submission)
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


def _cancel_with(future: _Future, submission: Submission[Any]) -> None:
    reference = ref(submission)  # A future that its user keeps must not keep the models.

    def cancel(_: Future[Any]) -> None:
        if own := reference():
            own.cancel()

    future.add_done_callback(cancel)


class _Desk:
    """What the first thread knows. A forked child starts with a new one."""

    def __init__(self) -> None:
        self.free_helpers = list(range(HELPERS))
        self.backlog: list[_Order] = []

    def serve(self, messages: list[Any]) -> bool:
        """Take new orders, helpers that are free again, and submissions that have ended."""
        futures = None
        for message in messages:
            if callable(message):
                message()
                continue
            futures, content = message
            if isinstance(content, int):
                self.free_helpers.append(content)
            elif futures.may_wait(content.item):
                self.backlog.append(content)
            else:
                futures.start([content])
        while futures and self.backlog and self.free_helpers:
            count = 1 if len(self.backlog) <= len(self.free_helpers) else len(self.backlog)
            orders, self.backlog = self.backlog[:count], self.backlog[count:]
            helper = self.free_helpers.pop()
            futures.helpers[helper].send(functools.partial(futures.help, helper, orders))
        return False


def _run_all(jobs: list[Callable[[], None]]) -> bool:
    for job in jobs:
        job()
    return False
