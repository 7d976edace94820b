"""Faults in a large block of memory on another core, before its exact size is known."""

import contextlib
import threading

from tensorglass.errors import OutOfMemory
from tensorglass.system.free_memory import available_memory
from tensorglass.system.pages import HUGE_PAGE, PAGE, Pages

# A smaller block is faulted in within about ten milliseconds.
MIN_BYTES = 16 << 20
# Winograd's weights, say, may make the block this many times as large as expected. The excess is only addresses.
MAX_GROWTH = 2
# The thread looks whether it should stop after each piece of this size.
PIECE_BYTES = 4 * HUGE_PAGE


class PrefaultedPages:
    """A block whose first `expected` bytes another thread touches, until it is taken.

    The system's zeroing of new pages is most of the time that packing weights takes, and tracing leaves a core idle.
    Nothing is touched if `expected` is small, or if memory is so short that a wrong guess could matter.
    """

    def __init__(self, expected: int) -> None:
        self._pages: Pages | None = None
        self._is_taken = False
        self._thread = threading.Thread(target=self._touch, args=(expected,), name="tensorglass pages", daemon=True)
        if expected >= MIN_BYTES and available_memory() > 2 * MAX_GROWTH * expected:
            with contextlib.suppress(OutOfMemory, RuntimeError):  # The process may be allowed no more threads.
                self._pages = Pages(MAX_GROWTH * expected)
                self._thread.start()

    def _touch(self, size: int) -> None:
        for start in range(0, size, PIECE_BYTES):
            if self._is_taken or self._pages is None:
                return
            self._pages.bytes[start : start + PIECE_BYTES : PAGE] = 0  # NumPy does this without the GIL.

    def take(self, size: int) -> Pages:
        """Give `size` zeroed bytes: the prefaulted ones the first time, if they suffice, and otherwise new ones."""
        self._is_taken = True
        if self._thread.is_alive():
            self._thread.join()
        pages = self._pages
        self._pages = None
        if pages is not None and size <= pages.size:
            pages.truncate(size)
            return pages
        del pages  # It is freed before another is mapped.
        return Pages(size)
