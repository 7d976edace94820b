"""Vector code for the functions of C's math library, in float32 and float64, with C's special values.

docs/kernels.md states each function's error bound, and tests/backends/cpu/test_vector_math.py holds it to that.
A lane's result never depends on the other lanes.
"""

from collections.abc import Callable

from tensorglass.backends.cpu.builder import Value
from tensorglass.backends.cpu.kernels.vector_math.arithmetic import fmod, hypot, nextafter
from tensorglass.backends.cpu.kernels.vector_math.division import truncated_quotient
from tensorglass.backends.cpu.kernels.vector_math.exponentials import (
    exp,
    exp2,
    expm1,
    one_plus_exp,
    softmax_exp,
    softmax_shift,
)
from tensorglass.backends.cpu.kernels.vector_math.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from tensorglass.backends.cpu.kernels.vector_math.logarithms import log, log1p, log2, log10
from tensorglass.backends.cpu.kernels.vector_math.powers import power
from tensorglass.backends.cpu.kernels.vector_math.special import erf, erfc, lgamma, normal_cdf
from tensorglass.backends.cpu.kernels.vector_math.trigonometry import acos, asin, atan, atan2, cos, sin, tan

__all__ = [
    "FUNCTIONS",
    "exp",
    "normal_cdf",
    "one_plus_exp",
    "softmax_exp",
    "softmax_shift",
    "tanh",
    "truncated_quotient",
]

# Each takes the builder and then its operands, which have one type and one number of lanes.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{function.__name__: function for function in (exp, exp2, expm1, log, log2, log10, log1p)},
    **{function.__name__: function for function in (sin, cos, tan, asin, acos, atan)},
    **{function.__name__: function for function in (sinh, cosh, tanh, asinh, acosh, atanh)},
    **{function.__name__: function for function in (erf, erfc, lgamma)},
    **{function.__name__: function for function in (atan2, fmod, hypot, nextafter)},
    "pow": power,
}
