"""Lowers ONNX's arithmetic, comparisons, activations and conversions."""

import functools
import math
from typing import Any

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import broadcast_shapes
from tensorglass.ir.graph import Node
from tensorglass.ir.types import DType

_FORMULAS = {
    "Abs": pw.ABSOLUTE,
    "Neg": pw.NEGATE,
    "Add": pw.ADD,
    "Sub": pw.SUBTRACT,
    "Mul": pw.MULTIPLY,
    "Relu": pw.RELU,
    "Sigmoid": pw.SIGMOID,
    "Not BitwiseNot": pw.NOT,
    "And BitwiseAnd": pw.AND,
    "Or BitwiseOr": pw.OR,
    "Xor BitwiseXor": pw.XOR,
    "Equal": pw.EQUAL,
    "Less": pw.LESS,
    "LessOrEqual": pw.LESS_EQUAL,
    "Greater": pw.GREATER,
    "GreaterOrEqual": pw.GREATER_EQUAL,
    "Floor": pw.ROUNDINGS["floor"],
    "Ceil": pw.ROUNDINGS["ceil"],
    "Round": pw.ROUNDINGS["rint"],
    **{name.capitalize(): pw.FUNCTIONS[name] for name in ("exp", "expm1", "log1p", "sqrt", "erf")},
    **{name.capitalize(): pw.FUNCTIONS[name] for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name.capitalize(): pw.FUNCTIONS[name] for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
}


def _apply(formula: pw.Formula, g: OnnxLowering, *operands: Node) -> Node:
    return g.apply(formula, *operands)


def _combine(formula: pw.Formula, g: OnnxLowering, *operands: Node) -> Node:
    """Combine any number of operands with a binary `formula`, from left to right."""
    return functools.reduce(functools.partial(g.apply, formula), operands)


for _names, _formula in _FORMULAS.items():
    lowers(_names, widened=True)(functools.partial(_apply, _formula))
for _names, _formula in {"Sum": pw.ADD, "Max": pw.MAXIMUM, "Min": pw.MINIMUM}.items():
    lowers(_names, widened=True)(functools.partial(_combine, _formula))


@lowers("Mean", widened=True)
def mean(g: OnnxLowering, *operands: Node) -> Node:
    return g.apply(pw.DIVIDE, _combine(pw.ADD, g, *operands), len(operands))


@lowers("Div", widened=True)
def divide(g: OnnxLowering, x: Node, y: Node) -> Node:
    return g.apply(pw.DIVIDE if x.dtype.is_float else pw.TRUNCATE_DIVIDE, x, y)


@lowers("Mod", widened=True)
def modulo(g: OnnxLowering, x: Node, y: Node, *, fmod: int = 0) -> Node:
    rest = g.apply(pw.FMOD if fmod else pw.REMAINDER, x, y)
    return g.apply(pw.FUNCTIONS["copysign"], rest, y) if x.dtype.is_float and not fmod else rest


@lowers("Reciprocal", widened=True)
def reciprocal(g: OnnxLowering, x: Node) -> Node:
    return g.apply(pw.DIVIDE, 1, x)


@lowers("Pow", widened=True)
def power(g: OnnxLowering, x: Node, exponent: Node) -> Node:
    """Raise `x` to `exponent`, in the type of `x`. A constant exponent of 1, 2 or 3 becomes multiplications."""
    number = g.constant_value(exponent)
    if number is not None and number in (1, 2, 3):
        result = _combine(pw.MULTIPLY, g, *[x] * int(number))
        return g.broadcast(result, broadcast_shapes(x.shape, exponent.shape))
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return g.cast(g.apply(pw.INTEGER_POWER, g.cast(x, DType.I64), g.cast(exponent, DType.I64)), x.dtype)
    dtype = x.dtype if x.dtype is exponent.dtype else DType.F64
    return g.cast(g.apply(pw.POW, g.cast(x, dtype), g.cast(exponent, dtype)), x.dtype)


@lowers("Sign", widened=True)
def sign(g: OnnxLowering, x: Node) -> Node:
    """Give -1, 0 or 1 for each element, and NaN for NaN."""
    positive = g.cast(g.apply(pw.GREATER, x, 0), x.dtype)
    negative = g.cast(g.apply(pw.LESS, x, 0), x.dtype)
    signs = g.apply(pw.SUBTRACT, positive, negative)
    return g.apply(pw.Where(), g.apply(pw.EQUAL, x, x), signs, x)


@lowers("BitShift")
def shift(g: OnnxLowering, x: Node, y: Node, *, direction: str) -> Node:
    return g.apply({"LEFT": pw.SHIFT_LEFT, "RIGHT": pw.SHIFT_RIGHT}[direction], x, y)


@lowers("Clip", widened=True)
def clip(g: OnnxLowering, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else g.apply(pw.MAXIMUM, x, g.reshape(low, ()))
    return x if high is None else g.apply(pw.MINIMUM, x, g.reshape(high, ()))


@lowers("Gelu", widened=True)
def gelu(g: OnnxLowering, x: Node, *, approximate: str = "none") -> Node:
    return g.apply({"none": pw.GELU, "tanh": pw.GELU_TANH}[approximate], x)


@lowers("PRelu", widened=True)
def prelu(g: OnnxLowering, x: Node, slope: Node) -> Node:
    return g.apply(pw.Where(), g.apply(pw.LESS, x, 0), g.apply(pw.MULTIPLY, x, g.broadcast(slope, x.shape)), x)


@lowers("LeakyRelu", widened=True)
def leaky_relu(g: OnnxLowering, x: Node, *, alpha: float = 0.01) -> Node:
    return prelu(g, x, g.full((), alpha, x.dtype))


@lowers("ThresholdedRelu", widened=True)
def thresholded_relu(g: OnnxLowering, x: Node, *, alpha: float = 1) -> Node:
    return g.apply(pw.Where(), g.apply(pw.GREATER, x, alpha), x, 0)


@lowers("Softplus", widened=True)
def softplus(g: OnnxLowering, x: Node) -> Node:
    """Compute `log(1 + exp(x))` in a stable form, since the schema's own body overflows past 88."""
    tail = g.apply(pw.EXP, g.apply(pw.NEGATE, g.apply(pw.ABSOLUTE, x)))
    return g.apply(pw.ADD, g.apply(pw.RELU, x), g.apply(pw.FUNCTIONS["log1p"], tail))


@lowers("IsNaN", widened=True)
def is_nan(g: OnnxLowering, x: Node) -> Node:
    return g.apply(pw.NOT_EQUAL, x, x)


@lowers("IsInf", widened=True)
def is_infinite(g: OnnxLowering, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    tests = []
    if detect_negative:
        tests.append(g.apply(pw.EQUAL, x, -math.inf))
    if detect_positive:
        tests.append(g.apply(pw.EQUAL, x, math.inf))
    return _combine(pw.OR, g, g.full(x.shape, False, DType.BOOL), *tests)


@lowers("Where")
def where(g: OnnxLowering, condition: Node, x: Node, y: Node) -> Node:
    return g.apply(pw.Where(), condition, x, y)


@lowers("Cast")
def cast(g: OnnxLowering, x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """Convert `x` to the type `to`. The other two attributes apply to 8-bit floats alone, and are ignored."""
    return g.rounded(x, our_dtype(to))


@lowers("CastLike")
def cast_like(g: OnnxLowering, x: Node, other: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    return g.rounded(x, other.dtype)


@lowers("BitCast")
def reinterpret(g: OnnxLowering, x: Node, *, to: int) -> Node:
    dtype = our_dtype(to)
    if dtype is DType.BOOL:
        raise Unsupported("not every byte is a bool")
    x = g.cast(x, DType.U8) if x.dtype is DType.BOOL else x
    return x if x.dtype is dtype else g.add(pw.Bitcast(dtype), x)


@lowers("Identity")
def identity(g: OnnxLowering, x: Any) -> list[Any]:
    return [x]  # It may be a sequence.


@lowers("Dropout")
def dropout(g: OnnxLowering, x: Node, ratio: Any = None, training: Node | None = None, *, seed: int = 0) -> list[Node]:
    """Return `x` and a mask that keeps everything. A dropout that would really drop is refused."""
    if training is not None and g.integers(training) != [0] and (ratio is None or g.floats(ratio) != [0]):
        raise Unsupported("it draws random numbers")
    return [x, g.full(x.shape, True, DType.BOOL)]
