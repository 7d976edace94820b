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
from tensorglass.debug.trial import Trial
from tensorglass.ir.control import ReadSize
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Leaf
from tensorglass.ir.sizes import Symbol, evaluate, product
from tensorglass.memory.index_maps import write_view
from tensorglass.program.program import Storage
from tensorglass.runtime.checks import LateGuardFailed

_WRITABLE = (Storage.ARENA, Storage.OUTPUT, Storage.ADOPTED, Storage.GROWING)


class TeacherForcing(Capture):
    """An observer that captures each tensor named in `expected`, and then overwrites it with the expected value.

    Attributes:
        forced: The placement of each tensor that is overwritten.
        misfits: The tensors whose late sizes turned out not to be the expected ones. If there are any, nothing is
            rematerialized.
    """

    def __init__(
        self, locator: TensorLocator, expected: Mapping[str, Array], keep: Callable[[str, Array], Any]
    ) -> None:
        self._locator = locator
        self.expected = expected
        self.misfits: set[str] = set()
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

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            return
        self.misfits.update(name for name in self.expected if not self._fits(name))
        if self.misfits:
            return
        sizes = self.call.layout.sizes
        for node, name in self._substitutes.items():
            self.sources[node] = _node_value(self._locator.tensors[name], self.expected[name], sizes)
        super().end(error)

    def after_capture(self, steps: int) -> None:
        for name, placement in self.selection.stored_by_step.get(steps, ()):
            if name in self.forced and self._fits(name):
                self.call.write(placement, self.expected[name])

    def _fits(self, name: str) -> bool:
        return (
            tuple(map(self.call.layout.evaluate, self._locator.tensors[name].view.shape)) == self.expected[name].shape
        )


def run_forced(trial: Trial, expected: Mapping[str, Array], keep: Callable[[str, Array], Any]) -> TeacherForcing:
    """Run a trial under teacher forcing, and again without the tensors whose shapes turn out not to fit.

    The reference's data may give sizes that the program can't take. Then nothing that decides a size is forced.
    """
    locator = trial.locator
    while True:
        forcing = TeacherForcing(locator, expected, keep)
        try:
            trial.run(forcing)
        except LateGuardFailed:
            deciding = set(locator.graph.needed_by(x for x in locator.graph.nodes if isinstance(x.op, ReadSize)))
            forcing.misfits = {name for name in expected if locator.tensors[name].node in deciding}
            if not forcing.misfits:
                raise
        if not forcing.misfits:
            return forcing
        expected = {name: x for name, x in expected.items() if name not in forcing.misfits}


def recompute_past_unstored(
    trial: Trial, expected: Mapping[str, Array], forcing: TeacherForcing, keep: Callable[[str, Array], Any]
) -> None:
    """Compute apart, from the expected tensors before it, each tensor that a finished `forcing` could not isolate.

    Those follow a tensor that fusion never stores, and so have inherited its error. In a quantized model that is large
    enough to hide their own.
    """
    locator = trial.locator
    aliases = {name: locator.tensors[name] for name in expected}
    known = {alias.node: name for name, alias in aliases.items() if _covers_computed_node(alias)}
    unforced = {node for node, name in known.items() if name not in forcing.forced}
    tainted: set[Node] = set()
    for node in locator.graph.nodes:
        if any(x in unforced or (x in tainted and x not in known) for x in node.inputs):
            tainted.add(node)
    tainted &= locator.recomputable(known)
    targets = list(dict.fromkeys(alias for alias in aliases.values() if alias.node in tainted))
    if not targets:
        return
    rematerializer = locator.rematerializer(targets, also_given=known, steps=0)
    sizes = forcing.call.layout.sizes
    values = dict(zip(locator.graph.inputs, trial.inputs(), strict=True))
    values |= {node: _node_value(aliases[name], expected[name], sizes) for node, name in known.items()}
    results = dict(zip(targets, rematerializer.run(values, sizes), strict=True))
    for name, alias in aliases.items():
        if alias in results:
            keep(name, results[alias])


def _node_value(alias: Alias, tensor: Array, sizes: dict[Symbol, int]) -> Array:
    """Give the value of `alias.node`, from that of a view that covers it."""
    node = alias.node
    value = np.zeros([evaluate(n, sizes) for n in node.shape], node.dtype.numpy)
    write_view(value.reshape(-1).view(np.uint8), node.type, alias.view, sizes, tensor)
    return value


def _covers_computed_node(alias: Alias) -> bool:
    """Tell whether `alias` is a reshape or a transpose of all the elements of a node that is not a leaf."""
    view = alias.view
    node = alias.node
    is_reshape = view.keeps_order(node.type)
    is_transpose = sorted(map(str, view.index)) == sorted(map(str, identity(view.shape)))
    has_every_element = product(view.shape) == node.type.count
    return (is_reshape or is_transpose) and has_every_element and not isinstance(node.op, Leaf)
