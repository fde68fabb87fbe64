"""Some requests that are handed over together, and the promise of their hypotheses."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from fairseq_plugin.errors import UsageError
from fairseq_plugin.search.request import Request

if TYPE_CHECKING:
    from fairseq_plugin.engine.encoding import Member

BEGAN_IN_PARENT = "this call began before a fork, so only the parent can end it"

AnyRequest = TypeVar("AnyRequest", bound=Request, covariant=True)

# Whoever works on another's behalf sets this, to hear of each submission that is waited for.
on_wait: "ContextVar[Callable[[Submission[Request]], None] | None]"
on_wait = ContextVar("on_wait", default=None)


class Limits(NamedTuple):
    """What may be decoded at once: `--batch-size` and `--max-tokens`."""

    sentences: int | None = None
    tokens: int | None = None


class Submission(Generic[AnyRequest]):
    """A future whose requests fail and are cancelled together.

    Unlike the standard library's, it has no lock that an interrupted caller could keep from the
    thread that finishes it.
    """

    def __init__(self, requests: Sequence[AnyRequest], sample: dict[str, Any] | None = None):
        self.requests = requests
        self.sample = sample  # the same rows as fairseq's batch, unless their tokens are enough
        self.is_only_tokens = False  # whether the encoders can do without that sample
        self.caller: object = None  # Callers take turns. With none, it is a caller of its own.
        self.on_done: Callable[[], None] | None = None  # called on the thread that finishes it
        self.on_cancel: Callable[[Submission[Request]], None] | None = None
        self.complete: Callable[[Submission[Request]], None] | None = None  # called by `wait`
        self.members: Sequence[Member] = ()  # whose encoders it needs
        self.error: BaseException | None = None
        self.culprit: Request | None = None  # the request that caused it, if that is known
        self.started, self.ended = time.perf_counter(), 0.0
        self._process = os.getpid()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def done(self) -> bool:
        return self.ended > 0

    def finish(self, error: BaseException | None = None) -> None:
        if not self.done():
            self.error, self.ended, self.on_cancel = error, time.perf_counter(), None
            self._unfinished.release()
            on_done, self.on_done = self.on_done, None
            if on_done:
                on_done()

    def cancel(self) -> None:
        """Stop its work after the current step. This does nothing to one that is done."""
        if (stop := self.on_cancel) and self._process == os.getpid():
            stop(self)

    def wait(self) -> Sequence[AnyRequest]:
        """Return the requests once each has its hypotheses or its error."""
        try:
            if not self.done():
                if self._process != os.getpid():
                    raise UsageError(BEGAN_IN_PARENT)
                if tell := on_wait.get():
                    tell(self)
                with self._unfinished:
                    pass
        finally:
            self.cancel()  # After Ctrl-C, no other caller should wait behind the rest.
        if self.error is not None:
            raise self.error
        complete, self.complete = self.complete, None
        if complete:
            complete(self)
        return self.requests
