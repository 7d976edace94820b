"""The graph: nodes in the order they can run, each of which knows where in the model it came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import HostCall, Operator, ViewOp
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class Source:
    """An operator of the user's model, by the frontend's name for it."""

    operator: str
    module: str = ""
    file: str = ""
    line: int = 0

    @property
    def location(self) -> str:
        return self.file + f":{self.line}" * bool(self.line) if self.file else "an unknown line"

    def __str__(self) -> str:
        return self.operator + (f" in '{self.module}'" if self.module else "") + f" at {self.location}"


@dataclass(frozen=True, eq=False)
class Node:
    """An immutable value. It has several sources when a pass merged several of the model's operators into it."""

    op: Operator
    inputs: tuple[Node, ...] = field(repr=False)
    type: TensorType
    sources: tuple[Source, ...] = field(repr=False)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def base(self) -> Node:
        """The node that this one is a view of, or itself. Views are composed as they are built, so never nest."""
        return self.inputs[0] if isinstance(self.op, ViewOp) else self


@dataclass(frozen=True)
class Alias:
    """A tensor as a view of a node. Unlike a `ViewOp` node, it survives when passes compose views."""

    node: Node
    view: ViewOp

    @staticmethod
    def of(node: Node) -> Alias:
        return Alias(node.base, node.op if isinstance(node.op, ViewOp) else ViewOp(identity(node.shape), node.shape))

    def moved_to(self, node: Node) -> Alias:
        """The same tensor, now that `node` has replaced `self.node`."""
        return self.within(Alias.of(node))

    def within(self, inner: Alias) -> Alias:
        """The same tensor, given where `self.node` lies."""
        return Alias(inner.node, ViewOp(inner.view.source_index(self.view.index), self.view.shape))


@dataclass
class Graph:
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    # For an input or state: the value that it holds after the call.
    updates: dict[Node, Node] = field(default_factory=dict)
    # The modules' outputs, for as long as some node computes them.
    names: dict[str, Alias] = field(default_factory=dict)
    # Each of the model's weights, wherever packing has moved it.
    weights: dict[str, Alias] = field(default_factory=dict)
    # The float32 weights of which only a rounding is kept there, each with what to multiply that by, if anything.
    quantized: dict[str, Alias | None] = field(default_factory=dict)

    def results(self) -> list[Node]:
        """The nodes that a call must compute."""
        effects = [node for node in self.nodes if isinstance(node.op, HostCall) and node.op.has_effects]
        return [*self.outputs, *self.updates.values(), *effects]

    def weight_nodes(self) -> list[Node]:
        return [alias.node for alias in (*self.weights.values(), *self.quantized.values()) if alias]

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def needed_by(self, roots: Iterable[Node]) -> list[Node]:
        """The roots and all that they are computed from, in order."""
        needed = set(roots)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes if node in needed]


def merged_sources(nodes: Iterable[Node]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for node in nodes for source in node.sources))
