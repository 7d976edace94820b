"""Lowers the determinant of small matrices, by Gaussian elimination with partial pivoting."""

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.selection import first_extreme, take_along
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node

# Each row takes a few kernels. Real models have the 2 to 4 rows of a geometric transform.
MAX_ROWS = 16


@lowers("Det", widened=True)
def det(g: OnnxLowering, x: Node) -> Node:
    """Multiply the pivots of each matrix. Each step leaves a matrix with one row and one column fewer."""
    g.require_equal(x.shape[-2], x.shape[-1])
    rows = g.specialize(x.shape[-2])
    if rows > MAX_ROWS:
        raise Unsupported(f"its matrices have more than {MAX_ROWS} rows")
    batch = x.shape[:-2]
    row_axis = len(batch)
    x = g.conform(x, (rows, rows))
    determinant = g.full((*batch, 1, 1), 1, x.dtype)
    for size in range(rows, 1, -1):
        _, chosen = first_extreme(g, "max", g.apply(pw.ABSOLUTE, g.slice(x, -1, 0, 1)), row_axis)
        row = g.positions((size, 1), 0)
        others = g.apply(pw.Where(), g.apply(pw.EQUAL, row, chosen), 0, row)
        order = g.apply(pw.Where(), g.apply(pw.EQUAL, row, 0), chosen, others)
        swapped = take_along(g, x, row_axis, g.broadcast(order, x.shape))
        pivot, pivot_row = _split_first(g, g.slice(swapped, row_axis, 0, 1))
        column, rest = _split_first(g, g.slice(swapped, row_axis, 1, size - 1))
        signed = g.apply(pw.Where(), g.apply(pw.EQUAL, chosen, 0), pivot, g.apply(pw.NEGATE, pivot))
        determinant = g.apply(pw.MULTIPLY, determinant, signed)
        # A singular matrix has nothing to eliminate in this column, and its determinant must stay zero.
        factors = g.apply(pw.DIVIDE, column, g.apply(pw.Where(), g.apply(pw.EQUAL, pivot, 0), 1, pivot))
        x = g.apply(pw.SUBTRACT, rest, g.apply(pw.MULTIPLY, factors, pivot_row))
    return g.reshape(g.apply(pw.MULTIPLY, determinant, x) if rows else determinant, batch)


def _split_first(g: OnnxLowering, x: Node) -> tuple[Node, Node]:
    """Split matrices into their first column and the others."""
    return g.slice(x, -1, 0, 1), g.slice(x, -1, 1, x.shape[-1] - 1)
