"""Arithmetic, comparisons, activations and conversions."""

import functools
import math
from typing import Any

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, common_dtype, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.types import DType


def _apply_promoted(formula: pw.Formula, g: Lowering, *operands: Any) -> Node:
    """Apply `formula` to the operands, after promoting each to the result's dtype."""
    return g.apply(formula, *map(g.operand, operands))


def _compare(formula: pw.Formula, g: Lowering, x: Any, y: Any) -> Node:
    """Apply a comparison, after promoting both operands to their common dtype."""
    dtype = common_dtype(x, y)
    return g.apply(formula, g.operand(x, dtype), g.operand(y, dtype))


def _round(formula: pw.Formula, g: Lowering, x: Node) -> Node:
    """Apply a rounding function to floats. Integers are returned as they are."""
    return g.apply(formula, g.operand(x)) if x.dtype.is_float else x


def _tensor_and_scalar(*names: str) -> str:
    """List the `Tensor` and `Scalar` overloads of each operator, in the form that `lowers` takes."""
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


_PROMOTED = {
    "neg": pw.NEGATE,
    "abs": pw.ABSOLUTE,
    "maximum max.other": pw.MAXIMUM,
    "minimum min.other": pw.MINIMUM,
    "relu": pw.RELU,
    "rsqrt": pw.RSQRT,
    "sigmoid": pw.SIGMOID,
    "silu": pw.SILU,
    _tensor_and_scalar("remainder") + " remainder.Scalar_Tensor": pw.REMAINDER,
    _tensor_and_scalar("fmod"): pw.FMOD,
    _tensor_and_scalar("copysign"): pw.FUNCTIONS["copysign"],
    _tensor_and_scalar("bitwise_and", "__and__") + " logical_and": pw.AND,
    _tensor_and_scalar("bitwise_or", "__or__") + " logical_or": pw.OR,
    _tensor_and_scalar("bitwise_xor", "__xor__") + " logical_xor": pw.XOR,
    _tensor_and_scalar("__lshift__") + " bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": pw.SHIFT_LEFT,
    _tensor_and_scalar("__rshift__") + " bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": pw.SHIFT_RIGHT,
    "bitwise_not logical_not": pw.NOT,
} | {name: formula for name, formula in pw.FUNCTIONS.items() if name not in ("copysign", "nextafter")}
_COMPARED = {
    "eq": pw.EQUAL,
    "ne": pw.NOT_EQUAL,
    "lt": pw.LESS,
    "le": pw.LESS_EQUAL,
    "gt": pw.GREATER,
    "ge": pw.GREATER_EQUAL,
}

for _names, _formula in _PROMOTED.items():
    lowers(_names)(functools.partial(_apply_promoted, _formula))
for _names, _formula in _COMPARED.items():
    lowers(_tensor_and_scalar(_names))(functools.partial(_compare, _formula))
for _names, _formula in pw.ROUNDINGS.items():
    lowers("round" if _names == "rint" else _names)(functools.partial(_round, _formula))


def _scaled(g: Lowering, x: Any, alpha: Any) -> Node:
    return g.operand(x) if alpha == 1 else g.apply(pw.MULTIPLY, g.operand(x), g.operand(alpha))


@lowers(_tensor_and_scalar("add"))
def add(g: Lowering, x: Any, y: Any, alpha: Any) -> Node:
    return g.apply(pw.ADD, g.operand(x), _scaled(g, y, alpha))


@lowers(_tensor_and_scalar("sub"))
def subtract(g: Lowering, x: Any, y: Any, alpha: Any) -> Node:
    return g.apply(pw.SUBTRACT, g.operand(x), _scaled(g, y, alpha))


@lowers(_tensor_and_scalar("rsub"))
def reverse_subtract(g: Lowering, x: Any, y: Any, alpha: Any) -> Node:
    return subtract(g, y, x, alpha)


@lowers(_tensor_and_scalar("mul"))
def multiply(g: Lowering, x: Any, y: Any) -> Node:
    return g.apply(pw.MULTIPLY, g.operand(x), g.factor(y))


@lowers(_tensor_and_scalar("div", "true_divide") + " div.Tensor_mode div.Scalar_mode")
def divide(g: Lowering, x: Any, y: Any, rounding: str | None = None) -> Node:
    formula = {None: pw.DIVIDE, "floor": pw.FLOOR_DIVIDE, "trunc": pw.TRUNCATE_DIVIDE}[rounding]
    return g.apply(formula, g.operand(x), g.factor(y))


lowers("floor_divide floor_divide.Scalar")(functools.partial(divide, rounding="floor"))


@lowers("nextafter")
def next_after(g: Lowering, x: Node, towards: Node) -> Node:
    if g.result.dtype.is_half:
        raise Unsupported("its kernel takes only float32 and float64")
    return _apply_promoted(pw.FUNCTIONS["nextafter"], g, x, towards)


@lowers("reciprocal")
def reciprocal(g: Lowering, x: Node) -> Node:
    return g.apply(pw.DIVIDE, 1, g.operand(x))


