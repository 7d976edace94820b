"""Implements `check_finite`: stops at the first step that makes NaN or infinity, and finds the operator that did."""

import enum
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.placements import same_memory, written_by
from tensorglass.debug.rematerialization import Array
from tensorglass.errors import NotFinite
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.operators import Attention, Concat, Full, Leaf, Softmax, ViewOp, Weight
from tensorglass.program.program import KernelStep, Placement
from tensorglass.runtime.stepping import Observer, SteppedCall

# The arithmetic that a mask's minus infinity may pass through on its way to a softmax.
_MASK_ARITHMETIC = (pw.ADD, pw.MINIMUM, pw.MULTIPLY, pw.DIVIDE)


class NonFinite(enum.Flag):
    """The kinds of non-finite value that a tensor holds."""

    NONE = 0
    NAN = enum.auto()
    PLUS_INFINITY = enum.auto()
    MINUS_INFINITY = enum.auto()

    @staticmethod
    def of(array: Any) -> "NonFinite":
        """Scan an array or a scalar for NaN and the infinities."""
        values = np.asarray(array)
        if values.itemsize == 2:
            values = values.astype(np.float32)
        found = NonFinite.NONE
        if np.isfinite(values).all():
            return found
        if np.isnan(values).any():
            found |= NonFinite.NAN
        if (values == math.inf).any():
            found |= NonFinite.PLUS_INFINITY
        if (values == -math.inf).any():
            found |= NonFinite.MINUS_INFINITY
        return found

    def not_inherited_from(self, operands: "NonFinite") -> "NonFinite":
        """Remove the kinds that may just have propagated from the operands. An infinity may have changed its sign."""
        infinities = NonFinite.PLUS_INFINITY | NonFinite.MINUS_INFINITY
        inherited = operands | infinities if operands & infinities else operands
        return self & ~inherited

    def __str__(self) -> str:
        words = {NonFinite.NAN: "NaN", NonFinite.PLUS_INFINITY: "infinity", NonFinite.MINUS_INFINITY: "minus infinity"}
        return " and ".join(words[kind] for kind in self)


def _union(kinds: Iterable[NonFinite]) -> NonFinite:
    return functools.reduce(operator.or_, kinds, NonFinite.NONE)


@dataclass(frozen=True)
class CheckSite:
    """A stored floating-point value to check, with the part of the traced graph that its step computes.

    Attributes:
        fused: The nodes that the step computes, in topological order.
        operands: The stored values that those start from.
    """

    node: Node
    placement: Placement
    fused: list[Node]
    operands: list[Node]


class FiniteCheckPlan:
    """Which values `check_finite` examines and copies after each step. It is made once for a program.

    Attributes:
        masks: The nodes that may hold minus infinity.
        sites: The values to check, by how many steps have run when they are ready.
        operands: Likewise, the values to copy because a site is computed from them.
        last_needed: For each of those, after how many steps its last site is checked.
    """

    def __init__(self, locator: TensorLocator) -> None:
        self.masks = _softmax_masks(locator.graph)
        stored = {node: placement for node, placement in locator.placements.items() if locator.is_stored_by_call(node)}
        checked: dict[Node, Placement] = {}
        for alias in locator.outputs.values():
            if placement := locator.placement_of(alias):
                checked[alias.node] = placement
        checked |= stored

        self.sites: dict[int, list[CheckSite]] = defaultdict(list)
        self.last_needed: dict[Node, int] = {}
        for node in sorted(checked, key=lambda node: (checked[node].steps, locator.order[node])):
            if not node.dtype.is_float or isinstance(node.op, Leaf):
                continue
            placement = checked[node]
            is_stored = functools.partial(locator.is_stored_by_call, steps=placement.steps)
            fused, operands = locator.backward_slice([node], is_stored)
            self.sites[placement.steps].append(CheckSite(node, placement, fused, operands))
            self.last_needed |= dict.fromkeys(operands, placement.steps)

        self.operands: dict[int, list[Node]] = defaultdict(list)
        for node in self.last_needed:
            self.operands[stored[node].steps].append(node)


def _softmax_masks(graph: Graph) -> set[Node]:
    """Find the nodes whose values only ever reach a softmax, where minus infinity is a way to say "ignore"."""
    users = graph.users()
    results = set(graph.results())
    masks: set[Node] = set()

    def uses_as_mask(user: Node, operand: Node) -> bool:
        if isinstance(user.op, Softmax):
            return True
        if isinstance(user.op, Attention):
            return operand not in user.inputs[:3]  # Those are the queries, the keys and the values.
        propagates = isinstance(user.op, ViewOp | Concat | pw.Copy | pw.Cast | pw.Where) or user.op in _MASK_ARITHMETIC
        return propagates and user in masks

    for node in reversed(graph.nodes):
        if node not in results and all(uses_as_mask(user, node) for user in users[node]):
            masks.add(node)
    return masks


