"""Tells an interrupt, which belongs to the thread that it lands in, from an error, which belongs to a request."""

import signal
import traceback


def is_interrupt(exception: BaseException) -> bool:
    """Tell whether `exception` came from outside the work at hand, as Ctrl-C or a timeout by `SIGALRM` does."""
    if not isinstance(exception, Exception) or isinstance(exception, InterruptedError):
        return True
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    handler_code = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in handler_code for frame, _ in traceback.walk_tb(exception.__traceback__))
