"""Lowers the matmuls and convolutions of 8-bit integers, which all become an exact `IntegerConvolution`."""

from typing import Any

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators.quantization import broadcast_parameter, dynamic_quantize, zero_point
from tensorglass.frontends.onnx.operators.windows import Ints, sliding_windows
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.shared.convolution import grouped_weights
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.graph import Node
from tensorglass.ir.quantization import Dequantize, IntegerConvolution, Quantize
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32


def _scalar_if_single(g: OnnxLowering, values: Node) -> Node:
    return g.reshape(values, ()) if values.type.count == 1 else values


def _per_row(g: OnnxLowering, values: Node) -> Node:
    """Shape a scale or a zero point to broadcast over a matrix, where a vector has one value for each row."""
    if values.rank == 1 and values.type.count != 1:
        return g.reshape(values, (*values.shape, 1))
    return _scalar_if_single(g, values)


def _scaled(g: OnnxLowering, sums: Node, scale: Node) -> Node:
    return g.apply(Dequantize(), sums, scale, g.full((), 0, I32))


def _product(g: OnnxLowering, a_scale: Node, b_scale: Node) -> Node:
    return g.apply(pw.MULTIPLY, g.cast(a_scale, F32), g.cast(b_scale, F32))


def _requantize(g: OnnxLowering, sums: Node, sums_scale: Node, scale: Node, zero: Node) -> Node:
    """Rescale int32 sums from their own scale to the output's, and quantize them."""
    factor = g.apply(pw.DIVIDE, sums_scale, g.cast(scale, F32))
    return g.apply(Quantize(), _scaled(g, sums, factor), g.full((), 1, F32), zero)


