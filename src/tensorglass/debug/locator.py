"""Where each of a model's tensors can be found: in a buffer once some step has run, or by a recipe from such."""

import difflib
import fnmatch
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

from tensorglass.debug.rematerialization import Rematerializer
from tensorglass.engine.instance import Instance
from tensorglass.errors import UnknownKey
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import HostCall, Input, ViewOp, Weight
from tensorglass.program.program import BranchStep, Placement, Storage

# Each holds a copy of the weights that it needs.
MAX_REMATERIALIZERS = 64


class TensorLocator:
    """`tensors` has the inputs, the modules' outputs and the outputs. A module keeps its name if another wants it."""

    def __init__(self, instance: Instance, output_names: Sequence[str]) -> None:
        self.model, self.graph, self.program = instance.model, instance.traced(), instance.runner.program
        self.weights, self.backend, self.options = instance.weights, instance.backend.host, instance.options
        graph, program = self.graph, self.program
        self.order = {node: n for n, node in enumerate(graph.nodes)}
        branches = [(n, step.target) for n, step in enumerate(program.steps) if isinstance(step, BranchStep)]
        # What a branch may skip is recomputed, since the model itself may have needed it.
        skippable = {n + 1 for first, end in branches for n in range(first, end)}
        self.places = {graph.nodes[n]: at for n, at in program.values.items() if at.steps not in skippable}
        self._rematerializers: dict[object, Rematerializer] = {}

        lost: set[Node] = set()  # Only PyTorch could recompute these.
        for node in graph.nodes:
            if isinstance(node.op, HostCall) or (node not in self.places and not lost.isdisjoint(node.inputs)):
                lost.add(node)
        modules = {name: at for name, at in graph.names.items() if at.node not in lost}
        given = [(node.op.name, Alias.of(node)) for node in graph.inputs if isinstance(node.op, Input)]
        self.inputs = {name + "@input" * (name in modules): at for name, at in given}
        self.outputs: dict[str, Alias] = {}
        self.output_numbers: dict[str, int] = {}
        self._output_places: dict[Alias, Placement] = {}
        for n, (name, node, order) in enumerate(
            zip(output_names, graph.outputs, instance.runner.signature.output_orders, strict=True)
        ):
            if not isinstance(node.op, HostCall):
                shape = tuple(node.shape[order.index(axis)] for axis in range(node.rank))
                back = ViewOp(tuple(identity(shape)[axis] for axis in order), shape)
                alias = Alias(node, back).moved_to(node)
                name += "@output" * ((self.inputs | modules).get(name, alias) != alias)
                self.outputs[name], self.output_numbers[name] = alias, n
                self._output_places[alias] = Placement(program.outputs[n], back, len(program.steps))
        self.tensors = self.inputs | modules | self.outputs

    def select(self, patterns: Iterable[str], missing_ok: bool = False) -> list[str]:
        """In the model's order. A name stands for itself, even if it has brackets."""
        chosen: set[str] = set()
        for pattern in patterns:
            found = (
                [pattern] if pattern in self.tensors else [x for x in self.tensors if fnmatch.fnmatchcase(x, pattern)]
            )
            if not found and not missing_ok:
                endings = [name for name in self.tensors if fnmatch.fnmatchcase(name, f"*.{pattern}")]
                close = endings[:3] or difflib.get_close_matches(pattern, self.tensors, 3)
                hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else "engine.tensor_names lists them."
                raise UnknownKey(f"No tensor of {self.model} is named '{pattern}'. {hint}")
            chosen.update(found)
        return [name for name in self.tensors if name in chosen]

    def place_of(self, alias: Alias) -> Placement | None:
        at = self.places.get(alias.node)
        return self._output_places.get(alias) if at is None else at.narrowed(alias.view)

    def is_computed_by_calls(self, node: Node, steps: float = math.inf) -> bool:
        """Whether each call puts it in a buffer. What was folded into the weights is recomputed from them."""
        at = self.places.get(node)
        return at is not None and at.steps <= steps and self.program.buffers[at.buffer].storage is not Storage.WEIGHT

    def cone(self, roots: Collection[Node], is_given: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
        """The nodes that compute `roots`, in order, and the given ones that they start from."""
        inside, given, pending = set(roots), set(), list(roots)
        while pending:
            for operand in pending.pop().inputs:
                if is_given(operand) and not isinstance(operand.op, Weight):
                    given.add(operand)
                elif operand not in inside:
                    inside.add(operand)
                    pending.append(operand)
        return sorted(inside, key=self.order.__getitem__), sorted(given, key=self.order.__getitem__)

    def rematerializer(
        self, wanted: Sequence[Alias], also_given: Collection[Node] = (), steps: float = math.inf
    ) -> Rematerializer:
        """It starts from the nearest values that are stored within so many `steps`, and from `also_given`."""
        key = (tuple(wanted), frozenset(also_given), steps)
        if (found := self._rematerializers.get(key)) is None:
            inside, given = self.cone(
                {at.node for at in wanted}, lambda x: x in key[1] or self.is_computed_by_calls(x, steps)
            )
            found = Rematerializer(self.model, inside, given, wanted, self.weights, self.backend, self.options)
            self._rematerializers = dict(list(self._rematerializers.items())[1 - MAX_REMATERIALIZERS :]) | {key: found}
        return found


_locators: weakref.WeakKeyDictionary[Instance, TensorLocator] = weakref.WeakKeyDictionary()


def locator_of(instance: Instance, output_names: Sequence[str]) -> TensorLocator:
    """Give an instance's locator, which is made on first use and lives as long as the instance."""
    if instance not in _locators:
        _locators[instance] = TensorLocator(instance, output_names)
    return _locators[instance]
