"""Lowers matmuls of any type."""

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import MatMul
from tensorglass.ir.types import DType


def multiply_matrices(g: SizedBuilder, a: Node, b: Node, *bias: Node) -> Node:
    """Compute `a @ b`, plus the bias if one is given.

    Floats become a `MatMul` node. Other types, and a K of zero, become a broadcast multiply and a sum.
    """
    a = g.conform(a, b.shape[-2:-1])
    if a.dtype in (DType.F32, DType.F64) and a.shape[-1] != 0:
        return g.add(MatMul(), a, b, *bias)
    result = g.multiply_and_sum(a, b)
    return g.apply(pw.ADD, result, *bias) if bias else result
