"""Holds back Ctrl-C and its relatives while something is written that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# The signals whose Python handlers commonly raise: Ctrl-C, a request to exit, and a timeout.
_DEFERRED = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Put off the Python handlers of Ctrl-C, SIGTERM and SIGALRM until the block has ended.

    The handlers are swapped, since blocking a signal would only have the system deliver it through another thread.
    """
    if threading.current_thread() is not threading.main_thread():  # No other thread runs handlers.
        yield
        return
    handlers = {number: handler for number in _DEFERRED if callable(handler := signal.getsignal(number))}
    pending: dict[int, FrameType | None] = {}
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            pending[number] = frame
        else:  # Another signal has cut the restoring short.
            handlers[signal.Signals(number)](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:  # The block may have installed a handler of its own.
                signal.signal(number, handler)
        with contextlib.ExitStack() as deliveries:  # Each handler runs, even if an earlier one raises.
            while pending:
                deliveries.callback(defer, *pending.popitem())
