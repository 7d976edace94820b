"""Brings an encoded weight to where kernels read its storage: the right of a matmul, or the table of a gather."""

from collections.abc import Iterator

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.convolution import Convolution
from tensorglass.ir.encodings import encoding_of, is_decoder, varying_axes
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.grouped import GroupedMatMul
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather, MatMul, Weight
from tensorglass.ir.quantization import Unpack
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes


def _decodes(x: Node) -> bool:
    return is_decoder(x) or isinstance(x.op, Unpack)


def weights_behind(x: Node) -> Iterator[Weight]:
    """Yield the model's weight that `x` views or decodes, if there is one."""
    if isinstance(x.base.op, Weight):
        yield x.base.op
    elif _decodes(x.base):
        yield from weights_behind(x.base.inputs[0])


def _is_weight_matrix(x: Node) -> bool:
    """Tell whether `x` is one of the model's matrices, which may be repeated for each batch."""
    return x.rank >= 2 and varying_axes(x) == {x.rank - 2, x.rank - 1} and any(weights_behind(x))


def is_weight_stack(x: Node, constants: set[Node]) -> bool:
    """Tell whether `x` is a weight with a different matrix for each batch, as a layer of experts has."""
    is_distinct = all(extent == 1 or n in varying_axes(x) for n, extent in enumerate(x.shape))
    return x in constants and x.rank > 2 and is_distinct and any(weights_behind(x))


def weight_side(node: Node, constants: set[Node]) -> int | None:
    """Give the number of the operand that is a float32 matmul's or convolution's weight, or None if it has none."""
    if node in constants or not isinstance(node.op, MatMul | Convolution) or node.dtype is not DType.F32:
        return None
    a, b = node.inputs[:2]
    if isinstance(node.op, Convolution) or (b.rank == 2 and b in constants):
        return 1 if b in constants else None
    if _is_weight_matrix(b) or is_weight_stack(b, constants):
        return 1
    is_on_the_left = _is_weight_matrix(a) or (a.rank == b.rank and is_weight_stack(a, constants))
    return 0 if is_on_the_left else None


def put_weights_on_the_right(graph: Graph) -> Graph:
    """Make each matmul whose weight is encoded, or is to be quantized, a linear layer: the form that is packed.

    `w @ x` becomes the transpose of `x.T @ w.T`, and a matrix that is repeated for each batch is given once.
    """
    constants = constant_nodes(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        op = node.op
        side = weight_side(node, constants)
        if side is None or not isinstance(op, MatMul) or (op.precision == "float32" and not encoding_of(inputs[side])):
            return None
        if isinstance(op, GroupedMatMul):  # It keeps its stack, even of one matrix.
            return None
        a, b, *bias = inputs
        if side == 1:
            return g.add(op, a, _without_repeats(g, b), *bias)
        transposed = g.add(op, g.move_axis(b, -1, -2), _without_repeats(g, g.move_axis(a, -1, -2)))
        result = g.broadcast(g.move_axis(transposed, -1, -2), node.shape)
        return g.apply(pw.ADD, result, *bias) if bias else result

    return rewrite(graph, rule)


def _without_repeats(g: GraphBuilder, w: Node) -> Node:
    if not _is_weight_matrix(w):
        return w
    return g.view(w, w.shape[-2:], (0,) * (w.rank - 2) + identity(w.shape[-2:]))


def decode_after_gathering(graph: Graph) -> Graph:
    """Gather the stored elements of an encoded table, such as an embedding's, and decode only those."""

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Gather) and _decodes(inputs[0].base) and varying_axes(inputs[0]):
            return _gathered(g, node.op, inputs[0], inputs[1:])
        return None

    return rewrite(graph, rule)


def _gathered(g: GraphBuilder, op: Gather, table: Node, indices: list[Node]) -> Node:
    if not varying_axes(table):
        return g.broadcast(g.view(table, (), (0,) * table.rank), indices[0].shape)
    if not _decodes(table.base):
        return g.add(op, table, *indices)
    view = Alias.of(table).view
    return g.add(table.base.op, *(_gathered(g, op, g.add(view, part), indices) for part in table.base.inputs))