class FiniteCheck(Observer):
    """An observer that raises `NotFinite` after the first step that makes NaN or infinity from values without it."""

    def __init__(self, locator: TensorLocator, plan: FiniteCheckPlan) -> None:
        self._locator = locator
        self._plan = plan
        self._operands: dict[Node, Array] = {}  # Copies, since a step may overwrite its operands.

    def begin(self, call: SteppedCall) -> None:
        super().begin(call)
        self._check(0)

    def after(self, step: int) -> None:
        self._check(self.call.next_step)

    def _check(self, steps: int) -> None:
        """Check the values that become ready once `steps` steps have run."""
        for node in self._plan.operands.get(steps, ()):
            self._operands[node] = self.call.read(self._locator.placements[node])
        for site in self._plan.sites.get(steps, ()):
            value = self._operands[site.node] if site.node in self._operands else self.call.read(site.placement)
            if found := NonFinite.of(value):
                self._find_cause(site, found)
        self._operands = {node: x for node, x in self._operands.items() if self._plan.last_needed[node] > steps}

    def _find_cause(self, site: CheckSite, found: NonFinite) -> None:
        """Raise an error for the operator in the site's step that made what was `found`, unless it was inherited."""
        held = {node: NonFinite.of(self._operands[node]) for node in site.operands}
        if found in _union(held.values()):
            return
        for node in site.fused:
            if isinstance(node.op, Full) and node.dtype.is_float:
                held[node] = NonFinite.of(node.op.value)

        # A fallback or a loop can't be looked into, but what is fused before it can.
        recomputable = self._locator.recomputable(site.operands)
        suspects = [
            x for x in site.fused if x in recomputable and x.dtype.is_float and not isinstance(x.op, ViewOp | Full)
        ]
        if suspects:
            rematerializer = self._locator.rematerializer([*map(Alias.of, suspects)], steps=site.placement.steps)
            values = rematerializer.run(self._operands, self.call.layout.sizes)
            held |= dict(zip(suspects, map(NonFinite.of, values), strict=True))
        contributors = _contributors(site, {x: found for x in site.fused if x not in recomputable} | held)
        for node in suspects:
            if node in contributors:
                inherited = _union(held.get(x.base, NonFinite.NONE) for x in node.inputs)
                self._raise_if_made(site, node, held[node].not_inherited_from(inherited))
        # Fusion may round in another way, so the production kernel can overflow where rematerialization does not.
        explained = held[site.node] if site.node in recomputable else _union(held.values())
        self._raise_if_made(site, site.node, found.not_inherited_from(explained))

    def _raise_if_made(self, site: CheckSite, node: Node, made: NonFinite) -> None:
        """Raise `NotFinite` for `node`, unless what it `made` is nothing, or only a mask's minus infinity."""
        if not made or (made == NonFinite.MINUS_INFINITY and node in self._plan.masks):
            return
        source = node.sources[0]
        if isinstance(node.op, Weight):
            location = _first_use(site, node) or source
            message = f"The weight '{node.op.name}' holds {made}, which reached {location}"
        else:
            location = source
            message = f"{source} made {made} from values that had none"
        number, kernel = self._last_writer(site.placement)
        if kernel:
            message += f", in step {number} (kernel {kernel})"
        error = NotFinite(message + ".")
        error.operator = source.operator
        error.module = source.module
        error.file = location.file
        error.line = location.line
        error.kernel = kernel
        raise error

    def _last_writer(self, placement: Placement) -> tuple[int | None, str]:
        """Find the step that completed a stored value. Return its number and its kernel's symbol, if it has one."""
        program = self.call.program
        written = same_memory(program, placement.buffer)
        steps = program.steps[: placement.steps]
        for number, step in reversed(list(enumerate(steps))):
            if written_by(step) in written:
                return number, step.symbol if isinstance(step, KernelStep) else ""
        return None, ""


def _contributors(site: CheckSite, held: dict[Node, NonFinite]) -> set[Node]:
    """Find the nodes that reach the site's stored value through non-finite values alone.

    Only these can be blamed. A non-finite value that does not last all the way to the stored one is harmless.
    """
    contributors = {site.node}
    for node in reversed(site.fused):
        if node in contributors and held.get(node.base):
            contributors.update(node.inputs)
    return contributors


def _first_use(site: CheckSite, weight: Node) -> Source | None:
    """Find the source of the first operator in the site's step that computes with `weight`. Views don't count."""
    for node in site.fused:
        if not isinstance(node.op, ViewOp) and any(operand.base is weight for operand in node.inputs):
            return node.sources[0]
    return None
