"""Lowers ONNX's MatMul, Gemm and Einsum."""

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.sizes import Size, product
from tensorglass.ir.types import DType


@lowers("MatMul", widened=True)
def matmul(g: OnnxLowering, a: Node, b: Node) -> Node:
    """Multiply by NumPy's rules: batch axes broadcast, and an operand may be a vector."""
    batch = g.common_shape(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.rank > 1 else ()
    shape = (*batch, *a.shape[-2:-1], *columns)
    b = g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if product(b.shape[:-2]) == 1:
        b = g.reshape(b, b.shape[-2:])
    else:
        a = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
        a = g.broadcast(a, batch + a.shape[-2:])
        b = g.broadcast(b, batch + b.shape[-2:])
    g.require_equal(a.shape[-1], b.shape[-2])
    return g.full(shape, 0, a.dtype) if 0 in shape else g.reshape(multiply_matrices(g, a, b), shape)


@lowers("Gemm", widened=True)
def gemm(
    g: OnnxLowering,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    """Compute `alpha * a @ b + beta * c`, where `a` and `b` may first be transposed."""

    def scaled(x: Node, factor: float) -> Node:
        if factor == 1:
            return x
        wide = x if x.dtype.is_float else g.cast(x, DType.F64)
        return g.cast(g.apply(pw.MULTIPLY, wide, factor), x.dtype)

    if a.dtype.is_integer and not (float(alpha).is_integer() and float(beta).is_integer()):
        raise Unsupported("it scales integers by a fraction")
    a = g.move_axis(a, -1, -2) if transA else a
    b = g.move_axis(b, -1, -2) if transB else b
    result = scaled(matmul(g, a, b), alpha)
    return result if c is None or beta == 0 else g.apply(pw.ADD, result, g.broadcast(scaled(c, beta), result.shape))


# An axis in an einsum: a letter, or for one under an ellipsis its negative position from the end of that.
Label = str | int
Term = tuple[Node, list[Label]]  # An operand, with a label for each axis.


@lowers("Einsum", widened=True)
def einsum(g: OnnxLowering, *operands: Node, equation: str) -> Node:
    """Lower an einsum to batched matmuls, contracting the operands from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [(x, _input_labels(text, x.rank)) for x, text in zip(operands, left.split(","), strict=True)]
    output = _output_labels(terms, right if arrow else None)
    extents: dict[Label, Size] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = g.common_shape((extents.get(label, 1),), (extent,))
    result, *rest = terms
    while rest:
        term = rest.pop(0)
        needed = {*output, *(label for _, labels in rest for label in labels)}
        result = _contract(g, result, term, needed, extents)
    return _arrange(g, result, [[label] for label in output], extents)


def _contract(g: OnnxLowering, left: Term, right: Term, needed: set[Label], extents: dict[Label, Size]) -> Term:
    """Multiply two terms with one batched matmul, summing over every label that is not in `needed`."""
    left_labels = dict.fromkeys(left[1])
    right_labels = dict.fromkeys(right[1])
    batch = [label for label in left_labels if label in right_labels and label in needed]
    contracted = [label for label in left_labels if label in right_labels and label not in needed]
    rows = [label for label in left_labels if label not in right_labels and label in needed]
    columns = [label for label in right_labels if label not in left_labels and label in needed]
    a = _arrange(g, left, [batch, rows, contracted], extents)
    b = _arrange(g, right, [batch, contracted, columns], extents)
    labels = batch + rows + columns
    return g.reshape(matmul(g, a, b), tuple(extents[label] for label in labels)), labels


def _arrange(g: OnnxLowering, term: Term, groups: list[list[Label]], extents: dict[Label, Size]) -> Node:
    """Reshape a term to one axis for each group of labels, summing over the labels that are in no group."""
    x, labels = term
    kept = [label for group in groups for label in group]
    order = kept + [label for label in dict.fromkeys(labels) if label not in kept]
    shape = tuple(extents[label] for label in order)
    x = g.broadcast(x, tuple(extents[label] for label in labels))
    x = g.view(x, shape, tuple(identity(shape)[order.index(label)] for label in labels))
    x = g.reduce("sum", x, range(len(kept), len(order)))
    return g.reshape(x, tuple(product(extents[label] for label in group) for group in groups))


def _input_labels(text: str, rank: int) -> list[Label]:
    """Label each axis of an operand of `rank`, from its subscripts in the equation."""
    before, ellipsis, after = text.partition("...")
    under_ellipsis = range(len(before) + len(after) - rank, 0) if ellipsis else ()
    return [*before, *under_ellipsis, *after]


def _output_labels(terms: list[Term], text: str | None) -> list[Label]:
    """Label the result's axes from its subscripts.

    With no subscripts, they are those of the ellipsis and then, in alphabetical order, the letters that occur once.
    """
    used = [label for _, labels in terms for label in labels]
    under_ellipsis = sorted({label for label in used if isinstance(label, int)})
    if text is None:
        once = sorted(label for label in used if isinstance(label, str) and used.count(label) == 1)
        return [*under_ellipsis, *once]
    before, ellipsis, after = text.partition("...")
    return [*before, *under_ellipsis, *after] if ellipsis else [*before]
