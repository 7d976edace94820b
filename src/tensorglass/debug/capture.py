"""Copies selected tensors out of one call, each right after the step that completes it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array, Rematerializer
from tensorglass.ir.graph import Alias, Node
from tensorglass.program.program import Placement
from tensorglass.runtime.stepping import Observer, SteppedCall


class Selection:
    """A plan for capturing the named tensors: which to copy after each step, and which to rematerialize.

    It is made once and serves every call. `also_given` are nodes whose values the caller supplies, so that
    rematerialization starts from them too.

    Attributes:
        stored: The placement of each selected tensor that lies in a buffer.
        rematerialized: The other selected tensors, which fusion never stores.
        targets: The distinct values of `rematerialized`, in the order in which `rematerializer` returns them.
        stored_by_step: The items of `stored`, by how many steps have run when they are ready.
        sources_by_step: Likewise, the stored values that `rematerializer` reads.
    """

    def __init__(self, locator: TensorLocator, names: Sequence[str], also_given: Sequence[Node] = ()) -> None:
        self.names = names
        self.stored: dict[str, Placement] = {}
        self.rematerialized: dict[str, Alias] = {}
        for name in names:
            alias = locator.tensors[name]
            if placement := locator.placement_of(alias):
                self.stored[name] = placement
            else:
                self.rematerialized[name] = alias

        self.stored_by_step: dict[int, list[tuple[str, Placement]]] = defaultdict(list)
        for name, placement in self.stored.items():
            self.stored_by_step[placement.steps].append((name, placement))

        self.targets = list(dict.fromkeys(self.rematerialized.values()))
        self.rematerializer: Rematerializer | None = None
        self.sources_by_step: dict[int, list[tuple[Node, Placement]]] = defaultdict(list)
        if self.targets:
            self.rematerializer = locator.rematerializer(self.targets, also_given)
            for node in filter(locator.is_stored_by_call, self.rematerializer.given):
                placement = locator.placements[node]
                self.sources_by_step[placement.steps].append((node, placement))


class Capture(Observer):
    """An observer that passes a copy of each selected tensor to `keep(name, array)`.

    If the call fails, `keep` gets only the tensors that had been stored by then, and nothing is rematerialized.
    """

    def __init__(self, selection: Selection, keep: Callable[[str, Array], Any]) -> None:
        self.selection = selection
        self.keep = keep
        self.sources: dict[Node, Array] = {}  # The rematerializer's inputs.

    def begin(self, call: SteppedCall) -> None:
        super().begin(call)
        self._capture(0)

    def after(self, step: int) -> None:
        self._capture(self.call.next_step)

    def end(self, error: BaseException | None) -> None:
        if error is None:
            self._rematerialize()

    def after_capture(self, steps: int) -> None:
        """Let a subclass act once the tensors that are ready after `steps` steps have been passed to `keep`.

        The rematerializer's inputs are read afterwards, so they reflect what the subclass writes.
        """

    def _capture(self, steps: int) -> None:
        """Copy out the tensors that become ready once `steps` steps have run."""
        copies: dict[Placement, Array] = {}  # Several names may refer to one tensor.
        for name, placement in self.selection.stored_by_step.get(steps, ()):
            if placement not in copies:
                copies[placement] = self.call.read(placement)
            self.keep(name, copies[placement])
        self.after_capture(steps)
        for node, placement in self.selection.sources_by_step.get(steps, ()):
            self.sources[node] = self.call.read(placement)

    def _rematerialize(self) -> None:
        """Compute the selected tensors that were never stored, and pass them to `keep`."""
        selection = self.selection
        if selection.rematerializer is None:
            return
        arrays = selection.rematerializer.run(self.sources, self.call.layout.sizes)
        values = dict(zip(selection.targets, arrays, strict=True))
        for name, alias in selection.rematerialized.items():
            self.keep(name, values[alias])
