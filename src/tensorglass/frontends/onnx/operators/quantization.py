"""Lowers ONNX's quantized operators. 8-bit matmuls accumulate in float32, in blocks of K short enough to be exact."""

import functools
from collections.abc import Callable
from typing import Any

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in, lowers
from tensorglass.frontends.onnx.operators.matrices import matmul
from tensorglass.frontends.onnx.operators.windows import convolution
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.sizes import ceil_divide, product
from tensorglass.ir.types import DType

# Float32 holds every integer up to 2**24, and a product of two offset 8-bit values is at most 255 * 255.
EXACT_TERMS = 256


def _broadcast_parameter(g: OnnxLowering, values: Node, x: Node, axis: int, block: int = 0) -> Node:
    """Give each element of `x` its scale or zero point, from `values` per tensor, per `axis` or per `block`."""
    if values.type.count == 1:
        return g.reshape(values, ())
    index = identity(x.shape)
    axis = axis_in(axis, x.rank)
    if block:
        g.require_equal(values.shape[axis], ceil_divide(x.shape[axis], block))
        return g.view(values, x.shape, replaced(index, axis, index[axis] // block))
    g.require_equal(values.shape[0], x.shape[axis])
    return g.view(values, x.shape, (index[axis],))


def _subtract_zero_point(g: OnnxLowering, x: Node, zero: Node | None, dtype: DType = DType.F32) -> Node:
    """Convert `x` to `dtype`, and subtract the zero point if there is one."""
    return g.apply(pw.SUBTRACT, g.cast(x, dtype), g.cast(zero, dtype)) if zero else g.cast(x, dtype)


def _round_and_saturate(g: OnnxLowering, x: Node, zero: Node | None, dtype: DType) -> Node:
    """Round `x` to the nearest integer, add the zero point, and saturate to `dtype`."""
    if not dtype.is_integer or dtype.size > 2:
        raise Unsupported(f"there is no kernel that quantizes to {dtype}")
    rounded = g.apply(pw.ADD, g.apply(pw.ROUNDINGS["rint"], x), g.cast(zero, x.dtype) if zero else 0)
    return g.cast(g.apply(pw.MINIMUM, g.apply(pw.MAXIMUM, rounded, dtype.limits[0]), dtype.limits[1]), dtype)


@lowers("QuantizeLinear")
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
    dtype = DType.U8
    if zero:
        dtype = zero.dtype
    elif output_dtype:
        dtype = our_dtype(output_dtype)
    division_type = scale.dtype if scale.dtype.is_float else DType.F32
    if precision:
        division_type = our_dtype(precision)

    def at_precision(y: Node) -> Node:
        return g.cast(g.cast(y, division_type), division_type.arithmetic)

    scales = _broadcast_parameter(g, scale, x, axis, block_size)
    ratio = at_precision(g.apply(pw.DIVIDE, at_precision(x), at_precision(scales)))
    return _round_and_saturate(g, ratio, zero and _broadcast_parameter(g, zero, x, axis, block_size), dtype)


@lowers("DequantizeLinear")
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
    steps = _subtract_zero_point(g, x, zero and _broadcast_parameter(g, zero, x, axis, block_size))
    result = g.apply(pw.MULTIPLY, steps, _broadcast_parameter(g, g.cast(scale, DType.F32), x, axis, block_size))
    return g.cast(result, our_dtype(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(g: OnnxLowering, x: Node) -> list[Node]:
    """Quantize `x` to uint8 over its own range, widened to include 0. Also returns the scale and the zero point."""
    low = g.apply(pw.MINIMUM, g.reshape(g.reduce("min", x, range(x.rank)), ()), 0)
    high = g.apply(pw.MAXIMUM, g.reshape(g.reduce("max", x, range(x.rank)), ()), 0)
    span = g.apply(pw.SUBTRACT, high, low)
    scale = g.apply(pw.Where(), g.apply(pw.EQUAL, span, 0), 1, g.apply(pw.DIVIDE, span, 255))
    zero = _round_and_saturate(g, g.apply(pw.DIVIDE, g.apply(pw.NEGATE, low), scale), None, DType.U8)
    return [_round_and_saturate(g, g.apply(pw.DIVIDE, x, scale), zero, DType.U8), scale, zero]


def _per_row(g: OnnxLowering, values: Node) -> Node:
    """Shape a scale or a zero point to broadcast over a matrix, where a vector has one value for each row."""
    if values.rank == 1 and values.type.count != 1:
        return g.reshape(values, (*values.shape, 1))
    return _scalar_if_single(g, values)


def _scalar_if_single(g: OnnxLowering, values: Node) -> Node:
    return g.reshape(values, ()) if values.type.count == 1 else values


def _sum_k_blocks(g: OnnxLowering, k: int, block: int, partial_sum: Callable[[int, int], Node]) -> Node:
    """Split the reduction dimension `k` into blocks, and add up `partial_sum(start, length)` of each in int32."""
    parts = (g.cast(partial_sum(start, min(block, k - start)), DType.I32) for start in range(0, max(k, 1), block))
    return functools.reduce(functools.partial(g.apply, pw.ADD), parts)


@lowers("MatMulInteger")
def integer_matmul(g: OnnxLowering, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    """Multiply two 8-bit matrices, less their zero points, into an exact int32 result."""
    a = _subtract_zero_point(g, a, a_zero and _per_row(g, a_zero))
    b = _subtract_zero_point(g, b, b_zero and _scalar_if_single(g, b_zero))
    g.require_equal(a.shape[-1], b.shape[-2:][0])

    def partial_sum(start: int, length: int) -> Node:
        return matmul(g, g.slice(a, -1, start, length), g.slice(b, max(b.rank - 2, 0), start, length))

    return _sum_k_blocks(g, g.specialize(a.shape[-1]), EXACT_TERMS, partial_sum)


@lowers("QLinearMatMul")
def quantized_matmul(
    g: OnnxLowering, a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, scale: Node, zero: Node
) -> Node:
    accumulators = integer_matmul(g, a, b, a_zero, b_zero)
    a_scale = _per_row(g, a_scale)
    b_scale = _scalar_if_single(g, b_scale)
    return _requantize(g, accumulators, a_scale, b_scale, _per_row(g, scale), _per_row(g, zero))


def _requantize(g: OnnxLowering, accumulators: Node, a_scale: Node, b_scale: Node, scale: Node, zero: Node) -> Node:
    """Rescale int32 accumulators from the operands' scales to the output's, and quantize them."""
    a_scale, b_scale, scale = (g.cast(x, DType.F32) for x in (a_scale, b_scale, scale))
    factor = g.apply(pw.DIVIDE, g.apply(pw.MULTIPLY, a_scale, b_scale), scale)
    return _round_and_saturate(g, g.apply(pw.MULTIPLY, g.cast(accumulators, DType.F32), factor), zero, zero.dtype)


@lowers("ConvInteger")
def integer_convolution(
    g: OnnxLowering,
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    group: int = 1,
    **settings: Any,
) -> Node:
    """Convolve 8-bit tensors, less their zero points, into an exact int32 result, a block of channels at a time."""
    taps = g.specialize(product(w.shape[2:]))
    channels = g.specialize(w.shape[1])  # In each group.
    dtype = DType.F32 if taps <= EXACT_TERMS else DType.I32
    x = _subtract_zero_point(g, x, x_zero and g.reshape(x_zero, ()), dtype)
    w = _subtract_zero_point(g, w, w_zero and _broadcast_parameter(g, w_zero, w, 0), dtype)
    g.require_equal(x.shape[1], group * channels)

    def partial_sum(start: int, length: int) -> Node:
        shape = replaced(x.shape, 1, group * length)
        channel = identity(shape)[1]
        source_channel = channel // length * channels + start + channel % length
        inputs = g.view(x, shape, replaced(identity(shape), 1, source_channel))
        return convolution(g, inputs, g.slice(w, 1, start, length), group=group, **settings)

    return _sum_k_blocks(g, channels, EXACT_TERMS // taps or channels, partial_sum)


@lowers("QLinearConv")
def quantized_convolution(
    g: OnnxLowering,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    **settings: Any,
) -> Node:
    """Convolve 8-bit tensors, add the int32 bias, and requantize the result."""
    accumulators = integer_convolution(g, x, w, x_zero, w_zero, **settings)
    if bias:
        accumulators = g.apply(pw.ADD, accumulators, _broadcast_parameter(g, bias, accumulators, 1))
    x_scale = _scalar_if_single(g, x_scale)
    w_scale = _broadcast_parameter(g, w_scale, accumulators, 1)
    return _requantize(g, accumulators, x_scale, w_scale, _scalar_if_single(g, scale), _scalar_if_single(g, zero))
