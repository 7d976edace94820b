"""What the calls on one stream share. The stream keeps them in order, so they need only one arena."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tensorglass.runtime.device.driver import Driver, Memory
from tensorglass.runtime.device.executable import DeviceFrame
from tensorglass.system.locks import Lock

# Each holds a copy of its inputs and outputs, and its libraries' scratch space.
MAX_GRAPHS = 16


@dataclass(frozen=True)
class CapturedCall:
    frame: DeviceFrame
    replay: Callable[[], None]


class Workspace:
    """`graphs` has None for a call that has been seen once. Most shapes that never come again are never captured."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._arena = driver, driver.allocate(0)
        self.turn = Lock()  # Or two threads' launches would interleave.
        self.graphs: OrderedDict[Hashable, CapturedCall | None] = OrderedDict()

    def arena(self, size: int) -> Memory:
        if size > len(self._arena):
            self.graphs = OrderedDict.fromkeys(self.graphs)  # They point into the old one.
            self._arena = self._driver.allocate(0)  # That goes first, so that the two never add up.
            self._arena = self._driver.allocate(size)
        return self._arena

    def remember(self, key: Hashable, captured: CapturedCall | None) -> None:
        self.graphs[key] = captured
        self.graphs.move_to_end(key)
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)
