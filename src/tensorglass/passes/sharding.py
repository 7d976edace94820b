"""Tensor parallelism for any graph: one rank's share of the weights, and the sums that join the ranks.

A product that is needed whole is split along its sum, and ends in an all-reduce. It then needs only a part of its left
operand, and that need is passed back through views, pointwise operators and attention's heads, until it reaches a
product that computes just those columns. For a transformer this gives two all-reduces in each layer.

Whether an axis is restricted never depends on the rank, so all ranks make the same calls in the same order.
"""

from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from tensorglass.errors import CaptureError
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.indexing import Index, Shape, identity
from tensorglass.ir.operators import (
    Adopt,
    Collective,
    Concat,
    Gather,
    HostCall,
    Indexed,
    Input,
    Leaf,
    Normalization,
    Reduce,
    Scatter,
    ViewOp,
    Weight,
)
from tensorglass.ir.paging import PagedAttention
from tensorglass.ir.sizes import axes_in, interval, typical
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.projections import has_fixed_weight

GROUP = "tensor_parallel"
Span = tuple[int, int] | None  # The start and the end, or None for a whole axis.
Box = tuple[Span, ...]


@dataclass(frozen=True)
class Shard:
    """`pieces` gives each of the graph's weights as the model's, and the index that cuts it out."""

    graph: Graph
    pieces: dict[str, tuple[str, tuple[slice, ...]]]


def shard_weights(
    graph: Graph, weights: MutableMapping[str, NDArray[Any]], rank: int, ranks: int, granule: int
) -> Graph:
    """Give one rank's part of the graph, and put that rank's slice of each weight in `weights`.

    Cuts fall on multiples of `granule`. An input that the graph updates, such as a KV cache, may be cut as well.
    """
    shard = _Sharding(graph, rank, ranks, granule).run()
    weights.update({name: weights[whole][index] for name, (whole, index) in shard.pieces.items()})
    return shard.graph


def _whole(node: Node) -> Box:
    return (None,) * node.rank


def _only(box: Box, *axes: int) -> Box:
    return tuple(span if axis in axes else None for axis, span in enumerate(box))


def _shape(node: Node, box: Box) -> Shape:
    return tuple(span[1] - span[0] if span else extent for extent, span in zip(node.shape, box, strict=True))


def _index(node: Node, box: Box) -> Index:
    """The node's own index of each element of that part."""
    return tuple(at + (span[0] if span else 0) for at, span in zip(identity(_shape(node, box)), box, strict=True))


def _overlap(one: Box, other: Box) -> bool:
    return all(not x or not y or max(x[0], y[0]) < min(x[1], y[1]) for x, y in zip(one, other, strict=True))


def _hull(one: Box, other: Box) -> Box:
    return tuple((min(x[0], y[0]), max(x[1], y[1])) if x and y else None for x, y in zip(one, other, strict=True))


def _straight_axes(node: Node) -> dict[int, int]:
    """For a gather or a scatter: the table's axes that its elements run straight along, each with their own axis."""
    assert isinstance(node.op, Indexed)
    own, table = node.inputs[1].shape, node.inputs[0].shape
    pairs = ((a, b) for a, at in enumerate(node.op.index) for b, mine in enumerate(identity(own)) if at == mine)
    return {a: b for a, b in pairs if table[a] == own[b] != 1}


