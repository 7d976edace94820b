"""Separates the error that a layer makes from the error that it inherits, by teacher forcing.

The production program runs a second time, and each named tensor is replaced by the reference's as soon as it has been
read. So every step works on the reference's inputs, in its own buffers.
"""

from collections.abc import Callable, Mapping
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
from tensorglass.program.program import Storage
from tensorglass.runtime.stepping import SteppedCall

_WRITABLE = (Storage.ARENA, Storage.OUTPUT, Storage.ADOPTED)


class TeacherForcing(Capture):
    """An observer that captures each tensor named in `expected`, and then overwrites it with the expected value.

    Each expected value must have the shape of the engine's tensor.

    Attributes:
        forced: The placement of each tensor that is overwritten.
    """

    def __init__(
        self, locator: TensorLocator, expected: Mapping[str, Array], keep: Callable[[str, Array], Any]
    ) -> None:
        self._locator = locator
        self._expected = expected
        # An unstored node has no buffer to overwrite, but rematerialization can start from the reference's tensor in
        # its place, if that has all the node's elements.
        self._substitutes: dict[Node, str] = {}
        for name in expected:
            alias = locator.tensors[name]
            if alias.node not in locator.placements and _covers_computed_node(alias):
                self._substitutes[alias.node] = name
        super().__init__(Selection(locator, list(expected), also_given=list(self._substitutes)), keep)
        self.forced = {
            name: placement
            for name, placement in self.selection.stored.items()
            if locator.program.buffers[placement.buffer].storage in _WRITABLE
        }

    def begin(self, call: SteppedCall) -> None:
        super().begin(call)
        sizes = call.layout.sizes
        for node, name in self._substitutes.items():
            value = np.zeros([evaluate(n, sizes) for n in node.shape], node.dtype.numpy)
            memory = value.reshape(-1).view(np.uint8)
            write_view(memory, node.type, self._locator.tensors[name].view, sizes, self._expected[name])
            self.sources[node] = value

    def after_capture(self, steps: int) -> None:
        for name, placement in self.selection.stored_by_step.get(steps, ()):
            if name in self.forced:
                self.call.write(placement, self._expected[name])


def _covers_computed_node(alias: Alias) -> bool:
    """Tell whether `alias` is a reshape or a transpose of all the elements of a node that is not a leaf."""
    view = alias.view
    node = alias.node
    is_reshape = view.keeps_order(node.type)
    is_transpose = sorted(map(str, view.index)) == sorted(map(str, identity(view.shape)))
    has_every_element = product(view.shape) == node.type.count
    return (is_reshape or is_transpose) and has_every_element and not isinstance(node.op, Leaf)
