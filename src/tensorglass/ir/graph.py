"""The graph and its nodes, with the records that trace a node back to the user's model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tensorglass.ir.control import Effect, ReadSize, late_symbols_in
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import HostCall, Operator, ViewOp
from tensorglass.ir.sizes import LateSymbol
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class Source:
    """Where a node came from in the user's model: the frontend's name for the operator, its module and its line."""

    operator: str
    module: str = ""
    file: str = ""
    line: int = 0

    @property
    def location(self) -> str:
        """`file:line`, or as much of that as is known."""
        if not self.file:
            return "an unknown line"
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        module = f" in '{self.module}'" if self.module else ""
        return f"{self.operator}{module} at {self.location}"


@dataclass(frozen=True, eq=False)
class Node:
    """One operator applied to other nodes, and also the tensor that results (an SSA value).

    Nodes are immutable and compare by identity. A node has several `sources` when a pass has merged several of the
    model's operators into it.
    """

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
        """The node that this one is a view of, or else itself. Views never nest, since the builder composes them."""
        return self.inputs[0] if isinstance(self.op, ViewOp) else self

    @property
    def has_effects(self) -> bool:
        """Whether the node must run even if nothing uses it."""
        return isinstance(self.op, Effect) or (isinstance(self.op, HostCall) and self.op.has_effects)

    @functools.cached_property
    def late_symbols(self) -> frozenset[LateSymbol]:
        """The late sizes that the node's shape or its operator mentions."""
        return frozenset(late_symbols_in((self.shape, self.op)))


@dataclass(frozen=True)
class Alias:
    """A reference to a tensor as a view of a node, by which a graph tracks named values and weights through passes.

    It is not part of the graph, so unlike a `ViewOp` node it survives when passes compose views.
    """

    node: Node
    view: ViewOp

    @staticmethod
    def of(node: Node) -> Alias:
        """Describe `node` as a view of its base. A node that is not a view gets the identity view of itself."""
        view = node.op if isinstance(node.op, ViewOp) else ViewOp(identity(node.shape), node.shape)
        return Alias(node.base, view)

    def moved_to(self, node: Node) -> Alias:
        """Return an alias of the same tensor, given that a pass has replaced `self.node` with `node`."""
        if isinstance(node.op, ViewOp):
            return self.within(Alias.of(node))
        return self if node is self.node else Alias(node, self.view)

    def within(self, inner: Alias) -> Alias:
        """Compose two aliases: given that `self.node` equals `inner`, return this tensor as a view of `inner.node`."""
        return Alias(inner.node, ViewOp(inner.view.source_index(self.view.index), self.view.shape))


@dataclass
class Graph:
    """A model's computation: its nodes in topological order, its inputs and outputs, and what it updates in place."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    # For each input or state that a call mutates: the value that it holds afterwards.
    updates: dict[Node, Node] = field(default_factory=dict)
    # Named values, such as the modules' outputs, for debugging. A name is dropped when no node computes it any more.
    names: dict[str, Alias] = field(default_factory=dict)
    # Each of the model's weights, wherever packing has moved it.
    weights: dict[str, Alias] = field(default_factory=dict)
    # The float32 weights for which `weights` has only a lower-precision copy, each with its scales if it has any.
    quantized: dict[str, Alias | None] = field(default_factory=dict)

    def results(self) -> list[Node]:
        """List the nodes that a call must compute: outputs, updated values, and those that have effects."""
        effects = [node for node in self.nodes if node.has_effects]
        return [*self.outputs, *self.updates.values(), *effects]

    def dependencies(self) -> Callable[[Node], Sequence[Node]]:
        """Give a function that lists a node's operands, and then the nodes that read the late sizes that it uses."""
        readers = {node.op.symbol: node for node in self.nodes if isinstance(node.op, ReadSize)}
        if not readers:
            return lambda node: node.inputs
        return lambda node: [*node.inputs, *(readers[x] for x in node.late_symbols if x in readers)]

    def weight_nodes(self) -> list[Node]:
        """List the nodes that hold the model's weights and their quantization scales."""
        return [alias.node for alias in (*self.weights.values(), *self.quantized.values()) if alias]

    def users(self) -> dict[Node, list[Node]]:
        """Map each node to the nodes that have it as an operand, each listed once."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    def needed_by(self, roots: Iterable[Node]) -> list[Node]:
        """List `roots` and every node that they depend on, in the graph's order."""
        needed = set(roots)
        operands_of = self.dependencies()
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(operands_of(node))
        return [node for node in self.nodes if node in needed]


def merged_sources(nodes: Iterable[Node]) -> tuple[Source, ...]:
    """Collect the sources of `nodes` without duplicates, for a node that replaces them all."""
    return tuple(dict.fromkeys(source for node in nodes for source in node.sources))
