"""Tensor parallelism: cuts any graph down to one rank's shard, and adds the all-reduces that join the ranks.

A linear layer whose whole result is needed is split along K (row-parallel), and ends in an all-reduce. It then needs
only a slice of its left operand. That demand is passed back through views, pointwise operators and attention's heads,
until it reaches a linear layer that computes just those columns (column-parallel). For a transformer this gives two
all-reduces in each layer. A grouped matmul is cut in the same way, so each rank has a slice of every expert.

Whether an axis is cut never depends on the rank, so all ranks make the same calls in the same order.
"""

import math
from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import replace

from tensorglass.errors import CaptureError
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.control import Marker, ReadSize
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.grouped import GroupedMatMul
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
from tensorglass.passes.projections import has_constant_weight
from tensorglass.weights.sources import WeightPart

# The name of the group of ranks among which the all-reduces run.
GROUP = "tensor_parallel"
# A range along one axis, as its start and its exclusive end, or None for the whole axis.
Span = tuple[int, int] | None
# A rectangular part of a tensor, with a span for each axis.
Box = tuple[Span, ...]


def shard_weights(graph: Graph, shards: MutableMapping[str, WeightPart], rank: int, ranks: int, granule: int) -> Graph:
    """Return the graph that `rank` runs under tensor parallelism, and name its part of each cut weight in `shards`.

    On rank 0 of 2, `relu(x @ a) @ b` becomes `all_reduce(relu(x @ a[:, :half]) @ b[:half])`.
    Cuts fall on multiples of `granule`. An input that the graph updates, such as a KV cache, may be cut as well.
    """
    sharder = _Sharder(graph, rank, ranks, granule)
    shard = sharder.run()
    shards.update(sharder.parts)
    return shard


def _whole(node: Node) -> Box:
    return (None,) * node.rank


def _is_cut(box: Box) -> bool:
    return any(span is not None for span in box)


def _cut_only(box: Box, *axes: int) -> Box:
    """Keep the spans of `box` along `axes`, and widen every other axis to the whole."""
    return tuple(span if axis in axes else None for axis, span in enumerate(box))


def _box_shape(node: Node, box: Box) -> Shape:
    return tuple(span[1] - span[0] if span else extent for extent, span in zip(node.shape, box, strict=True))


def _start(span: Span) -> int:
    return span[0] if span else 0


def _box_index(node: Node, box: Box) -> Index:
    """Make the index map from the part `box` of `node` to the whole of `node`."""
    local = identity(_box_shape(node, box))
    return tuple(position + _start(span) for position, span in zip(local, box, strict=True))


def _overlap(one: Box, other: Box) -> bool:
    return all(not x or not y or max(x[0], y[0]) < min(x[1], y[1]) for x, y in zip(one, other, strict=True))


def _bounding_box(one: Box, other: Box) -> Box:
    return tuple((min(x[0], y[0]), max(x[1], y[1])) if x and y else None for x, y in zip(one, other, strict=True))


def _passthrough_axes(node: Node) -> dict[int, int]:
    """Find the axes that a gather or a scatter copies whole and in order, such as an embedding's features.

    The result maps each such axis of the table to the matching axis of the gathered or scattered elements.
    """
    assert isinstance(node.op, Indexed)
    table_shape = node.inputs[0].shape
    shape = node.inputs[1].shape
    axes = {}
    for table_axis, table_position in enumerate(node.op.index):
        for axis, position in enumerate(identity(shape)):
            if table_position == position and table_shape[table_axis] == shape[axis] != 1:
                axes[table_axis] = axis
    return axes


