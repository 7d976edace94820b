"""Finds a model's named tensors in its compiled program: in a buffer after some step, or else by rematerialization."""

import difflib
import fnmatch
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

from tensorglass.debug.placements import ControlFlow
from tensorglass.debug.rematerialization import Rematerializer
from tensorglass.engine.instance import Instance
from tensorglass.errors import UnknownKey
from tensorglass.ir.control import Control, late_symbols_in
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import HostCall, Input, State, ViewOp, Weight
from tensorglass.program.program import Placement, Storage

# How many rematerializers a locator caches. Each holds a copy of the weights that it needs.
MAX_REMATERIALIZERS = 64


class TensorLocator:
    """Maps the names of one instance's tensors to nodes of the traced graph, and those nodes to buffers.

    Attributes:
        tensors: The inputs, the modules' outputs and the outputs, by name. Where names clash, a module keeps its own,
            and the input or the output gets the suffix `@input` or `@output`.
        output_numbers: Each named output's position among the model's flattened results.
        placements: Where each traced node lies that every call stores once. One that a branch may skip is
            rematerialized instead, since the model itself may have needed it.
        order: Each traced node's position in the graph.
    """

    def __init__(self, instance: Instance, output_names: Sequence[str]) -> None:
        self.model = instance.model
        self.graph = instance.traced()
        self.program = instance.runner.program
        self.weights = instance.weights
        self.backend = instance.backend.host
        self.options = instance.options
        self.order = {node: n for n, node in enumerate(self.graph.nodes)}
        self._control_flow = ControlFlow(self.program)
        self.placements = self._control_flow.placements(self.graph)
        self._rematerializers: dict[object, Rematerializer] = {}
        self._output_placements: dict[Alias, Placement] = {}

        recomputable = self.recomputable(self.placements)
        modules = {
            name: alias
            for name, alias in self.graph.names.items()
            if not isinstance(alias.node.op, HostCall)
            and (alias.node in recomputable or self.placement_of(alias))
            and self._control_flow.has_sizes([*late_symbols_in(alias.view)])
        }
        self.inputs: dict[str, Alias] = {}
        for node in self.graph.inputs:
            if isinstance(node.op, Input):
                name = f"{node.op.name}@input" if node.op.name in modules else node.op.name
                self.inputs[name] = Alias.of(node)
        self.outputs: dict[str, Alias] = {}
        self.output_numbers: dict[str, int] = {}
        self._add_outputs(output_names, instance.runner.signature.output_orders, self.inputs | modules)
        self.tensors = self.inputs | modules | self.outputs

    def _add_outputs(self, names: Sequence[str], axis_orders: Sequence[Sequence[int]], named: dict[str, Alias]) -> None:
        """Name and locate the model's tensor outputs. `named` has the names that are already in use.

        The graph gives each output with its axes in memory order, so a view transposes them back to the model's.
        """
        for number, (name, node, order) in enumerate(zip(names, self.graph.outputs, axis_orders, strict=True)):
            if isinstance(node.op, HostCall):
                continue
            shape = tuple(node.shape[order.index(axis)] for axis in range(node.rank))
            transpose = ViewOp(tuple(identity(shape)[axis] for axis in order), shape)
            alias = Alias(node, transpose).moved_to(node)
            if name in named and named[name] != alias:
                name += "@output"
            self.outputs[name] = alias
            self.output_numbers[name] = number
            self._output_placements[alias] = Placement(self.program.outputs[number], transpose, len(self.program.steps))

    def select(self, patterns: Iterable[str], missing_ok: bool = False) -> list[str]:
        """List the tensors' names that match any of the globs, in the model's order.

        A pattern that matches nothing raises `UnknownKey`, unless `missing_ok`.
        """
        chosen: set[str] = set()
        for pattern in patterns:
            # An exact name stands for itself, even if it has brackets.
            matches = [pattern] if pattern in self.tensors else self._names_matching(pattern)
            if not matches and not missing_ok:
                raise UnknownKey(f"No tensor of {self.model} is named '{pattern}'. {self._hint_for(pattern)}")
            chosen.update(matches)
        return [name for name in self.tensors if name in chosen]

    def _names_matching(self, glob: str) -> list[str]:
        return [name for name in self.tensors if fnmatch.fnmatchcase(name, glob)]

    def _hint_for(self, pattern: str) -> str:
        """Suggest up to three names for a pattern that matched none: those that end in it, or else similar ones."""
        similar = self._names_matching(f"*.{pattern}")[:3] or difflib.get_close_matches(pattern, self.tensors, 3)
        if not similar:
            return "engine.tensor_names lists them."
        return f"Did you mean {' or '.join(map(repr, similar))}?"

    def placement_of(self, alias: Alias) -> Placement | None:
        """Find the buffer that holds a tensor and the step after which it is ready, or None if it is never stored."""
        placement = self.placements.get(alias.node)
        sized = placement and self._control_flow.once_sized(placement.narrowed(alias.view))
        return sized or self._output_placements.get(alias)

    def recomputable(self, given: Collection[Node]) -> set[Node]:
        """Find the nodes that a rematerializer can compute, if it has the values of those that are `given`.

        It runs no host call and no loop, and it reads no late size itself.
        """
        found: set[Node] = set()
        for node in self.graph.nodes:
            if isinstance(node.op, HostCall | Control | State) or not self._control_flow.has_sizes(node.late_symbols):
                continue
            if all(x in found or (x in given and not isinstance(x.op, HostCall)) for x in node.inputs):
                found.add(node)
        return found

    def is_stored_by_call(self, node: Node, steps: float = math.inf) -> bool:
        """Tell whether each call has the node's value in a buffer within its first `steps` steps.

        A value that was constant-folded into the weights does not count: it is rematerialized from them.
        """
        placement = self.placements.get(node)
        if placement is None or placement.steps > steps:
            return False
        return self.program.buffers[placement.buffer].storage is not Storage.WEIGHT

    def backward_slice(
        self, roots: Collection[Node], is_given: Callable[[Node], bool]
    ) -> tuple[list[Node], list[Node]]:
        """Walk back from `roots` to the nearest nodes for which `is_given` holds. Weights never count as given.

        Returns the nodes that must be computed and the given ones that they read, each in topological order.
        """
        computed = set(roots)
        given = set()
        pending = list(roots)
        while pending:
            for operand in pending.pop().inputs:
                if is_given(operand) and not isinstance(operand.op, Weight):
                    given.add(operand)
                elif operand not in computed:
                    computed.add(operand)
                    pending.append(operand)
        return sorted(computed, key=self.order.__getitem__), sorted(given, key=self.order.__getitem__)

    def rematerializer(
        self, targets: Sequence[Alias], also_given: Collection[Node] = (), steps: float = math.inf
    ) -> Rematerializer:
        """Compile a program that recomputes `targets`, or take it from the cache.

        It starts from the nearest values that a call stores within its first `steps` steps, and from `also_given`.
        """
        supplied = frozenset(also_given)
        key = (tuple(targets), supplied, steps)
        if cached := self._rematerializers.get(key):
            return cached

        def is_given(node: Node) -> bool:
            return node in supplied or self.is_stored_by_call(node, steps)

        computed, given = self.backward_slice({alias.node for alias in targets}, is_given)
        rematerializer = Rematerializer(self.model, computed, given, targets, self.weights, self.backend, self.options)
        entries = [*self._rematerializers.items(), (key, rematerializer)]
        self._rematerializers = dict(entries[-MAX_REMATERIALIZERS:])
        return rematerializer


_locators: weakref.WeakKeyDictionary[Instance, TensorLocator] = weakref.WeakKeyDictionary()


def locator_of(instance: Instance, output_names: Sequence[str]) -> TensorLocator:
    """Give an instance's locator, which is made on first use and lives as long as the instance."""
    if instance not in _locators:
        _locators[instance] = TensorLocator(instance, output_names)
    return _locators[instance]
