"""A thread with an inbox, which no interrupt of those who write to it can stall.

Ctrl-C can strike the main thread between any two lines, even inside `threading.Condition`, and
leave a lock held for good. So callers share nothing with such a thread but a `SimpleQueue`, whose
methods are written in C and cannot be interrupted halfway.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

# This takes the messages that have arrived, and returns whether to be called again without more.
Handler = Callable[[list[Any]], bool]

SECONDS_TO_END = 10  # A thread is given this long to finish what it is doing.
_LAST_MESSAGE = object()

_inboxes: weakref.WeakKeyDictionary[threading.Thread, SimpleQueue[Any]]
_inboxes = weakref.WeakKeyDictionary()
_is_exiting = False


class Worker:
    """Starts its thread at the first message, and again in a forked child or after `stop`.

    A worker that is dropped stops too, so its handler must not refer to it.
    """

    def __init__(self, name: str, new_handler: Callable[[], Handler]):
        self.name, self.new_handler = name, new_handler
        self._by_process: dict[int, _Connection] = {}

    def send(self, message: Any) -> None:
        process = os.getpid()
        connection = self._by_process.get(process) or self._by_process.setdefault(
            process, _Connection(self.name, self.new_handler())
        )
        connection.inbox.put(message)

    def can_be_awaited(self) -> bool:
        """Its own thread cannot wait for it, nor can a handler that runs as Python exits."""
        connection = self._by_process.get(os.getpid())
        return not (_is_exiting or (connection and connection.thread is threading.current_thread()))

    def stop(self) -> None:
        """Let the thread finish its work, and wait for that."""
        if connection := self._by_process.pop(os.getpid(), None):
            thread = connection.thread
            del connection
            if thread is not threading.current_thread():
                thread.join(SECONDS_TO_END)


class _Connection:
    """The thread hears its last message once no sender holds this, so none can come too late."""

    def __init__(self, name: str, handler: Handler):
        self.inbox = inbox = SimpleQueue[Any]()
        weakref.finalize(self, inbox.put, _LAST_MESSAGE)
        self.thread = threading.Thread(target=_serve, args=(inbox, handler), name=name, daemon=True)
        _inboxes[self.thread] = inbox
        self.thread.start()


def _serve(inbox: SimpleQueue[Any], handler: Handler) -> None:
    is_busy = is_last = False
    while (is_busy or not is_last) and not _is_exiting:
        messages = [] if is_busy else [inbox.get()]
        messages += (inbox.get() for _ in range(inbox.qsize()))
        if messages and messages[-1] is _LAST_MESSAGE:
            is_last = True
            messages = [each for each in messages if each is not _LAST_MESSAGE]
        is_busy = handler(messages)
        del messages  # An idle thread keeps nothing of its callers alive.


@atexit.register
def _end_all() -> None:
    """Python would abort if it met one of the threads inside torch as it exits."""
    global _is_exiting
    _is_exiting = True
    for thread, inbox in list(_inboxes.items()):
        if thread.is_alive():
            inbox.put(_LAST_MESSAGE)
            thread.join(SECONDS_TO_END)
