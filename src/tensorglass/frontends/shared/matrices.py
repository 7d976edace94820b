"""Lowers matmuls of any type."""

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import MatMul
from tensorglass.ir.types import DType


def multiply_matrices(g: SizedBuilder, a: Node, b: Node, *bias: Node) -> Node:
    """Compute `a @ b`, plus the bias if one is given.

    Floats become a `MatMul` node. Other types, and a K of zero, become a broadcast multiply and a sum. So does a single
    column of float64, which would leave all but one lane of the microkernel idle.
    """
    a = g.conform(a, b.shape[-2:-1])
    has_kernel = a.dtype is DType.F32 or (a.dtype is DType.F64 and b.shape[-1] != 1)
    if has_kernel and a.shape[-1] != 0:
        return g.add(MatMul(), a, b, *bias)
    rows = g.reshape(a, (*a.shape, 1))
    columns = b if b.rank == 2 else g.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    terms = g.apply(pw.MULTIPLY, rows, columns)
    result = g.reshape(g.reduce("sum", terms, [terms.rank - 2]), (*a.shape[:-1], b.shape[-1]))
    return g.apply(pw.ADD, result, *bias) if bias else result
