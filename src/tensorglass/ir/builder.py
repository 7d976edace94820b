"""`GraphBuilder`, which creates nodes, and `rewrite`, the loop through which most passes rebuild a graph."""

from collections.abc import Callable, Sequence

from tensorglass.errors import InvalidGraph
from tensorglass.ir import pointwise
from tensorglass.ir.graph import Graph, Node, Source
from tensorglass.ir.indexing import Index, Shape, identity, reshaped
from tensorglass.ir.operators import Concat, Full, Iota, Operator, Reduce, ReductionKind, ViewOp
from tensorglass.ir.pointwise import Cast, Copy, Elementwise
from tensorglass.ir.sizes import Size, product, typical
from tensorglass.ir.types import DType, TensorType

# The most operands that a concatenation may have and still be fused. A fused one tests every operand's range at
# every element, so a longer one is written operand by operand.
MAX_FUSED_PIECES = 4


class GraphBuilder:
    """Creates nodes, infers their types and collects them in `nodes`, with NumPy-like methods for common operations.

    Each new node records the current `sources` as the place in the model that it came from.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: tuple[Source, ...] = ()

    def add(self, op: Operator, *inputs: Node) -> Node:
        """Append a node that applies `op` to `inputs`, and return it.

        Views are simplified here: a view of a view becomes one view, a view of a `Full` becomes a `Full`, and a view
        that changes nothing adds no node and returns its operand. Where one view would be too complex, the inner one
        is copied.
        """
        if isinstance(op, ViewOp):
            (x,) = inputs
            if isinstance(x.op, ViewOp) and x.op.nests_too_deeply(x.base.type, op.index):
                inputs = (self.add(Copy(), x),)
            elif isinstance(x.op, ViewOp):
                op = ViewOp(x.op.source_index(op.index), op.shape)
                inputs = x.inputs
            elif isinstance(x.op, Full):
                op = Full(x.op.literal, TensorType(op.shape, x.dtype))
                inputs = ()
            if isinstance(op, ViewOp) and op.shape == inputs[0].shape and op.index == identity(op.shape):
                return inputs[0]
        result_type = op.infer(*(x.type for x in inputs))
        node = Node(op, inputs, result_type, self.sources)
        self.nodes.append(node)
        return node

    def full(self, shape: Shape, value: float, dtype: DType) -> Node:
        """Make a tensor in which every element is `value`."""
        if dtype.is_half:
            return self.cast(self.full(shape, value, DType.F32), dtype)
        if dtype is DType.BOOL:
            value = bool(value)
        literal = repr(float(value)) if dtype.is_float else str(int(value))
        return self.add(Full(literal, TensorType(shape, dtype)))

    def positions(self, shape: Shape, axis: int) -> Node:
        """Make an int64 tensor in which each element is its own position along `axis`: a broadcast `arange`."""
        return self.add(Iota(identity(shape)[axis], shape))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.add(Cast(dtype), x)

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        """Apply a pointwise operator with broadcasting. A Python number takes the dtype of the last tensor operand."""
        tensors = [x for x in operands if isinstance(x, Node)]
        shape = broadcast_shapes(*(x.shape for x in tensors))
        inputs = []
        for x in operands:
            node = x if isinstance(x, Node) else self.full(shape, x, tensors[-1].dtype)
            inputs.append(self.broadcast(node, shape))
        return self.add(op, *inputs)

    def view(self, x: Node, shape: Shape, index: Index) -> Node:
        """Make the view `result[i0, i1, ...] = x[index]` of the given shape. An empty result does not read `x`."""
        return self.full(shape, 0, x.dtype) if 0 in shape else self.add(ViewOp(index, shape), x)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.shape == shape:
            return x
        if broadcast_shapes(x.shape, shape) != shape:
            raise InvalidGraph(f"{x.type} does not broadcast to {list(shape)}")
        trailing = identity(shape)[len(shape) - x.rank :]
        index = tuple(0 if extent == 1 else position for extent, position in zip(x.shape, trailing, strict=True))
        return self.view(x, shape, index)

    def reshape(self, x: Node, shape: Shape) -> Node:
        if typical(product(shape)) != typical(x.type.count):
            raise InvalidGraph(f"{x.type} does not reshape to {list(shape)}")
        return self.view(x, shape, reshaped(identity(shape), shape, x.shape))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        """Transpose `x` so that axis `n` of the result is its axis `order[n]`."""
        shape = tuple(x.shape[axis] for axis in order)
        return self.view(x, shape, tuple(identity(shape)[order.index(axis)] for axis in range(x.rank)))

    def move_axis(self, x: Node, axis: int, to: int) -> Node:
        order = [n for n in range(x.rank) if n != axis % x.rank]
        order.insert(to % x.rank, axis % x.rank)
        return self.permute(x, order)

    def slice(self, x: Node, axis: int, start: Size, length: Size, step: Size = 1) -> Node:
        """Take `length` elements along `axis`, from `start` onwards and `step` apart."""
        shape = replaced(x.shape, axis, length)
        index = identity(shape)
        return self.view(x, shape, replaced(index, axis, start + index[axis] * step))

    def concat(self, pieces: Sequence[Node], axis: int) -> Node:
        """Concatenate `pieces` along `axis`, leaving out the empty ones."""
        pieces = [x for x in pieces if x.shape[axis] != 0] or pieces[:1]
        return self.add(Concat(axis % pieces[0].rank), *pieces) if len(pieces) > 1 else pieces[0]

    def pad(self, x: Node, axis: int, before: Size, after: Size, value: float = 0) -> Node:
        """Extend `axis` with `before` elements of `value` at its start and `after` at its end."""
        head = self.full(replaced(x.shape, axis, before), value, x.dtype)
        tail = self.full(replaced(x.shape, axis, after), value, x.dtype)
        return self.concat([head, x, tail], axis)

    def reduce(self, combine: ReductionKind, x: Node, axes: Sequence[int]) -> Node:
        """Take the sum, product, maximum or minimum of `x` over `axes`, which stay in the result with size 1."""
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        if 0 in x.shape:
            return self.full(kept, pointwise.reduction_identity(combine, x.dtype), x.dtype)
        # Adjacent axes merge into one for free. Each run of them is reduced alone, the innermost first.
        run_ends = [axis + 1 for axis in axes if axis + 1 not in axes]
        for end in sorted(run_ends, reverse=True):
            start = next(axis for axis in range(end - 1, -1, -1) if axis - 1 not in axes)
            before = x.shape[:start]
            after = x.shape[end:]
            merged = self.reshape(x, (*before, product(x.shape[start:end]), *after))
            reduced = self.add(Reduce(combine), self.move_axis(merged, start, -1))
            x = self.reshape(reduced, (*before, *kept[start:end], *after))
        return x

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        """Average `x` over `axes`, which stay in the result with size 1."""
        count = self.scalar(product(x.shape[axis] for axis in axes), x.dtype)
        return self.apply(pointwise.DIVIDE, self.reduce("sum", x, axes), count)

    def multiply_and_sum(self, a: Node, b: Node) -> Node:
        """Compute `a @ b`, for operands that a `MatMul` would take, as a broadcast multiply and a sum."""
        rows = self.reshape(a, (*a.shape, 1))
        columns = b if b.rank == 2 else self.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        terms = self.apply(pointwise.MULTIPLY, rows, columns)
        return self.reshape(self.reduce("sum", terms, [terms.rank - 2]), (*a.shape[:-1], b.shape[-1]))

    def scalar(self, size: Size, dtype: DType) -> Node:
        """Make a tensor of rank 0 whose value is `size`, which may be symbolic."""
        return self.full((), size, dtype) if isinstance(size, int) else self.cast(self.add(Iota(size, ())), dtype)


def replaced(sizes: tuple[Size, ...], axis: int, size: Size) -> tuple[Size, ...]:
    """Copy a shape or an index, with `size` in place of its entry at `axis`. A negative axis counts from the end."""
    return tuple(size if n == axis % len(sizes) else old for n, old in enumerate(sizes))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Compute the shape that `shapes` broadcast to under NumPy's rules, or raise `InvalidGraph`."""
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if extent == 1:
                continue
            if result[axis] not in (1, extent):
                raise InvalidGraph(f"the shapes {[list(shape) for shape in shapes]} do not broadcast")
            result[axis] = extent
    return tuple(result)


