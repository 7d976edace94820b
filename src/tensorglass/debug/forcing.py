"""Tells the error that a layer makes from the error that it inherits.

The production program runs a second time, and each named tensor is replaced by the reference's as soon as it has been
read. So every step works on the reference's inputs, in its own buffers.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.debug.capture import Capture, Selection
from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Leaf
from tensorglass.ir.sizes import evaluate, product
from tensorglass.memory.index_maps import write_view
from tensorglass.program.program import KernelStep, Placement, Storage
from tensorglass.runtime.stepping import SteppedCall


class Forcing(Capture):
    """`expected` has only tensors of the right shape."""

    def __init__(
        self, locator: TensorLocator, expected: Mapping[str, Array], keep: Callable[[str, Array], Any]
    ) -> None:
        self._atlas, self._expected = locator, expected
        # An unstored value can stand in for its node if it has all the node's elements.
        unstored = (
            (locator.tensors[name], name) for name in expected if locator.tensors[name].node not in locator.places
        )
        self._stand_ins = {at.node: name for at, name in unstored if _covers(at)}
        super().__init__(Selection(locator, list(expected), list(self._stand_ins)), keep)
        writable = (Storage.ARENA, Storage.OUTPUT, Storage.ADOPTED)
        self.forced = {
            name: at
            for name, at in self.selection.stored.items()
            if locator.program.buffers[at.buffer].storage in writable
        }

    def begin(self, call: SteppedCall) -> None:
        super().begin(call)
        for node, name in self._stand_ins.items():
            self.sources[node] = whole = np.zeros(
                [evaluate(n, call.layout.sizes) for n in node.shape], node.dtype.numpy
            )
            memory = whole.reshape(-1).view(np.uint8)
            write_view(memory, node.type, self._atlas.tensors[name].view, call.layout.sizes, self._expected[name])

    def taken(self, steps: int) -> None:
        for name, at in self.selection.by_step.get(steps, ()):
            if name in self.forced:
                self.call.write(at, self._expected[name])


def _covers(at: Alias) -> bool:
    moved = at.view.keeps_order(at.node.type) or sorted(map(str, at.view.index)) == sorted(
        map(str, identity(at.view.shape))
    )
    return moved and product(at.view.shape) == at.node.type.count and not isinstance(at.node.op, Leaf)


def steps_of(locator: TensorLocator, place: Placement, forced: Sequence[Placement]) -> list[int]:
    """The kernel steps that lead to `place` from the nearest values that were replaced."""
    replaced, needed, found = {(at.buffer, at.steps - 1) for at in forced}, {place.buffer}, list[int]()
    for number in reversed(range(place.steps)):
        step = locator.program.steps[number]
        if step.buffers[0] in needed:
            if not isinstance(step, KernelStep) or (found and (step.buffers[0], number) in replaced):
                needed.remove(step.buffers[0])
            else:
                found.append(number)
                needed.update(step.buffers[1:])
    return found[::-1]


class Origins:
    """Which source line and which kernels each layer belongs to."""

    def __init__(self, locator: TensorLocator, forced: Sequence[Placement]) -> None:
        self._atlas, self._forced = locator, forced
        # For an unstored value, the stored one whose kernel has it fused in.
        self._fused_into: dict[Node, Placement] = {}
        for at in locator.outputs.values():
            self._fused_into[at.node] = locator.place_of(at) or Placement(0, at.view)
        for node in reversed(locator.graph.nodes):
            if home := locator.places[node] if locator.is_computed_by_calls(node) else self._fused_into.get(node):
                self._fused_into |= dict.fromkeys(node.inputs, home)

    def of(self, name: str) -> dict[str, Any]:
        locator = self._atlas
        alias = locator.tensors[name]
        place, source = locator.place_of(alias), alias.node.sources[0]
        home = place or self._fused_into.get(alias.node)
        steps = [locator.program.steps[n] for n in steps_of(locator, home, self._forced)] if home else []
        return {
            "module": re.sub(r"(@\d+)?([:#]\d+)?$", "", name)
            if name in locator.graph.names and source.line
            else source.module,
            "file": source.file,
            "line": source.line,
            "kernels": tuple(step.symbol for step in steps if isinstance(step, KernelStep)),
            "recomputed": place is None,
        }