@lowers("MatMulInteger")
def integer_matmul(g: OnnxLowering, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    """Multiply two 8-bit tensors, less their zero points, by NumPy's rules into an exact int32 result."""
    batch = g.common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    a = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
    b = g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    g.require_equal(a.shape[-1], b.shape[-2])
    if 0 in (*a.shape, *b.shape):
        return g.full(shape, 0, I32)
    a_zero = _per_row(g, zero_point(g, a_zero, a))
    b_zero = _scalar_if_single(g, zero_point(g, b_zero, b))
    if a_zero.rank == 0:
        return g.reshape(_multiply(g, a, b, a_zero, b_zero), shape)
    # The kernel takes one zero point for all rows. What each row's own takes away is a multiple of B's column sums.
    sums = _multiply(g, a, b, g.full((), 0, a.dtype), b_zero)
    column_sums = g.reduce("sum", g.apply(pw.SUBTRACT, g.cast(b, I32), g.cast(b_zero, I32)), [b.rank - 2])
    return g.reshape(g.apply(pw.SUBTRACT, sums, g.apply(pw.MULTIPLY, g.cast(a_zero, I32), column_sums)), shape)


def _multiply(g: OnnxLowering, a: Node, b: Node, a_zero: Node, b_zero: Node) -> Node:
    """Multiply matrices as a convolution with no windows, whose groups are the batches unless they share one `b`."""
    batch = g.common_shape(a.shape[:-2], b.shape[:-2])
    k, columns = b.shape[-2:]
    a = g.broadcast(a, (*batch, a.shape[-2], k))
    shape = replaced(a.shape, -1, columns)
    rows = product(a.shape[:-1])
    if product(b.shape[:-2]) != 1:
        rows = a.shape[-2]
        b = g.broadcast(b, (*batch, k, columns))
    groups = product(b.shape[:-2])
    zeros = g.reshape(g.broadcast(b_zero, replaced(b.shape, -2, 1)), (groups * columns,))
    x = g.reshape(g.move_axis(g.reshape(a, (groups, rows, k)), 0, 1), (rows, groups * k))
    sums = g.add(IntegerConvolution(()), x, g.reshape(b, (groups, k, columns)), a_zero, zeros)
    return g.reshape(g.move_axis(g.reshape(sums, (rows, groups, columns)), 0, 1), shape)


@lowers("QLinearMatMul")
def quantized_matmul(
    g: OnnxLowering, a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, scale: Node, zero: Node
) -> Node:
    sums_scale = _product(g, _per_row(g, a_scale), _scalar_if_single(g, b_scale))
    return _requantize(g, integer_matmul(g, a, b, a_zero, b_zero), sums_scale, _per_row(g, scale), _per_row(g, zero))


@lowers("com.microsoft.QGemm")
def quantized_gemm(
    g: OnnxLowering,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    """Compute `alpha * (a @ b + bias)` on integers. The result is quantized if it has a scale, and else float32."""
    a = g.move_axis(a, -1, -2) if transA else a
    b = g.move_axis(b, -1, -2) if transB else b
    sums = integer_matmul(g, a, b, a_zero, b_zero)
    if bias:
        sums = g.apply(pw.ADD, sums, g.broadcast(bias, sums.shape))
    sums_scale = _product(g, g.apply(pw.MULTIPLY, g.reshape(a_scale, ()), alpha), _scalar_if_single(g, b_scale))
    if scale is None:
        return _scaled(g, sums, sums_scale)
    return _requantize(g, sums, sums_scale, g.reshape(scale, ()), g.reshape(zero_point(g, zero, zero or a), ()))


@lowers("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    g: OnnxLowering,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    """Multiply two 8-bit tensors exactly, scale the sums to floats, and add the bias."""
    scale = _product(g, _scalar_if_single(g, a_scale), _scalar_if_single(g, b_scale))
    result = _scaled(g, integer_matmul(g, a, b, a_zero, b_zero), scale)
    return g.cast(g.apply(pw.ADD, result, g.cast(bias, F32)) if bias else result, a_scale.dtype)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    g: OnnxLowering, x: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    a, a_scale, a_zero = dynamic_quantize(g, x)
    return integer_matmul_to_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _convolve(
    g: OnnxLowering,
    x: Node,
    w: Node,
    x_zero: Node | None,
    w_zero: Node | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Node:
    """Convolve channels-last `x` with `w[out, in, *taps]`, less their zero points, into channels-last int32."""
    windows, _ = sliding_windows(g, x.shape[1:-1], w.shape[2:], auto_pad, 0, strides, dilations, pads)
    g.require_equal(x.shape[-1], w.shape[1] * group)
    if 0 in (*x.shape, *w.shape):
        return g.full((x.shape[0], *(window.count for window in windows), w.shape[0]), 0, I32)
    pixels = g.conform(x, (w.shape[1] * group,))
    zeros = (g.reshape(zero_point(g, x_zero, x), ()), g.broadcast(zero_point(g, w_zero, w), w.shape[:1]))
    return g.add(IntegerConvolution(windows), pixels, grouped_weights(g, w, group), *zeros)


@lowers("ConvInteger")
def integer_convolution(
    g: OnnxLowering, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None, **settings: Any
) -> Node:
    return g.move_axis(_convolve(g, g.move_axis(x, 1, -1), w, x_zero, w_zero, **settings), -1, 1)


@lowers("QLinearConv com.microsoft.QLinearConv")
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
    *,
    channels_last: int = 0,
    **settings: Any,
) -> Node:
    """Convolve 8-bit tensors, add the int32 bias, and requantize the result."""
    channel_axis = -1 if channels_last else 1
    sums = _convolve(g, g.move_axis(x, channel_axis, -1), w, x_zero, w_zero, **settings)
    if bias:
        sums = g.apply(pw.ADD, sums, broadcast_parameter(g, bias, sums, -1))
    sums_scale = _product(g, g.reshape(x_scale, ()), _scalar_if_single(g, w_scale))
    result = _requantize(g, sums, sums_scale, g.reshape(scale, ()), g.reshape(zero, ()))
    return g.move_axis(result, -1, channel_axis)
