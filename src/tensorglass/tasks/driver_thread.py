"""Runs a request loop in the background, for callers that can't block to wait for a request, as a server's can't."""

import contextlib
import queue
import threading
from typing import Any

from tensorglass.tasks.loop import RequestLoop

# An interrupt in another thread can lose a wake-up call. The driver then finds the work after this long.
POLL_SECONDS = 1


class DriverThread:
    """A thread that runs a loop's iterations whenever there are requests, from now until `close`.

    It does not suit a model with several ranks, since each would see its requests arrive at other iterations.
    """

    def __init__(self, loop: RequestLoop[Any]) -> None:
        self._loop = loop
        self._is_closing = False
        # Unlike `threading.Event`, this is built in, so Ctrl-C in a submitting thread can't leave it locked.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drive, name="tensorglass-driver", daemon=True)
        loop.on_submit = self._wake
        self._thread.start()

    def close(self) -> None:
        """Finish the requests that are queued, and then end the thread."""
        self._is_closing = True
        self._wake()
        self._thread.join()
        self._loop.on_submit = None

    def _wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def _drive(self) -> None:
        while True:
            # This is read first, so that a request which was queued before `close` is found by the step.
            is_closing = self._is_closing
            if self._step():
                continue
            if is_closing:
                return
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=POLL_SECONDS)

    def _step(self) -> bool:
        try:
            return self._loop.step()
        except Exception:  # The loop has given the error to the requests that it held.
            return True
