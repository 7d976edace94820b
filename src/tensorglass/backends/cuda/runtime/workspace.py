"""Keeps the arena and the captured CUDA graphs that an engine's calls on one stream share."""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable

from tensorglass.backends.cuda.driver import DeviceDriver, Memory
from tensorglass.backends.cuda.runtime.graphs import CapturedCall
from tensorglass.errors import OutOfMemory
from tensorglass.system.locks import Lock

# Each graph holds a copy of its inputs and outputs.
MAX_GRAPHS = 16
MAX_SEEN = 64
# A capture costs as much as many calls. So a graph gives way to another only once it has sat out this many.
IDLE_CALLS = 4096
CALLS_AFTER_A_FAILED_CAPTURE = 256


class Workspace:
    """The arena and the table of CUDA graphs of one stream. The stream runs its calls in order, so they share memory.

    A call is captured only if its key was seen before, and if the table and `limit` have room for it.
    """

    def __init__(self, driver: DeviceDriver, limit: int | None, uses_libraries: bool) -> None:
        self._driver = driver
        self._limit = limit
        self._uses_libraries = uses_libraries  # Only they allocate from the pool.
        self._arena = driver.allocate(0)
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._calls = 0
        self._next_capture = 0
        self.pool = driver.graph_pool()
        self.graphs: dict[Hashable, CapturedCall] = {}
        self.lock = Lock()  # Held during a call, or two threads' launches would interleave.

    def arena(self, size: int) -> Memory:
        """Return an arena of at least `size` bytes."""
        if size > len(self._arena) and not self._grow_beside_graphs(size):
            self.graphs = {}
            self._arena = self._driver.allocate(0)  # The old one is freed first, so that the two never add up.
            self._arena = self._driver.allocate(size)
        return self._arena

    def _grow_beside_graphs(self, size: int) -> bool:
        """Make a larger arena while the graphs keep theirs, if there is room. It doubles, so that they keep little."""
        doubled = max(size, 2 * len(self._arena))
        if self.graphs and self._has_room(doubled):
            with contextlib.suppress(OutOfMemory):
                self._arena = self._driver.allocate(doubled)
                return True
        return False

    def graph_bytes(self) -> int:
        """Count what the graphs hold besides the current arena: their copies, earlier arenas, and their pool."""
        graphs = list(self.graphs.values())
        earlier_arenas = {id(x.arena): len(x.arena) for x in graphs if x.arena is not self._arena}
        pool = self.pool.size if self.pool and graphs and self._uses_libraries else 0
        return sum(x.copied_bytes for x in graphs) + sum(earlier_arenas.values()) + pool

    def _has_room(self, size: int) -> bool:
        return self._limit is None or len(self._arena) + self.graph_bytes() + size <= self._limit

    def find(self, key: Hashable) -> CapturedCall | None:
        """Count a call with `key`, and give its graph if it has one."""
        self._calls += 1
        graph = self.graphs.get(key)
        if graph:
            graph.last_call = self._calls
        return graph

    def admits(self, key: Hashable, size: int) -> bool:
        """Tell whether to capture a call that has no graph, which takes `size` bytes. It may evict an idle graph."""
        was_seen = key in self._seen
        self._seen[key] = None
        self._seen.move_to_end(key)
        if len(self._seen) > MAX_SEEN:
            self._seen.popitem(last=False)
        if not was_seen or self._calls < self._next_capture:
            return False
        if not self._has_place(size):
            self.graphs = {k: x for k, x in self.graphs.items() if self._calls - x.last_call < IDLE_CALLS}
        return self._has_place(size)

    def _has_place(self, size: int) -> bool:
        # The first graph makes the workspace answer for all that other engines have put into the pool.
        pool = self.pool.size if self.pool and not self.graphs and self._uses_libraries else 0
        return len(self.graphs) < MAX_GRAPHS and self._has_room(size + pool)

    def keep(self, key: Hashable, graph: CapturedCall) -> None:
        graph.last_call = self._calls
        self.graphs[key] = graph

    def give_up(self, key: Hashable) -> None:
        """Record that the capture for `key` failed. Its cause is likely to last, so no other is tried for a while."""
        self.graphs.pop(key, None)
        self._next_capture = self._calls + CALLS_AFTER_A_FAILED_CAPTURE
