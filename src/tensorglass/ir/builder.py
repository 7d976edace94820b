"""Building graphs, and rebuilding them in a pass."""

from collections.abc import Callable, Sequence

from tensorglass.errors import InvalidGraph
from tensorglass.ir import pointwise
from tensorglass.ir.graph import Graph, Node, Source
from tensorglass.ir.indexing import Index, Shape, identity, reshaped
from tensorglass.ir.operators import Combine, Concat, Full, Iota, Operator, Reduce, ViewOp
from tensorglass.ir.pointwise import Cast, Elementwise
from tensorglass.ir.sizes import Size, product, typical
from tensorglass.ir.types import DType, TensorType

# A fused concatenation tries every piece at every element, so a longer one is written piece by piece.
MAX_FUSED_PIECES = 4


class GraphBuilder:
    """Appends nodes, each stamped with the current `sources`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: tuple[Source, ...] = ()

    def add(self, op: Operator, *inputs: Node) -> Node:
        if isinstance(op, ViewOp):
            (x,) = inputs
            if isinstance(x.op, ViewOp):
                op, inputs = ViewOp(x.op.source_index(op.index), op.shape), x.inputs
            elif isinstance(x.op, Full):
                op, inputs = Full(x.op.literal, TensorType(op.shape, x.dtype)), ()
            if isinstance(op, ViewOp) and op.shape == inputs[0].shape and op.index == identity(op.shape):
                return inputs[0]
        self.nodes.append(Node(op, inputs, op.infer(*(x.type for x in inputs)), self.sources))
        return self.nodes[-1]

    def full(self, shape: Shape, value: float, dtype: DType) -> Node:
        if dtype.is_half:
            return self.cast(self.full(shape, value, DType.F32), dtype)
        literal = repr(float(value)) if dtype.is_float else str(int(bool(value) if dtype is DType.BOOL else value))
        return self.add(Full(literal, TensorType(shape, dtype)))

    def positions(self, shape: Shape, axis: int) -> Node:
        """Each element's own position along `axis`."""
        return self.add(Iota(identity(shape)[axis], shape))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.add(Cast(dtype), x)

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        """Apply `op` with broadcasting. Numbers take the type of the last tensor."""
        tensors = [x for x in operands if isinstance(x, Node)]
        shape = broadcast_shapes(*(x.shape for x in tensors))
        nodes = (x if isinstance(x, Node) else self.full(shape, x, tensors[-1].dtype) for x in operands)
        return self.add(op, *(self.broadcast(x, shape) for x in nodes))

    def view(self, x: Node, shape: Shape, index: Index) -> Node:
        return self.full(shape, 0, x.dtype) if 0 in shape else self.add(ViewOp(index, shape), x)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        if broadcast_shapes(x.shape, shape) != shape:
            raise InvalidGraph(f"{x.type} does not broadcast to {list(shape)}")
        index = zip(x.shape, identity(shape)[len(shape) - x.rank :], strict=True)
        return self.view(x, shape, tuple(0 if extent == 1 else position for extent, position in index))

    def reshape(self, x: Node, shape: Shape) -> Node:
        if typical(product(shape)) != typical(x.type.count):
            raise InvalidGraph(f"{x.type} does not reshape to {list(shape)}")
        return self.view(x, shape, reshaped(identity(shape), shape, x.shape))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = tuple(x.shape[axis] for axis in order)
        return self.view(x, shape, tuple(identity(shape)[order.index(axis)] for axis in range(x.rank)))

    def move_axis(self, x: Node, axis: int, to: int) -> Node:
        order = [n for n in range(x.rank) if n != axis % x.rank]
        order.insert(to % x.rank, axis % x.rank)
        return self.permute(x, order)

    def slice(self, x: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
        shape = replaced(x.shape, axis, length)
        return self.view(x, shape, replaced(identity(shape), axis, start + identity(shape)[axis] * step))

    def concat(self, pieces: Sequence[Node], axis: int) -> Node:
        pieces = [x for x in pieces if x.shape[axis] != 0] or pieces[:1]
        return self.add(Concat(axis % pieces[0].rank), *pieces) if len(pieces) > 1 else pieces[0]

    def pad(self, x: Node, axis: int, before: Size, after: Size, value: float = 0) -> Node:
        head, tail = (self.full(replaced(x.shape, axis, length), value, x.dtype) for length in (before, after))
        return self.concat([head, x, tail], axis)

    def reduce(self, combine: Combine, x: Node, axes: Sequence[int]) -> Node:
        """Reduce over `axes`, which stay with size 1."""
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        if 0 in x.shape:
            return self.full(kept, pointwise.neutral(combine, x.dtype), x.dtype)
        # Adjacent axes merge into one for free. Each such run is reduced alone, the innermost first.
        for end in sorted((axis + 1 for axis in axes if axis + 1 not in axes), reverse=True):
            start = next(axis for axis in range(end - 1, -1, -1) if axis - 1 not in axes)
            before, after = x.shape[:start], x.shape[end:]
            rows = self.move_axis(self.reshape(x, (*before, product(x.shape[start:end]), *after)), start, -1)
            x = self.reshape(self.add(Reduce(combine), rows), (*before, *kept[start:end], *after))
        return x

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        count = self.scalar(product(x.shape[axis] for axis in axes), x.dtype)
        return self.apply(pointwise.DIVIDE, self.reduce("sum", x, axes), count)

    def scalar(self, size: Size, dtype: DType) -> Node:
        """A size as a tensor of rank 0."""
        return self.full((), size, dtype) if isinstance(size, int) else self.cast(self.add(Iota(size, ())), dtype)


def replaced(sizes: tuple[Size, ...], axis: int, size: Size) -> tuple[Size, ...]:
    return tuple(size if n == axis % len(sizes) else old for n, old in enumerate(sizes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if extent != 1 and result[axis] not in (1, extent):
                raise InvalidGraph(f"the shapes {[list(shape) for shape in shapes]} do not broadcast")
            result[axis] = result[axis] if extent == 1 else extent
    return tuple(result)


Rule = Callable[[GraphBuilder, Node, list[Node]], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Rebuild `graph` node by node. `rule(builder, node, new inputs)` gives a replacement, or None to keep the node.

    Whatever a rule builds inherits the node's sources, and the node's names move to its replacement.
    """
    builder = GraphBuilder()
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.sources = node.sources
        inputs = [new[operand] for operand in node.inputs]
        replacement = rule(builder, node, inputs)
        if replacement is None and tuple(inputs) == node.inputs:
            builder.nodes.append(replacement := node)
        new[node] = replacement or builder.add(node.op, *inputs)
    return Graph(
        builder.nodes,
        [new[node] for node in graph.inputs],
        [new[node] for node in graph.outputs],
        {new[target]: new[value] for target, value in graph.updates.items()},
        {name: alias.moved_to(new[alias.node]) for name, alias in graph.names.items()},
        {name: alias.moved_to(new[alias.node]) for name, alias in graph.weights.items()},
        {name: alias and alias.moved_to(new[alias.node]) for name, alias in graph.quantized.items()},
    )
