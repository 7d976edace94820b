"""Encodings: how a tensor that stands for float32 numbers is stored.

A weight's node has the type in which it is stored, such as float16 or int8. One operator decodes it to float32: `Cast`
for a 16-bit float, or `Dequantize` for integers, whose scales and zero points are by tensor, by channel or by block
according to the views that broadcast them. A matmul or a convolution takes such an operand on either side, and a
backend asks `encoding_of` how it is stored, so that its kernel reads that storage and the float32 is never made.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Concat, Full, ViewOp
from tensorglass.ir.pointwise import Cast
from tensorglass.ir.quantization import Dequantize
from tensorglass.ir.sizes import axes_in
from tensorglass.ir.types import DType


@dataclass(frozen=True)
class Encoding:
    """The type of a tensor's stored elements. Integers also have the axes along which their scale and zero vary."""

    dtype: DType
    axes: frozenset[int] = frozenset()


def is_decoder(node: Node) -> bool:
    """Tell whether `node` turns stored elements into the float32 numbers that they stand for."""
    is_widening = isinstance(node.op, Cast) and node.dtype is DType.F32 and node.inputs[0].dtype.is_half
    return is_widening or isinstance(node.op, Dequantize)


def encoding_of(x: Node) -> Encoding | None:
    """Find how `x` is stored, through views and concatenations. Plain float32, and a mixture, give None."""
    g = GraphBuilder()  # What is built to answer this belongs to no graph.
    parts = _find_parts(g, x)
    if parts is None:
        return None
    values, *parameters = parts
    return Encoding(values.dtype, frozenset().union(*map(varying_axes, parameters)))


def stored_parts(g: GraphBuilder, x: Node) -> list[Node]:
    """Build the operands of the decoder that gives `x`, which has an encoding, each in the shape of `x`.

    They are `[values]` for 16-bit floats, and `[values, scale, zero]` for integers.
    """
    parts = _find_parts(g, x)
    assert parts is not None
    return parts


def _find_parts(g: GraphBuilder, x: Node) -> list[Node] | None:
    if is_decoder(x):
        return list(x.inputs)
    if isinstance(x.op, ViewOp):
        parts = _find_parts(g, x.base)
        return parts and [g.add(x.op, part) for part in parts]
    if not isinstance(x.op, Concat):
        return None
    pieces = []
    for piece in x.inputs:
        parts = _find_parts(g, piece)
        # Concatenated scales would hide the axes along which they vary.
        if parts is None or len(parts) > 1:
            return None
        pieces += parts
    return [g.add(x.op, *pieces)] if len({piece.dtype for piece in pieces}) == 1 else None


def decoded(g: GraphBuilder, x: Node, transform: Callable[[Node], Node]) -> Node:
    """Build the decoder `x` again, on operands to which `transform` has been applied."""
    return g.add(x.op, *map(transform, x.inputs))


def varying_axes(x: Node) -> frozenset[int]:
    """Collect the axes along which `x` is not a broadcast."""
    if isinstance(x.op, Full):
        return frozenset()
    used = axes_in(*Alias.of(x).view.index)
    return frozenset(n for n, position in enumerate(identity(x.shape)) if axes_in(position) & used)


def without_broadcast(g: GraphBuilder, x: Node) -> Node:
    """Shrink to size 1 each axis along which `x` is a broadcast."""
    varying = varying_axes(x)
    shape: Shape = tuple(extent if n in varying else 1 for n, extent in enumerate(x.shape))
    return g.view(x, shape, identity(shape))


def is_zero(x: Node) -> bool:
    return isinstance(x.op, Full) and x.op.value == 0