def _heads_per_kv_head(attention: Node) -> int:
    return typical(attention.shape[1] // attention.inputs[1].shape[1])


def _viewed_box(node: Node, box: Box) -> Box:
    """Find a box of a view's operand that holds the part `box` of the view."""
    op = node.op
    assert isinstance(op, ViewOp)
    cut_axes = axes_in(*(position for position, span in zip(identity(op.shape), box, strict=True) if span))
    index_in_box = op.source_index(_box_index(node, box))
    spans: list[Span] = []
    for position, position_in_box, extent in zip(op.index, index_in_box, node.base.shape, strict=True):
        if isinstance(extent, int) and not cut_axes.isdisjoint(axes_in(position)):
            low, high = interval(position_in_box)
            spans.append((int(max(low, 0)), int(min(high + 1, extent))))
        else:
            spans.append(None)
    return tuple(spans)


class _Sharder:
    """Builds one rank's graph in two sweeps.

    The first goes from the results back to the inputs, and finds which parts (boxes) of each node this rank needs.
    The second goes forwards, and builds a node for each of those parts.
    """

    def __init__(self, graph: Graph, rank: int, ranks: int, granule: int) -> None:
        self.graph = graph
        self.rank = rank
        self.ranks = ranks
        self.granule = granule
        self.constants = constant_nodes(graph)
        self.g = GraphBuilder()
        # For each node of the old graph: the disjoint parts that are needed, and the new node for each.
        self.needs: dict[Node, list[Box]] = defaultdict(list)
        self.built: dict[Node, dict[Box, Node]] = defaultdict(dict)
        # For each weight and state that the new graph has cut: the part of the model's tensor that it is.
        self.parts: dict[str, WeightPart] = {}

    def run(self) -> Graph:
        """Build this rank's graph, and fill in `parts`."""
        self._find_needs()
        for node in self.graph.nodes:
            for box in self.needs[node]:
                self.g.sources = node.sources
                self.built[node][box] = self._build(node, box)
        for target, value in self.graph.updates.items():
            if len(self.needs[target]) != 1 or self.needs[target] != self.needs[value]:
                raise CaptureError("The model's layers can't all be split by the same heads.")
        return self._finished_graph()

    def _find_needs(self) -> None:
        """Fill in `needs`. Inputs and results are needed whole, except in-place updates that a node reads."""
        graph = self.graph
        size_reads = [node for node in graph.nodes if isinstance(node.op, ReadSize)]
        for node in (*graph.results(), *graph.inputs, *size_reads):
            if node not in graph.updates and node not in graph.updates.values():
                self._need(node, _whole(node))
        users = graph.users()
        for value in graph.updates.values():
            if not users[value]:
                self._need(value, _whole(value))
        for node in reversed(graph.nodes):
            for box in self.needs[node]:
                for operand, operand_box in zip(node.inputs, self._operand_boxes(node, box), strict=True):
                    self._need(operand, operand_box)

    def _finished_graph(self) -> Graph:
        """Wrap the new nodes in a graph, with the old graph's inputs, outputs, updates and names carried over."""
        graph = self.graph
        new = {node: next(iter(parts.values())) for node, parts in self.built.items() if len(parts) == 1}
        names = {}
        for name, alias in graph.names.items():
            if local := self._local_alias(alias):
                names[name] = local
        return Graph(
            nodes=self.g.nodes,
            inputs=[new[x] for x in graph.inputs],
            outputs=[new[x] for x in graph.outputs],
            updates={new[target]: new[value] for target, value in graph.updates.items()},
            names=names,
            weights={x.op.name: Alias.of(x) for x in self.g.nodes if isinstance(x.op, Weight)},
        )

    def _need(self, node: Node, box: Box) -> None:
        """Record that the part `box` of `node` is needed, and merge it with the needed parts that it overlaps."""
        box = self._computable_box(node, box)
        boxes = self.needs[node]
        while overlapping := [other for other in boxes if _overlap(other, box)]:
            boxes.remove(overlapping[0])
            box = _bounding_box(box, overlapping[0])
        boxes.append(box)

    def _computable_box(self, node: Node, box: Box) -> Box:
        """Widen `box` to the smallest part of `node` that its operator can compute without the rest."""
        op = node.op
        if isinstance(op, ViewOp | pw.Elementwise | Reduce | Weight) or node in self.graph.updates:
            return box
        if isinstance(op, Concat | Normalization):
            whole_axis = op.axis if isinstance(op, Concat) else node.rank - 1
            return _cut_only(box, *(axis for axis in range(node.rank) if axis != whole_axis))
        if isinstance(op, Scatter):
            return _cut_only(box, *_passthrough_axes(node))
        if isinstance(op, PagedAttention) and box[1]:
            # The query heads that share a KV head stay together.
            group = _heads_per_kv_head(node)
            start, end = box[1]
            heads = (start // group * group, math.ceil(end / group) * group)
            return None, heads, None
        if self._is_linear_layer(node):
            return _cut_only(box, node.rank - 1)
        return _whole(node)

    def _is_linear_layer(self, node: Node) -> bool:
        """Tell whether `node` multiplies by a constant matrix, or by one for each group of its rows."""
        is_grouped = isinstance(node.op, GroupedMatMul) and node.inputs[1] in self.constants
        return is_grouped or has_constant_weight(node, self.constants)

    def _rank_span(self, node: Node, box: Box) -> Span:
        """Give this rank's range of a linear layer's K or of an embedding's features, which an all-reduce then joins.

        The result is None for a node that is not split in that way, or is too small to give every rank a granule.
        """
        if self._is_linear_layer(node) and not _is_cut(box):
            extent = typical(node.inputs[1].shape[-2])
        elif self._is_embedding(node):
            extent = typical(node.shape[-1])
        else:
            return None
        granules = math.ceil(extent / self.granule)
        if granules < self.ranks:
            return None
        start = granules * self.rank // self.ranks * self.granule
        end = granules * (self.rank + 1) // self.ranks * self.granule
        return min(start, extent), min(end, extent)

    def _is_embedding(self, node: Node) -> bool:
        """Tell whether `node` gathers whole rows of a weight matrix, at indices that are not constant."""
        if not isinstance(node.op, Gather) or node in self.constants:
            return False
        table = node.inputs[0]
        return isinstance(table.op, Weight) and table.rank == 2 and _passthrough_axes(node) == {1: node.rank - 1}

    def _operand_boxes(self, node: Node, box: Box) -> list[Box]:
        """List the part of each operand that this rank reads to compute the part `box` of `node`."""
        op = node.op
        whole = [_whole(x) for x in node.inputs]
        if span := self._rank_span(node, box):
            last_axis_cut = (*box[:-1], span)
            if isinstance(op, Gather):
                return [(None, span), *(last_axis_cut for _ in node.inputs[1:])]
            return [last_axis_cut, (*whole[1][:-2], span, None), *whole[2:]]
        if not _is_cut(box):
            return whole
        if isinstance(op, ViewOp):
            return [_viewed_box(node, box)]
        if isinstance(op, Scatter):
            spans = {axis: box[table_axis] for table_axis, axis in _passthrough_axes(node).items()}
            updates = tuple(spans.get(axis) for axis in range(node.inputs[1].rank))
            return [box, *(updates for _ in node.inputs[1:])]
        if isinstance(op, PagedAttention) and box[1]:
            group = _heads_per_kv_head(node)
            start, end = box[1]
            kv_cache = (None, (start // group, end // group), None, None)
            by_head: list[Box] = [(box[1],)] * op.head_operands
            if op.has_biases:
                by_head.append((box[1], None))
            return [box, kv_cache, kv_cache, *whole[3:7], *by_head]
        if isinstance(op, GroupedMatMul):
            return [whole[0], (None, None, box[-1]), whole[2]]
        if has_constant_weight(node, self.constants):
            columns = box[-1]
            boxes: list[Box] = [whole[0], (None, columns), (columns,)]
            return boxes[: len(node.inputs)]  # There may be no bias.
        if isinstance(op, Reduce):
            return [(*box, None)]
        return [box for _ in node.inputs]

    def _build(self, node: Node, box: Box) -> Node:
        """Build the node that computes the part `box` of `node`, with an all-reduce if the ranks split its work."""
        g = self.g
        op = node.op
        boxes = self._operand_boxes(node, box)
        if isinstance(op, Leaf):
            return self._build_leaf(op, box, _box_shape(node, box))
        if isinstance(op, ViewOp):
            return self._read(node.base, boxes[0], op.source_index(_box_index(node, box)), _box_shape(node, box))
        operands = [
            self._read(x, part, _box_index(x, part), _box_shape(x, part))
            for x, part in zip(node.inputs, boxes, strict=True)
        ]
        if isinstance(op, Indexed) and node.inputs[1:]:
            # The index map is written in the axes of the old shape, whose extents have changed.
            op = replace(op, index=op.table_index(node.inputs[1].shape, identity(operands[1].shape), op.positions))
        span = self._rank_span(node, box)
        if span is None:
            return g.add(op, *operands)
        if isinstance(op, Gather):
            # With zeros for the other ranks' features, the sum is a concatenation.
            start, end = span
            return self._all_reduce(g.pad(g.add(op, *operands), -1, start, node.shape[-1] - end))
        if isinstance(op, GroupedMatMul):
            return self._all_reduce(g.add(op, *operands))
        # The bias comes after the all-reduce, so that it is added only once.
        a, b, *bias = operands
        total = self._all_reduce(g.add(op, a, b))
        return g.apply(pw.ADD, total, *bias) if bias else total

    def _build_leaf(self, op: Leaf, box: Box, shape: Shape) -> Node:
        """Build the part `box` of an input, a weight or a state. A cut weight gets a name such as `w[:, 0:64]`."""
        name = op.name
        if isinstance(op, Weight) and _is_cut(box):
            subscript = ", ".join(f"{span[0]}:{span[1]}" if span else ":" for span in box)
            name += f"[{subscript}]"
        if not isinstance(op, Input) and _is_cut(box):
            spans = tuple(span or (0, typical(extent)) for span, extent in zip(box, shape, strict=True))
            self.parts[name] = (op.name, spans)
        return self.g.add(replace(op, name=name, type=replace(op.type, shape=shape)))

    def _read(self, node: Node, box: Box, index: Index, shape: Shape) -> Node:
        """Build the view `node[index]`, which lies within `box`, from the part of `node` that this rank has."""
        parts = self.built[node]
        if isinstance(node.op, HostCall | Marker):
            return parts[box]
        held = next(part for part in parts if _overlap(part, box))
        local_index = tuple(position - _start(span) for position, span in zip(index, held, strict=True))
        return self.g.view(parts[held], shape, local_index)

    def _all_reduce(self, x: Node) -> Node:
        """Build the sum of `x` over all ranks."""
        g = self.g
        sources = g.sources
        name = "_c10d_functional.all_reduce"
        collective = Collective(operator="all_reduce", settings=("sum",), group=GROUP)
        g.sources = (replace(sources[0], operator=name),)
        call = g.add(HostCall(name=name, function=collective, reason="", has_effects=True), x)
        g.sources = sources
        return g.add(Adopt(x.type), call)

    def _local_alias(self, alias: Alias) -> Alias | None:
        """Find a named value in this rank's graph: all of it, or the one range of its columns that the rank computes.

        The result is None if the rank has any other part of it, or none.
        """
        node = alias.node
        view = alias.view
        if len(self.built[node]) != 1:
            return None
        ((box, part),) = self.built[node].items()
        if not _is_cut(box):
            return alias.moved_to(part)
        if _is_cut(box[:-1]) or view.shape[-1:] != node.shape[-1:] or not view.keeps_order(node.type):
            return None
        return Alias.of(GraphBuilder().reshape(part, (*view.shape[:-1], part.shape[-1])))
