"""`check_finite`: stops at the first step that makes NaN or infinity, and finds the operator inside it that did."""

import enum
import functools
import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.debug.locator import TensorLocator
from tensorglass.debug.rematerialization import Array
from tensorglass.errors import NotFinite
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Adopt, Attention, Concat, Full, HostCall, Leaf, Softmax, ViewOp, Weight
from tensorglass.program.program import KernelStep, Placement
from tensorglass.runtime.stepping import Observer, SteppedCall

_KEEP_MASKS = (pw.ADD, pw.MINIMUM, pw.MULTIPLY, pw.DIVIDE)


class Flaws(enum.Flag):
    NAN = enum.auto()
    PLUS = enum.auto()
    MINUS = enum.auto()

    @staticmethod
    def of(array: Any) -> "Flaws":
        values = np.asarray(array)
        values = values.astype(np.float32) if values.itemsize == 2 else values
        if np.isfinite(values).all():
            return Flaws(0)
        found = (np.isnan(values), values == math.inf, values == -math.inf)
        return Flaws(sum(flaw.value for flaw, where in zip(Flaws, found, strict=True) if where.any()))

    def beyond(self, operands: "Flaws") -> "Flaws":
        """What was not simply handed on. An infinity may change its sign."""
        return self & ~(operands | Flaws.PLUS | Flaws.MINUS if operands & ~Flaws.NAN else operands)

    def __str__(self) -> str:
        return " and ".join({"NAN": "NaN", "PLUS": "infinity", "MINUS": "minus infinity"}[x.name or ""] for x in self)


@dataclass(frozen=True)
class Site:
    """A stored value, the nodes that its step computes, and the stored values that those start from."""

    node: Node
    place: Placement
    inside: list[Node]
    given: list[Node]


class FiniteMap:
    """What every check of one program shares."""

    def __init__(self, locator: TensorLocator) -> None:
        self.masks = _masks(locator.graph)
        self.sites: dict[int, list[Site]] = defaultdict(list)
        self.stored: dict[int, list[Node]] = defaultdict(list)
        places = {node: locator.places[node] for node in locator.places if locator.is_computed_by_calls(node)}
        ends = {at.node: place for at in locator.outputs.values() if (place := locator.place_of(at))}
        self.last_needed: dict[Node, int] = {}
        for node, place in sorted((ends | places).items(), key=lambda item: (item[1].steps, locator.order[item[0]])):
            if node.dtype.is_float and not isinstance(node.op, Leaf):
                is_stored = functools.partial(locator.is_computed_by_calls, steps=place.steps)
                self.sites[place.steps].append(site := Site(node, place, *locator.cone([node], is_stored)))
                self.last_needed |= dict.fromkeys(site.given, place.steps)
        for node in self.last_needed:
            self.stored[places[node].steps].append(node)


def _masks(graph: Graph) -> set[Node]:
    """The nodes that only ever reach a softmax, where minus infinity is a way to say "ignore"."""
    users, results, masks = graph.users(), set(graph.results()), set[Node]()

    def absorbs(user: Node, x: Node) -> bool:
        hands_on = isinstance(user.op, ViewOp | Concat | pw.Copy | pw.Cast | pw.Where) or user.op in _KEEP_MASKS
        is_mask = isinstance(user.op, Attention) and x not in user.inputs[:3]
        return is_mask or isinstance(user.op, Softmax) or (hands_on and user in masks)

    for node in reversed(graph.nodes):
        if node not in results and all(absorbs(user, node) for user in users[node]):
            masks.add(node)
    return masks


class FiniteCheck(Observer):
    def __init__(self, locator: TensorLocator, shared: FiniteMap) -> None:
        self._atlas, self._map = locator, shared
        self._values: dict[Node, Array] = {}  # Copies, since a step may overwrite its operands.
        self._checked = -1

    def begin(self, call: SteppedCall) -> None:
        super().begin(call)
        self._check(0)

    def after(self, step: int) -> None:
        self._check(step + 1)

    def end(self, error: Exception | None) -> None:
        if error is None:
            self._check(len(self.call.program.steps))

    def _check(self, steps: int) -> None:
        if steps <= self._checked:
            return
        self._checked = steps
        self._values |= {node: self.call.read(self._atlas.places[node]) for node in self._map.stored.get(steps, ())}
        for site in self._map.sites.get(steps, ()):
            if found := Flaws.of(self._values[site.node] if site.node in self._values else self.call.read(site.place)):
                self._examine(site, found)
        self._values = {node: x for node, x in self._values.items() if self._map.last_needed[node] > steps}

    def _examine(self, site: Site, found: Flaws) -> None:
        flaws = {node: Flaws.of(self._values[node]) for node in site.given}
        if not found & ~_union(flaws.values()):
            return
        flaws |= {x: Flaws.of(x.op.value) for x in site.inside if isinstance(x.op, Full) and x.dtype.is_float}
        if any(isinstance(node.op, HostCall | Adopt) for node in site.inside):
            self._judge(site, site.node, found.beyond(_union(flaws.values())))
            return
        unknown = [x for x in site.inside if x.dtype.is_float and not isinstance(x.op, ViewOp | Full)]
        if unknown:
            side = self._atlas.rematerializer([*map(Alias.of, unknown)], steps=site.place.steps)
            values = side.run(self._values, self.call.layout.sizes)
            flaws |= dict(zip(unknown, map(Flaws.of, values), strict=True))
        # Only a flaw that lasts all the way to the stored value counts.
        trail = {site.node}
        for node in reversed(site.inside):
            if node in trail and flaws.get(node.base):
                trail.update(node.inputs)
        for node in (x for x in site.inside if x in trail and x in unknown):
            handed_on = _union(flaws.get(x.base, Flaws(0)) for x in node.inputs)
            self._judge(site, node, flaws[node].beyond(handed_on))
        # Fusion may round in another way, so the production kernel can overflow where the recomputation does not.
        self._judge(site, site.node, found.beyond(flaws[site.node]))

    def _judge(self, site: Site, node: Node, made: Flaws) -> None:
        if not made or (made == Flaws.MINUS and node in self._map.masks):
            return
        steps, source = self.call.program.steps[: site.place.steps], node.sources[0]
        number = max((n for n, step in enumerate(steps) if step.buffers[0] == site.place.buffer), default=None)
        kernel = step.symbol if number is not None and isinstance(step := steps[number], KernelStep) else ""
        place = (
            next(
                (
                    x.sources[0]
                    for x in site.inside
                    if any(y.base is node for y in x.inputs) and not isinstance(x.op, ViewOp)
                ),
                source,
            )
            if isinstance(node.op, Weight)
            else source
        )
        if isinstance(node.op, Weight):
            what = f"The weight '{node.op.name}' holds {made}, which reached {place}"
        else:
            what = f"{source} made {made} from values that had none"
        error = NotFinite(what + f", in step {number} (kernel {kernel})" * bool(kernel) + ".")
        error.operator, error.module, error.file, error.line = source.operator, source.module, place.file, place.line
        error.kernel = kernel
        raise error


def _union(flaws: Any) -> Flaws:
    return functools.reduce(operator.or_, flaws, Flaws(0))
