"""Lets asyncio's tasks wait for a request loop's requests, by running its iterations on another thread."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorglass.system.locks import Lock
from tensorglass.tasks.interrupts import is_interrupt
from tensorglass.tasks.loop import RequestLoop, RequestState

if TYPE_CHECKING:
    import asyncio


class _Waiter(NamedTuple):
    request: RequestState
    has_news: Callable[[], object]
    future: "asyncio.Future[None]"

    @property
    def is_due(self) -> bool:
        return bool(self.request.finish_reason or self.has_news())


class Driver:
    """Has a thread run `loop` for as long as a request that was awaited is unfinished. So there is nothing to close.

    It does not suit a model with several ranks, since each would see its requests arrive at other iterations.
    """

    def __init__(self, loop: RequestLoop[Any]) -> None:
        self._loop = loop
        self._lock = Lock()  # It guards the rest.
        self._thread: threading.Thread | None = None
        self._driven: set[RequestState] = set()
        self._waiters: list[_Waiter] = []

    async def wait(self, request: RequestState, has_news: Callable[[], object] = lambda: False) -> None:
        """Wait until `request` has ended or `has_news()` is true, on any thread. Cancelling the task cancels it."""
        import asyncio  # It is slow to import, and most processes never await.

        waiter = _Waiter(request, has_news, asyncio.get_running_loop().create_future())
        try:
            self._loop.keep_queued(request)
            if self._enlist(waiter):
                await waiter.future
        except BaseException:
            self._loop.cancel(request)
            raise

    def _enlist(self, waiter: _Waiter) -> bool:
        """Have the thread drive `waiter`'s request, and wake it. Return False if it is due already."""
        with self._lock.held:
            if waiter.request.finish_reason:
                return False
            if self._thread is None or not self._thread.is_alive():
                # A forked child has neither the thread nor those that it served.
                self._driven = set()
                self._waiters = []
                # As a daemon, it could be inside a kernel while Python exits and frees the weights.
                self._thread = threading.Thread(target=self._drive, name="tensorglass-driver", daemon=False)
                self._thread.start()
            self._driven.add(waiter.request)
            if waiter.is_due:
                return False
            self._waiters.append(waiter)
            return True

    def _drive(self) -> None:
        has_work = True
        while has_work:
            self._step()
            with self._lock.held:
                due = [waiter for waiter in self._waiters if waiter.is_due]
                self._waiters = [waiter for waiter in self._waiters if waiter not in due]
                self._driven = {request for request in self._driven if not request.finish_reason}
                has_work = bool(self._driven or self._waiters)
                if not has_work:
                    self._thread = None
            self._wake(due)

    def _step(self) -> None:
        try:
            self._loop.step()
        except BaseException as error:
            # The loop gives an error to its requests. It would retry after an interrupt, but no signal lands here.
            if is_interrupt(error):
                with self._lock.held:
                    requests = list(self._driven)
                self._loop.fail(RuntimeError(f"An iteration was ended by {error!r}."), *requests)

    def _wake(self, due: list[_Waiter]) -> None:
        """Wake each event loop once. With a call for each waiter, it would take the GIL from this thread as often."""
        by_event_loop: dict[asyncio.AbstractEventLoop, list[_Waiter]] = {}
        for waiter in due:
            by_event_loop.setdefault(waiter.future.get_loop(), []).append(waiter)
        for event_loop, waiters in by_event_loop.items():
            try:
                event_loop.call_soon_threadsafe(_resume, waiters)
            except RuntimeError:  # It was closed, and its tasks will never go on.
                self._loop.cancel(*(waiter.request for waiter in waiters))


def _resume(waiters: list[_Waiter]) -> None:
    for waiter in waiters:
        if not waiter.future.done():
            waiter.future.set_result(None)
