"""What the calls on one stream share. The stream keeps them in order, so they need only one arena."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tensorglass.backends.cuda.driver import DeviceDriver, Memory
from tensorglass.backends.cuda.runtime.executable import DeviceFrame
from tensorglass.system.locks import Lock

# Each holds a copy of its inputs and outputs, and its libraries' scratch space.
MAX_GRAPHS = 16
MAX_SEEN = 64


@dataclass(frozen=True)
class CapturedCall:
    frame: DeviceFrame
    replay: Callable[[], None]


class Workspace:
    """A call is captured only when it has been `seen` before, so shapes that never return cost no graph."""

    def __init__(self, driver: DeviceDriver) -> None:
        self._driver, self._arena = driver, driver.allocate(0)
        self.turn = Lock()  # Or two threads' launches would interleave.
        self.graphs: OrderedDict[Hashable, CapturedCall] = OrderedDict()
        self.seen: OrderedDict[Hashable, None] = OrderedDict()

    def arena(self, size: int) -> Memory:
        if size > len(self._arena):
            self.graphs.clear()  # They point into the old one.
            self._arena = self._driver.allocate(0)  # That goes first, so that the two never add up.
            self._arena = self._driver.allocate(size)
        return self._arena

    def remember(self, key: Hashable, captured: CapturedCall | None) -> None:
        _keep(self.seen, key, None, MAX_SEEN)
        if captured:
            _keep(self.graphs, key, captured, MAX_GRAPHS)


def _keep(latest: OrderedDict[Hashable, Any], key: Hashable, value: Any, limit: int) -> None:
    latest[key] = value
    latest.move_to_end(key)
    if len(latest) > limit:
        latest.popitem(last=False)
