"""The request loop, which takes requests from any thread and has a task's batcher run them together.

It needs no thread of its own: those that wait for a request take turns at running iterations for all. Asyncio's tasks
wait through a `Driver`, and a server bounds the queue with `max_requests`.

Only the requests themselves have to survive an interrupt or a fork. If a turn does not run to its end, the next one
resets the batcher and hands it the unfinished requests again.
"""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from tensorglass.errors import OptionError, QueueFull
from tensorglass.system.locks import Lock
from tensorglass.tasks.interrupts import is_interrupt
from tensorglass.tasks.turns import Turns


@dataclass(eq=False)
class RequestState:
    """What the loop knows of a request. Each task adds its own input and output.

    Attributes:
        thread: The thread that made the request.
    """

    id: int | str
    _: KW_ONLY
    finish_reason: str | None = None
    error: Exception | None = None
    thread: int = field(default_factory=threading.get_ident)

    def finish(self, reason: str) -> None:
        """End the request, unless it has ended already."""
        if not self.finish_reason:
            self.finish_reason = reason

    def fail(self, error: Exception) -> None:
        """End the request with an error, unless it has ended already."""
        if not self.finish_reason:
            self.error = error
            self.finish_reason = "error"


State = TypeVar("State", bound=RequestState)


class Batcher(Protocol[State]):
    """A task's side of the loop: it chooses batches and runs them. One thread at a time calls it."""

    def add(self, request: State) -> None:
        """Take a request on. It may be one that was partly served before a `reset`, and may even end here."""

    def run_iteration(self) -> Collection[State]:
        """Run one batch. Return the requests that it concerned, which are none only if no request is unfinished.

        An error that a request causes fails that request, and is not raised.
        """

    def release_finished(self) -> None:
        """Free what the cancelled requests hold."""

    def reset(self) -> None:
        """Forget all requests, and everything that an iteration may have left half updated."""


class RequestLoop(Generic[State]):
    """Queues requests and runs their iterations. Any thread may call any method.

    Attributes:
        max_requests: If set, `submit` refuses to have more unfinished requests than this.
    """

    def __init__(self, batcher: Batcher[State], max_requests: int | None = None) -> None:
        self.max_requests = max_requests
        self._batcher = batcher
        self._ids = itertools.count()
        self._turns = Turns()
        self._lock = Lock()  # It guards `_unfinished`, and is never held during an iteration.
        self._unfinished: dict[int | str, State] = {}  # The oldest first.
        self._arrivals: deque[State] = deque()  # Those that the batcher has not been given yet.
        self._needs_reset = False
        self._has_cancellations = False
        _loops.add(self)

    @property
    def unfinished_count(self) -> int:
        return len(self._unfinished)

    def new_id(self) -> int:
        """Return a request id that no unfinished request has."""
        while (number := next(self._ids)) in self._unfinished:
            pass
        return number

    def submit(self, *requests: State) -> None:
        """Queue all of `requests`, or raise an error and queue none."""
        entries = {request.id: request for request in requests if not request.finish_reason}
        with self._lock.held:
            for request in requests:
                other = self._unfinished.get(request.id)
                if other is not None and not other.finish_reason:
                    raise OptionError(f"The request {request.id!r} has not finished, so no other can have its id.")
            self._check_room(len(entries))
            arrivals = list(entries.values())
            # With no call between these two, no interrupt can part them.
            self._unfinished |= entries
            self._arrivals += arrivals

    def keep_queued(self, request: State) -> None:
        """Queue an unfinished request again, if a fork has set it aside."""
        with self._lock.held:
            if self._unfinished.get(request.id) is not request and not request.finish_reason:
                self.submit(request)

    def wait(self, request: State, has_news: Callable[[], object] = lambda: False) -> None:
        """Run iterations, or wait while other threads run them, until `request` has ended or `has_news()` is true."""
        self.keep_queued(request)
        while not (request.finish_reason or has_news()):
            self.step()

    def step(self) -> bool:
        """Run one iteration, or wait for the one that another thread is running. Return False if none was needed."""
        while True:
            turn, is_ours = self._turns.take(self._run_iteration)
            has_run = turn.wait()
            self._release_cancelled()
            if has_run or is_ours:
                return has_run

    def cancel(self, *requests: State) -> None:
        """End those of `requests` that are unfinished, and free what they hold. This waits for no iteration."""
        unfinished = [request for request in requests if not request.finish_reason]
        for request in unfinished:
            request.finish("cancelled")
            self._has_cancellations = True
        self._forget_finished(unfinished)
        self._release_cancelled()

    def release(self) -> None:
        """Have the batcher free what it was keeping for later requests, and no longer has to."""
        self._has_cancellations = True
        self._release_cancelled()

    def fail(self, error: Exception, *requests: State) -> None:
        """End those of `requests` that are unfinished with `error`, and free what they hold."""
        for request in requests:
            request.fail(error)
        self._has_cancellations = True
        self._forget_finished(requests)
        self._release_cancelled()

    def _check_room(self, count: int) -> None:
        if self.max_requests is None or len(self._unfinished) + count <= self.max_requests:
            return
        # The caller may have seen a request end in an iteration that is not over yet.
        self._forget_finished(list(self._unfinished.values()))
        if len(self._unfinished) + count > self.max_requests:
            raise QueueFull(
                f"The queue holds {len(self._unfinished)} of at most {self.max_requests} requests, and has no room "
                f"for {count} more. Try again later."
            )

    def _run_iteration(self) -> bool:
        try:
            self._start_turn()
            concerned = self._batcher.run_iteration()
        except Exception as error:
            # No one request is to blame, and to keep them all might raise the same error for ever.
            if not is_interrupt(error):
                self._fail_all(error)
            raise
        self._forget_finished(concerned)
        self._needs_reset = False
        return bool(concerned)

    def _release_cancelled(self) -> None:
        """Have the batcher free what cancelled requests hold. If a thread has the turn, it does so afterwards."""

        def release() -> bool:
            self._has_cancellations = False
            self._start_turn()
            self._batcher.release_finished()
            self._needs_reset = False
            return False

        is_ours = True
        while self._has_cancellations and is_ours:
            _, is_ours = self._turns.take(release)

    def _start_turn(self) -> None:
        """Give the batcher the new requests, or all if the last turn was cut short."""
        if self._needs_reset:
            self._batcher.reset()
            with self._lock.held:
                self._arrivals = deque(self._unfinished.values())
        self._needs_reset = True  # Until the turn has run to its end.
        while self._arrivals:
            request = self._arrivals.popleft()
            self._batcher.add(request)
            self._forget_finished([request])

    def _fail_all(self, error: Exception) -> None:
        with self._lock.held:
            requests = list(self._unfinished.values())
        for request in requests:
            request.fail(error)
        self._forget_finished(requests)

    def _forget_finished(self, requests: Iterable[State]) -> None:
        with self._lock.held:
            for request in requests:
                if request.finish_reason and self._unfinished.get(request.id) is request:
                    del self._unfinished[request.id]

    def _recover_from_fork(self) -> None:
        """Set aside the requests of the threads that the child lacks. One is queued again if the child waits for it."""
        thread = threading.get_ident()
        self._turns.forget_other_threads()
        ours = {name: request for name, request in self._unfinished.items() if request.thread == thread}
        self._needs_reset |= len(ours) < len(self._unfinished)
        self._unfinished = ours


def _recover_all_from_fork() -> None:
    for loop in _loops:
        loop._recover_from_fork()


_loops: weakref.WeakSet[RequestLoop[Any]] = weakref.WeakSet()
os.register_at_fork(after_in_child=_recover_all_from_fork)
