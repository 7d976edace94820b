"""Lowers ONNX's conversions between floats and quantized integers."""

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.sub_byte import as_bytes
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.encodings import varying_axes
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Concat, ViewOp, Weight
from tensorglass.ir.quantization import Dequantize, Quantize
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32
SIGN_BIT = -(1 << 31)
# The maximum of a shorter row is mostly the work of combining its lanes.
MIN_ROW = 256


def broadcast_parameter(g: OnnxLowering, values: Node, x: Node, axis: int, block: int = 0) -> Node:
    """Give each element of `x` its scale or zero point, from `values` per tensor, per `axis` or per `block`."""
    if values.type.count == 1:
        return g.reshape(values, ())
    index = identity(x.shape)
    axis = axis_in(axis, x.rank)
    if block:
        blocks = replaced(x.shape, axis, ceil_divide(x.shape[axis], block))
        for given, wanted in zip(values.shape, blocks, strict=True):
            g.require_equal(given, wanted)
        return g.view(values, x.shape, replaced(index, axis, index[axis] // block))
    g.require_equal(values.shape[0], x.shape[axis])
    return g.view(values, x.shape, (index[axis],))


def zero_point(g: OnnxLowering, zero: Node | None, x: Node) -> Node:
    """Give the zero point of the integers `x`. One that is left out, or a weight's that is all zeros, is a literal."""
    if zero is None:
        return g.full((), 0, x.dtype)
    if zero.dtype is not x.dtype:
        raise TypeError(f"its zero point is {zero.dtype}, for values of {x.dtype}")
    # An activation's stays data, so that layers that differ only in it share their kernels.
    if not g.depends_on_input(x) and isinstance(zero.op, Weight) and not g.array(zero.op.name).any():
        return g.full((), 0, x.dtype)
    return zero


@lowers("QuantizeLinear com.microsoft.QuantizeLinear")
def quantize(
    g: OnnxLowering,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Node:
    """Quantize `x`, dividing by `scale` in the type `precision`, or else in the scale's own."""
    zero = zero or g.full((), 0, our_dtype(output_dtype) if output_dtype else DType.U8)
    dtype = zero.dtype
    if not (dtype.is_integer or dtype.is_sub_byte) or dtype.size > 2:
        raise Unsupported(f"there is no kernel that quantizes to {dtype}")
    division_type = scale.dtype if scale.dtype.is_float else F32
    if precision:
        division_type = our_dtype(precision)

    def at_precision(y: Node) -> Node:
        return g.cast(g.rounded(y, division_type), division_type.arithmetic)

    x = at_precision(x)
    scales = broadcast_parameter(g, at_precision(scale), x, axis, block_size)
    if division_type is not F32:
        x = g.cast(g.apply(pw.ROUNDINGS["rint"], at_precision(g.apply(pw.DIVIDE, x, scales))), F32)
        scales = g.full((), 1, F32)
    result = g.apply(Quantize(), x, scales, broadcast_parameter(g, as_bytes(g, zero), x, axis, block_size))
    if not dtype.is_sub_byte:
        return result
    lowest, highest = dtype.limits
    return g.cast(g.apply(pw.MINIMUM, g.apply(pw.MAXIMUM, result, lowest), highest), dtype)


@lowers("DequantizeLinear com.microsoft.DequantizeLinear")
def dequantize(
    g: OnnxLowering,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    """Compute `(x - zero) * scale` in float32, and convert it to the output type."""
    x = as_bytes(g, x)
    parameters = (g.cast(scale, F32), zero_point(g, zero and as_bytes(g, zero), x))
    result = g.apply(Dequantize(), x, *(broadcast_parameter(g, y, x, axis, block_size) for y in parameters))
    return g.cast(result, our_dtype(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(g: OnnxLowering, x: Node) -> list[Node]:
    """Quantize `x` to uint8 over its own range, widened to include 0. Also returns the scale and the zero point."""
    low = g.apply(pw.NEGATE, _largest_magnitude(g, x, negative=True))
    span = g.apply(pw.SUBTRACT, _largest_magnitude(g, x, negative=False), low)
    scale = g.apply(pw.Where(), g.apply(pw.EQUAL, span, 0), 1, g.apply(pw.DIVIDE, span, 255))
    zero = g.apply(Quantize(), g.apply(pw.NEGATE, low), scale, g.full((), 0, DType.U8))
    return [g.apply(Quantize(), x, scale, zero), scale, zero]


def _largest_magnitude(g: OnnxLowering, x: Node, negative: bool) -> Node:
    """Find the largest magnitude among the negative or else the positive float32 in `x`, which is 0 if it has none.

    Positive floats are ordered as their bits are, and a maximum of integers is quicker than one that heeds NaN.
    """
    bits = g.add(pw.Bitcast(I32), g.move_axis(x, _innermost_axis(x), -1) if x.rank > 1 else x)
    keys = g.apply(pw.XOR, bits, SIGN_BIT) if negative else bits
    row_axes = 1 if x.rank > 1 and typical(keys.shape[-1]) >= MIN_ROW else 2
    if x.rank > row_axes:  # Storing each row's maximum lets the threads share the rows.
        keys = g.add(pw.Copy(), g.reduce("max", keys, range(x.rank - row_axes, x.rank)))
    largest = g.reshape(g.reduce("max", keys, range(x.rank)), ())
    return g.add(pw.Bitcast(F32), g.apply(pw.MAXIMUM, largest, 0))


def _innermost_axis(x: Node) -> int:
    """Guess the axis that will be contiguous in `x`: the channels, if it is computed from a convolution's result."""
    while isinstance(x.op, pw.Elementwise | Concat):
        x = max(x.inputs, key=lambda operand: len(varying_axes(operand)))
    index = identity(x.shape)
    if isinstance(x.op, ViewOp) and x.op.index[-1:] == index[1:2] != (0,):
        return 1
    return x.rank - 1