Rule = Callable[[GraphBuilder, Node, list[Node]], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Build a new graph by offering each node of `graph`, in order, to a rewrite rule.

    `rule(builder, node, inputs)` gets the old node and its operands in the new graph. It returns a replacement, or
    None to keep the operator. Whatever it builds inherits the node's sources, and the node's names move to its
    replacement. Nodes that become unused stay until `drop_dead_nodes`.
    """
    builder = GraphBuilder()
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.sources = node.sources
        inputs = [new[operand] for operand in node.inputs]
        replacement = rule(builder, node, inputs)
        if replacement is not None:
            new[node] = replacement
        elif tuple(inputs) == node.inputs:
            builder.nodes.append(node)
            new[node] = node
        else:
            new[node] = builder.add(node.op, *inputs)
    return Graph(
        nodes=builder.nodes,
        inputs=[new[node] for node in graph.inputs],
        outputs=[new[node] for node in graph.outputs],
        updates={new[target]: new[value] for target, value in graph.updates.items()},
        names={name: alias.moved_to(new[alias.node]) for name, alias in graph.names.items()},
        weights={name: alias.moved_to(new[alias.node]) for name, alias in graph.weights.items()},
        quantized={name: scale and scale.moved_to(new[scale.node]) for name, scale in graph.quantized.items()},
    )
