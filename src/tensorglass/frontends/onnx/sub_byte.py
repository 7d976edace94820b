"""Integers of 2 or 4 bits: how weights keep them packed, and how they are converted.

A weight is held as bytes whose fields run along its first axis, though the file's run along the last. Then a row of an
embedding, and a step of K in a matmul's weight, reads one field of consecutive bytes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Iota, Weight
from tensorglass.ir.quantization import Unpack
from tensorglass.ir.sizes import Size, ceil_divide
from tensorglass.ir.types import DType, TensorType


def split_bytes(packed: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """Give the first `count` fields of a file's bytes, each in a byte of its own."""
    fields = packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
    return (fields & np.uint8((1 << bits) - 1)).reshape(-1)[:count]


def pack_rows(array: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Pack an array that has a byte for each element into the bytes that `packed_weight` reads."""
    per_byte = 8 // bits
    elements = array.view(np.uint8) & np.uint8((1 << bits) - 1)
    packed: NDArray[np.uint8] = elements[::per_byte].copy()
    for field in range(1, per_byte):
        rows = elements[field::per_byte]
        packed[: len(rows)] |= rows << np.uint8(field * bits)
    return packed


def packed_weight(g: GraphBuilder, name: str, tensor_type: TensorType) -> Node:
    """Build a weight of a sub-byte type, whose array comes from `pack_rows`."""
    rows = tensor_type.shape[0]
    bits = tensor_type.dtype.bits
    stored = TensorType(replaced(tensor_type.shape, 0, ceil_divide(rows, 8 // bits)), DType.U8)
    return g.add(pw.Bitcast(tensor_type.dtype), unpacked(g, g.add(Weight(name, stored)), 0, rows, bits))


def unpacked(g: GraphBuilder, packed: Node, axis: int, count: Size, bits: int) -> Node:
    """Give as uint8 the first `count` fields of `bits` bits that the bytes along `axis` hold."""
    if packed.shape[axis] != ceil_divide(count * bits, 8):
        raise ValueError(f"{count} values of {bits} bits don't take {packed.shape[axis]} bytes")
    if bits == 8:
        return packed
    per_byte = 8 // bits
    shape = replaced(packed.shape, axis, count)
    index = identity(shape)
    holders = g.view(packed, shape, replaced(index, axis, index[axis] // per_byte))
    return g.add(Unpack(bits, signed=False), holders, g.add(Iota(index[axis] % per_byte, shape)))


def as_bytes(g: GraphBuilder, x: Node) -> Node:
    """Widen a tensor of a sub-byte type to int8 or uint8. Any other is returned as it is."""
    if not x.dtype.is_sub_byte:
        return x
    op = Unpack(x.dtype.bits, x.dtype.is_signed)
    if isinstance(x.op, pw.Bitcast) and x.inputs[0].op == Unpack(op.bits, signed=False):
        return g.add(op, *x.inputs[0].inputs)
    return g.add(op, g.add(pw.Bitcast(DType.U8), x), g.full(x.shape, 0, DType.I64))


def as_sub_byte(g: GraphBuilder, x: Node, dtype: DType) -> Node:
    """Convert `x` to the sub-byte type `dtype`, by keeping the nearest integer's low bits, as ONNX Runtime does."""
    if x.dtype.is_float:
        x = _round_half_away(g, g.cast(x, x.dtype.arithmetic))
    low_bits = g.apply(pw.AND, g.cast(x, DType.I32), (1 << dtype.bits) - 1)
    return g.add(pw.Bitcast(dtype), g.cast(low_bits, DType.U8))


def _round_half_away(g: GraphBuilder, x: Node) -> Node:
    """Round to the nearest integer, with ties away from zero. Adding a half first would round twice."""
    truncate = pw.ROUNDINGS["trunc"]
    whole = g.apply(truncate, x)
    twice_the_fraction = g.apply(pw.MULTIPLY, g.apply(pw.SUBTRACT, x, whole), 2)
    return g.apply(pw.ADD, whole, g.apply(truncate, twice_the_fraction))
