"""Copies chosen tensors out of one call, each between the two production steps where it is whole."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array
from tensorglass.ir.graph import Node
from tensorglass.program.program import Placement
from tensorglass.runtime.stepping import Observer, SteppedCall


class Selection:
    """Worked out once for a set of names. `also_given` are nodes at which recipes stop, whose values the caller has."""

    def __init__(self, locator: TensorLocator, names: Sequence[str], also_given: Sequence[Node] = ()) -> None:
        self.names = names
        self.stored = {name: at for name in names if (at := locator.place_of(locator.tensors[name]))}
        self.recomputed = {name: locator.tensors[name] for name in names if name not in self.stored}
        self.wanted = list(dict.fromkeys(self.recomputed.values()))
        self.side = locator.rematerializer(self.wanted, also_given) if self.wanted else None
        self.by_step: dict[int, list[tuple[str, Placement]]] = defaultdict(list)
        self.sources_by_step: dict[int, list[tuple[Node, Placement]]] = defaultdict(list)
        for name, at in self.stored.items():
            self.by_step[at.steps].append((name, at))
        for node in self.side.given if self.side else ():
            if locator.is_computed_by_calls(node):
                self.sources_by_step[locator.places[node].steps].append((node, locator.places[node]))


class Capture(Observer):
    """Hands each array to `keep`. If the call fails, there are only those that had been stored by then."""

    def __init__(self, selection: Selection, keep: Callable[[str, Array], Any]) -> None:
        self.selection, self.keep = selection, keep
        self.sources: dict[Node, Array] = {}
        self._taken = -1

    def begin(self, call: SteppedCall) -> None:
        super().begin(call)
        self._take(0)

    def after(self, step: int) -> None:
        self._take(step + 1)

    def end(self, error: Exception | None) -> None:
        selection = self.selection
        if error is None:
            self._take(len(self.call.program.steps))  # A branch may have skipped the last step.
        if error is None and selection.side:
            values = dict(zip(selection.wanted, selection.side.run(self.sources, self.call.layout.sizes), strict=True))
            for name, alias in selection.recomputed.items():
                self.keep(name, values[alias])

    def _take(self, steps: int) -> None:
        if steps > self._taken:
            self._taken, copies = steps, {}
            for name, at in self.selection.by_step.get(steps, ()):
                if at not in copies:
                    copies[at] = self.call.read(at)
                self.keep(name, copies[at])
            self.taken(steps)
            self.sources |= {node: self.call.read(at) for node, at in self.selection.sources_by_step.get(steps, ())}

    def taken(self, steps: int) -> None:
        """Called once the named tensors that are ready after so many steps have been kept."""