class _Sharding:
    def __init__(self, graph: Graph, rank: int, ranks: int, granule: int) -> None:
        self.graph, self.rank, self.ranks, self.granule = graph, rank, ranks, granule
        self.constants, self.g = constant_nodes(graph), GraphBuilder()
        self.needs: dict[Node, list[Box]] = defaultdict(list)
        self.made: dict[Node, dict[Box, Node]] = defaultdict(dict)
        self.pieces: dict[str, tuple[str, tuple[slice, ...]]] = {}

    def run(self) -> Shard:
        graph = self.graph
        for node in (*graph.results(), *graph.inputs):
            if node not in graph.updates and node not in graph.updates.values():
                self._need(node, _whole(node))
        for node in reversed(graph.nodes):
            for box in self.needs[node]:
                for operand, part in zip(node.inputs, self._operand_boxes(node, box), strict=True):
                    self._need(operand, part)
        for node in graph.nodes:
            for box in self.needs[node]:
                self.g.sources = node.sources
                self.made[node][box] = self._make(node, box)
        if any(len(self.needs[x]) != 1 or self.needs[x] != self.needs[value] for x, value in graph.updates.items()):
            raise CaptureError("The model's layers can't all be split by the same heads.")
        only = {node: next(iter(made.values())) for node, made in self.made.items() if len(made) == 1}
        names = {name: alias for name, at in graph.names.items() if (alias := self._alias(at))}
        weights = {x.op.name: Alias.of(x) for x in self.g.nodes if isinstance(x.op, Weight)}
        updates = {only[target]: only[value] for target, value in graph.updates.items()}
        inputs, outputs = ([only[x] for x in nodes] for nodes in (graph.inputs, graph.outputs))
        return Shard(Graph(self.g.nodes, inputs, outputs, updates, names, weights), self.pieces)

    def _need(self, node: Node, box: Box) -> None:
        box, boxes = self._computable(node, box), self.needs[node]
        while (other := next((x for x in boxes if _overlap(x, box)), None)) is not None:
            boxes.remove(other)
            box = _hull(box, other)
        boxes.append(box)

    def _computable(self, node: Node, box: Box) -> Box:
        """The least part that holds `box` and can be computed alone."""
        op = node.op
        if isinstance(op, ViewOp | pw.Elementwise | Reduce | Weight) or node in self.graph.updates:
            return box
        if isinstance(op, Concat | Normalization):
            along = op.axis if isinstance(op, Concat) else node.rank - 1
            return _only(box, *(axis for axis in range(node.rank) if axis != along))
        if isinstance(op, Scatter):
            return _only(box, *_straight_axes(node))
        if isinstance(op, PagedAttention) and box[1]:
            group = typical(node.shape[1] // node.inputs[1].shape[1])
            return None, (box[1][0] // group * group, -(-box[1][1] // group) * group), None
        return _only(box, node.rank - 1) if has_fixed_weight(node, self.constants) else _whole(node)

    def _share(self, node: Node, box: Box) -> Span:
        """This rank's part of the sum of a product, or of the columns of an embedding, if `node` is to be split."""
        if has_fixed_weight(node, self.constants) and not any(box):
            extent = typical(node.inputs[1].shape[0])
        elif isinstance(node.op, Gather) and isinstance(node.inputs[0].op, Weight) and node not in self.constants:
            is_embedding = node.inputs[0].rank == 2 and _straight_axes(node) == {1: node.rank - 1}
            extent = typical(node.shape[-1]) if is_embedding else 0
        else:
            return None
        units = -(-extent // self.granule)
        start, end = (min(units * n // self.ranks * self.granule, extent) for n in (self.rank, self.rank + 1))
        return (start, end) if units >= self.ranks else None

    def _operand_boxes(self, node: Node, box: Box) -> list[Box]:
        op, boxes = node.op, [*map(_whole, node.inputs)]
        if share := self._share(node, box):
            last = (*box[:-1], share)
            return (
                [(None, share), *[last] * len(boxes[1:])]
                if isinstance(op, Gather)
                else [last, (share, None), *boxes[2:]]
            )
        if not any(box):
            return boxes
        if isinstance(op, ViewOp):
            cut = axes_in(*(at for at, span in zip(identity(op.shape), box, strict=True) if span))
            spans: list[Span] = []
            for whole, part, extent in zip(op.index, op.source_index(_index(node, box)), node.base.shape, strict=True):
                (low, high), is_cut = interval(part), isinstance(extent, int) and not cut.isdisjoint(axes_in(whole))
                spans.append((int(max(low, 0)), int(min(high + 1, typical(extent)))) if is_cut else None)
            return [tuple(spans)]
        if isinstance(op, Scatter):
            table_axes = {own: axis for axis, own in _straight_axes(node).items()}
            updates = tuple(box[table_axes[n]] if n in table_axes else None for n in range(node.inputs[1].rank))
            return [box, *[updates] * len(boxes[1:])]
        if isinstance(op, PagedAttention) and box[1]:
            group = typical(node.shape[1] // node.inputs[1].shape[1])
            cache = None, (box[1][0] // group, box[1][1] // group), None, None
            return [box, cache, cache, *boxes[3:]]
        if has_fixed_weight(node, self.constants):
            return [boxes[0], (None, box[-1]), box[-1:]][: len(boxes)]
        return [(*box, None) if isinstance(op, Reduce) else box] * len(boxes)

    def _make(self, node: Node, box: Box) -> Node:
        g, op, boxes = self.g, node.op, self._operand_boxes(node, box)
        if isinstance(op, Leaf):
            cut = ", ".join(f"{span[0]}:{span[1]}" if span else ":" for span in box)
            name = op.name + f"[{cut}]" * (any(box) and isinstance(op, Weight))
            if not isinstance(op, Input):
                self.pieces[name] = op.name, tuple(slice(*span or (None,)) for span in box)
            return g.add(replace(op, name=name, type=replace(op.type, shape=_shape(node, box))))
        if isinstance(op, ViewOp):
            return self._read(node.base, boxes[0], op.source_index(_index(node, box)), _shape(node, box))
        operands = [
            self._read(x, part, _index(x, part), _shape(x, part)) for x, part in zip(node.inputs, boxes, strict=True)
        ]
        if isinstance(op, Indexed) and node.inputs[1:]:
            op = replace(op, index=op.table_index(node.inputs[1].shape, identity(operands[1].shape), op.positions))
        if not (share := self._share(node, box)):
            return g.add(op, *operands)
        if isinstance(op, Gather):
            return self._summed(g.pad(g.add(op, *operands), -1, share[0], node.shape[-1] - share[1]))
        total = self._summed(g.add(op, *operands[:2]))
        return g.apply(pw.ADD, total, operands[2]) if operands[2:] else total

    def _read(self, node: Node, box: Box, index: Index, shape: Shape) -> Node:
        """`node[index]`, which lies within `box`."""
        if isinstance(node.op, HostCall):
            return self.made[node][box]
        held = next(x for x in self.made[node] if _overlap(x, box))
        within = tuple(at - (span[0] if span else 0) for at, span in zip(index, held, strict=True))
        return self.g.view(self.made[node][held], shape, within)

    def _summed(self, x: Node) -> Node:
        g, sources = self.g, self.g.sources
        g.sources = (replace(sources[0], operator="_c10d_functional.all_reduce"),)
        call = g.add(HostCall(g.sources[0].operator, Collective("all_reduce", ("sum",), GROUP), "", True), x)
        g.sources = sources
        return g.add(Adopt(x.type), call)

    def _alias(self, at: Alias) -> Alias | None:
        """A module's output is the columns that this rank computes, if they are in one piece."""
        if len(self.made[at.node]) != 1:
            return None
        ((box, made),) = self.made[at.node].items()
        if not any(box):
            return at.moved_to(made)
        if any(box[:-1]) or at.view.shape[-1:] != at.node.shape[-1:] or not at.view.keeps_order(at.node.type):
            return None
        return Alias.of(GraphBuilder().reshape(made, (*at.view.shape[:-1], made.shape[-1])))
