"""Quantized operators. Products of 8-bit integers are summed in float32, in runs short enough to be exact."""

import functools
from collections.abc import Callable
from typing import Any

from tensorglass.frontends.onnx.lowering import Lowering, axis_in, lowers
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


def _parameter(g: Lowering, values: Node, x: Node, axis: int, block: int = 0) -> Node:
    """A scale or a zero point, for each element of `x`."""
    if values.type.count == 1:
        return g.reshape(values, ())
    index = identity(x.shape)
    axis = axis_in(axis, x.rank)
    g.require_equal(values.shape[axis if block else 0], ceil_divide(x.shape[axis], block or 1))
    return g.view(values, x.shape, replaced(index, axis, index[axis] // block) if block else (index[axis],))


def _offset(g: Lowering, x: Node, zero: Node | None, dtype: DType = DType.F32) -> Node:
    return g.apply(pw.SUBTRACT, g.cast(x, dtype), g.cast(zero, dtype)) if zero else g.cast(x, dtype)


def _saturated(g: Lowering, x: Node, zero: Node | None, dtype: DType) -> Node:
    if not dtype.is_integer or dtype.size > 2:
        raise Unsupported(f"there is no kernel that quantizes to {dtype}")
    whole = g.apply(pw.ADD, g.apply(pw.ROUNDINGS["rint"], x), g.cast(zero, x.dtype) if zero else 0)
    return g.cast(g.apply(pw.MINIMUM, g.apply(pw.MAXIMUM, whole, dtype.limits[0]), dtype.limits[1]), dtype)


@lowers("QuantizeLinear")
def quantize(
    g: Lowering,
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
    dtype = zero.dtype if zero else our_dtype(output_dtype) if output_dtype else DType.U8
    divided_in = our_dtype(precision) if precision else scale.dtype if scale.dtype.is_float else DType.F32
    operands = (
        g.cast(g.cast(y, divided_in), divided_in.arithmetic) for y in (x, _parameter(g, scale, x, axis, block_size))
    )
    ratio = g.cast(g.cast(g.apply(pw.DIVIDE, *operands), divided_in), divided_in.arithmetic)
    return _saturated(g, ratio, zero and _parameter(g, zero, x, axis, block_size), dtype)


@lowers("DequantizeLinear")
def dequantize(
    g: Lowering,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    steps = _offset(g, x, zero and _parameter(g, zero, x, axis, block_size))
    result = g.apply(pw.MULTIPLY, steps, _parameter(g, g.cast(scale, DType.F32), x, axis, block_size))
    return g.cast(result, our_dtype(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear")
def quantize_to_fit(g: Lowering, x: Node) -> list[Node]:
    low = g.apply(pw.MINIMUM, g.reshape(g.reduce("min", x, range(x.rank)), ()), 0)
    high = g.apply(pw.MAXIMUM, g.reshape(g.reduce("max", x, range(x.rank)), ()), 0)
    span = g.apply(pw.SUBTRACT, high, low)
    scale = g.apply(pw.Where(), g.apply(pw.EQUAL, span, 0), 1, g.apply(pw.DIVIDE, span, 255))
    zero = _saturated(g, g.apply(pw.DIVIDE, g.apply(pw.NEGATE, low), scale), None, DType.U8)
    return [_saturated(g, g.apply(pw.DIVIDE, x, scale), zero, DType.U8), scale, zero]


def _by_row(g: Lowering, values: Node) -> Node:
    return g.reshape(values, (*values.shape, 1)) if values.rank == 1 and values.type.count != 1 else _single(g, values)


def _single(g: Lowering, values: Node) -> Node:
    return g.reshape(values, ()) if values.type.count == 1 else values


def _sum_in_runs(g: Lowering, depth: int, run: int, part: Callable[[int, int], Node]) -> Node:
    parts = (g.cast(part(start, min(run, depth - start)), DType.I32) for start in range(0, max(depth, 1), run))
    return functools.reduce(functools.partial(g.apply, pw.ADD), parts)


@lowers("MatMulInteger")
def integer_matmul(g: Lowering, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    a, b = _offset(g, a, a_zero and _by_row(g, a_zero)), _offset(g, b, b_zero and _single(g, b_zero))
    g.require_equal(a.shape[-1], b.shape[-2:][0])

    def part(start: int, length: int) -> Node:
        return matmul(g, g.slice(a, -1, start, length), g.slice(b, max(b.rank - 2, 0), start, length))

    return _sum_in_runs(g, g.integer(a.shape[-1]), EXACT_TERMS, part)


@lowers("QLinearMatMul")
def quantized_matmul(
    g: Lowering, a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, scale: Node, zero: Node
) -> Node:
    return _requantized(
        g,
        integer_matmul(g, a, b, a_zero, b_zero),
        _by_row(g, a_scale),
        _single(g, b_scale),
        _by_row(g, scale),
        _by_row(g, zero),
    )


def _requantized(g: Lowering, sums: Node, a_scale: Node, b_scale: Node, scale: Node, zero: Node) -> Node:
    a_scale, b_scale, scale = (g.cast(x, DType.F32) for x in (a_scale, b_scale, scale))
    factor = g.apply(pw.DIVIDE, g.apply(pw.MULTIPLY, a_scale, b_scale), scale)
    return _saturated(g, g.apply(pw.MULTIPLY, g.cast(sums, DType.F32), factor), zero, zero.dtype)


@lowers("ConvInteger")
def integer_convolution(
    g: Lowering,
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    group: int = 1,
    **settings: Any,
) -> Node:
    taps, depth = g.integer(product(w.shape[2:])), g.integer(w.shape[1])
    dtype = DType.F32 if taps <= EXACT_TERMS else DType.I32
    x, w = (
        _offset(g, x, x_zero and g.reshape(x_zero, ()), dtype),
        _offset(g, w, w_zero and _parameter(g, w_zero, w, 0), dtype),
    )
    g.require_equal(x.shape[1], group * depth)

    def part(start: int, length: int) -> Node:
        shape = replaced(x.shape, 1, group * length)
        channel = identity(shape)[1]
        inputs = g.view(x, shape, replaced(identity(shape), 1, channel // length * depth + start + channel % length))
        return convolution(g, inputs, g.slice(w, 1, start, length), group=group, **settings)

    return _sum_in_runs(g, depth, EXACT_TERMS // taps or depth, part)


@lowers("QLinearConv")
def quantized_convolution(
    g: Lowering,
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
    sums = integer_convolution(g, x, w, x_zero, w_zero, **settings)
    sums = g.apply(pw.ADD, sums, _parameter(g, bias, sums, 1)) if bias else sums
    return _requantized(
        g, sums, _single(g, x_scale), _parameter(g, w_scale, sums, 1), _single(g, scale), _single(g, zero)
    )
