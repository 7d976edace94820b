"""The activations that a model chooses by name and parameters, as ONNX's recurrent and fused operators do."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorglass.ir import pointwise as pw
from tensorglass.ir.pointwise import Math, Number
from tensorglass.ir.types import TensorType


def clamped(m: Math, x: Number, low: float, high: float) -> Number:
    """Limit `x` to the range from `low` to `high`. NaN stays."""
    return m.where(x < low, low, m.where(x > high, high, x))


def _softplus(m: Math, x: Number) -> Number:
    return pw.RELU.scalar(m, x) + m.function("log1p", m.function("exp", -m.function("fabs", x)))


# Each takes `m`, `x`, alpha and beta. The names go into engine files, so they never change.
_BODIES: dict[str, Callable[[Math, Number, float, float], Number]] = {
    "relu": lambda m, x, *_: pw.RELU.scalar(m, x),
    "tanh": lambda m, x, *_: m.function("tanh", x),
    "sigmoid": lambda m, x, *_: pw.SIGMOID.scalar(m, x),
    "softsign": lambda m, x, *_: x / (1 + m.function("fabs", x)),
    "softplus": lambda m, x, *_: _softplus(m, x),
    "hardswish": lambda m, x, *_: x * clamped(m, x * (1 / 6) + 0.5, 0, 1),
    "leakyrelu": lambda m, x, alpha, _: m.where(x < 0, x * alpha, x),
    "thresholdedrelu": lambda m, x, alpha, _: m.where(x > alpha, x, 0),
    "elu": lambda m, x, alpha, _: m.where(x < 0, m.function("expm1", x) * alpha, x),
    "selu": lambda m, x, alpha, beta: m.where(x < 0, m.function("expm1", x) * alpha, x) * beta,
    "affine": lambda m, x, alpha, beta: x * alpha + beta,
    "clip": clamped,
    "hardsigmoid": lambda m, x, alpha, beta: clamped(m, x * alpha + beta, 0, 1),
    "scaledtanh": lambda m, x, alpha, beta: m.function("tanh", x * beta) * alpha,
    "parametricsoftplus": lambda m, x, alpha, beta: _softplus(m, x * beta) * alpha,
}


@dataclass(frozen=True)
class Activation(pw.Elementwise):
    """The activation that ONNX calls `name`, here in lower case, with as many of the two parameters as it takes."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def cost(self) -> int:
        return pw.TRANSCENDENTAL

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(self.name in _BODIES and x.dtype in pw.FLOATS, "a known name and floats", operands)
        return x

    def scalar(self, m: Math, *operands: Number) -> Number:
        return _BODIES[self.name](m, operands[0], self.alpha, self.beta)