@lowers("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(g: Lowering, x: Any, exponent: Any) -> Node:
    """Lower `pow`. Small integer exponents become multiplications, and 0.5 and -0.5 become square roots."""
    base = g.operand(x)
    if isinstance(exponent, int | float):
        if exponent in (0, 1, 2, 3) or (base.dtype.is_float and exponent in (-1, -2)):
            result = g.broadcast(g.tensor(1, base.dtype), base.shape)
            for _ in range(abs(int(exponent))):
                result = g.apply(pw.MULTIPLY, result, base)
            return g.apply(pw.DIVIDE, 1, result) if exponent < 0 else result
        if abs(exponent) == 0.5:
            return g.apply(pw.SQRT if exponent > 0 else pw.RSQRT, base)
    return g.apply(pw.POW if base.dtype.is_float else pw.INTEGER_POWER, base, g.operand(exponent))


@lowers("gelu")
def gelu(g: Lowering, x: Node, approximate: str) -> Node:
    return g.apply(pw.GELU_TANH if approximate == "tanh" else pw.GELU, g.operand(x))


@lowers("clamp clamp.Tensor hardtanh")
def clamp(g: Lowering, x: Node, low: Any, high: Any = None) -> Node:
    x = g.operand(x)
    if low is not None:
        x = g.apply(pw.MAXIMUM, x, g.operand(low))
    if high is not None:
        x = g.apply(pw.MINIMUM, x, g.operand(high))
    return x


lowers("clamp_min clamp_min.Tensor")(clamp)


@lowers("clamp_max clamp_max.Tensor")
def clamp_max(g: Lowering, x: Node, high: Any) -> Node:
    return clamp(g, x, None, high)


@lowers("sign")
def sign(g: Lowering, x: Node) -> Node:
    x = g.operand(x)
    if x.dtype is DType.BOOL:
        return x
    positive = g.cast(g.apply(pw.GREATER, x, 0), x.dtype)
    negative = g.cast(g.apply(pw.LESS, x, 0), x.dtype)
    return g.apply(pw.SUBTRACT, positive, negative)


@lowers("isnan")
def is_nan(g: Lowering, x: Node) -> Node:
    return _compare(pw.NOT_EQUAL, g, x, x)


@lowers("isinf")
def is_infinite(g: Lowering, x: Node) -> Node:
    if not x.dtype.is_float:
        return g.full(x.shape, False, DType.BOOL)
    return g.apply(pw.EQUAL, g.apply(pw.ABSOLUTE, g.operand(x, x.dtype)), math.inf)


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(g: Lowering, condition: Node, x: Any, y: Any) -> Node:
    dtype = g.result.dtype
    return g.apply(pw.Where(), g.cast(condition, DType.BOOL), g.tensor(x, dtype), g.tensor(y, dtype))


@lowers(_tensor_and_scalar("masked_fill"))
def masked_fill(g: Lowering, x: Node, mask: Node, value: Any) -> Node:
    return where(g, mask, value, x)


@lowers(
    "_to_copy to.dtype to.dtype_layout to.device to.other type_as prims::convert_element_type "
    "clone contiguous alias detach lift_fresh lift_fresh_copy resolve_conj resolve_neg positive"
)
def convert(g: Lowering, x: Node, *_: Any) -> Node:
    """Lower a copy or a dtype conversion to `x` itself, since the translator casts each result to its dtype."""
    return x


@lowers("view.dtype")
def reinterpret(g: Lowering, x: Node, *_: Any) -> Node:
    return x if x.dtype is g.result.dtype else g.add(pw.Bitcast(g.result.dtype), x)


@lowers("copy fill.Scalar fill.Tensor")
def overwrite(g: Lowering, x: Node, value: Any, *_: Any) -> Node:
    """Lower `copy` or `fill`: the result is `value`, with the dtype and shape of `x`."""
    return g.broadcast(g.tensor(value, x.dtype), x.shape)


@lowers("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(g: Lowering, x: Node, probability: float, training: bool) -> Node:
    """Lower dropout that is turned off to `x` itself. Raises `Unsupported` if it is on."""
    if training and probability:
        raise Unsupported("it draws random numbers; call .eval() on the model to turn it off")
    return x


@lowers("native_dropout")
def dropout_with_mask(g: Lowering, x: Node, probability: float, training: bool | None) -> list[Node]:
    return [dropout(g, x, probability, training is not False), g.full(x.shape, True, DType.BOOL)]


@lowers("rrelu")
def rrelu(g: Lowering, x: Node, low: float, high: float, training: bool, *_: Any) -> Node:
    """Lower randomized leaky ReLU for inference, where its slope is the mean of the two bounds."""
    x = g.operand(dropout(g, x, 1, training))
    is_positive = g.apply(pw.GREATER, x, 0)
    scaled = g.apply(pw.MULTIPLY, x, (low + high) / 2)
    return g.apply(pw.Where(), is_positive, x, scaled)
