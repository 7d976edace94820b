"""Keeps the arena and the captured CUDA graphs that an engine's calls on one stream share."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from tensorglass.backends.cuda.driver import DeviceDriver, Memory
from tensorglass.backends.cuda.runtime.graphs import CapturedCall
from tensorglass.system.locks import Lock

# Each graph holds a copy of its inputs and outputs, and its libraries' scratch space.
MAX_GRAPHS = 16
MAX_SEEN = 64


class Workspace:
    """The arena and the CUDA graphs of one stream. The stream runs its calls in order, so one arena serves them all.

    A call is captured only if its key is already in `seen`, so shapes that never come again cost no graph.
    """

    def __init__(self, driver: DeviceDriver) -> None:
        self._driver = driver
        self._arena = driver.allocate(0)
        self.lock = Lock()  # Held during a call, or two threads' launches would interleave.
        self.graphs: OrderedDict[Hashable, CapturedCall] = OrderedDict()
        self.seen: OrderedDict[Hashable, None] = OrderedDict()

    def arena(self, size: int) -> Memory:
        """Return an arena of at least `size` bytes. If it has to grow, all captured graphs are dropped."""
        if size > len(self._arena):
            self.graphs.clear()  # They point into the old one.
            self._arena = self._driver.allocate(0)  # That is freed first, so that the two never add up.
            self._arena = self._driver.allocate(size)
        return self._arena

    def remember(self, key: Hashable, captured: CapturedCall | None) -> None:
        """Record that a call with `key` was just made, and cache its graph if it has one."""
        _put_in_lru(self.seen, key, None, MAX_SEEN)
        if captured:
            _put_in_lru(self.graphs, key, captured, MAX_GRAPHS)


def _put_in_lru(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
    """Make `key` the most recently used entry of `cache`, and evict the least recently used if there are too many."""
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > limit:
        cache.popitem(last=False)
