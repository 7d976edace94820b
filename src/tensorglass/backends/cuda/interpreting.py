"""Replacements for what Triton's interpreter lacks or gets wrong: NVIDIA's libdevice, and `tl.dot` of bfloat16."""

import functools
import math
from typing import Any

import numpy as np
import triton.language as tl

from tensorglass.backends.cuda.kernels.helpers import DOT_BFLOAT16

# The functions whose names differ between libdevice and NumPy.
_NUMPY_NAMES = {
    "pow": "power",
    "sqrt_rn": "sqrt",
    "asin": "arcsin",
    "acos": "arccos",
    "atan": "arctan",
    "atan2": "arctan2",
    "asinh": "arcsinh",
    "acosh": "arccosh",
    "atanh": "arctanh",
}


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _call_with_numpy(name: str, *operands: Any) -> Any:
    """Compute the libdevice function `name` on the interpreter's tensors, with NumPy or else Python's `math`."""
    scalar = {"erf": math.erf, "erfc": math.erfc, "lgamma": _log_gamma}.get(name)
    function = np.vectorize(scalar, otypes=[float]) if scalar else getattr(np, _NUMPY_NAMES.get(name, name))
    # Adding the operands makes a new tensor of the result's shape and type, whose data is then replaced.
    result = sum(operands, operands[0])
    arrays = [x.handle.data for x in operands]
    result.handle.data = function(*arrays).astype(result.handle.data.dtype)
    return result


class _InterpretedLibdevice:
    """A replacement for Triton's `libdevice` module, whose functions run on the CPU."""

    def __getattr__(self, name: str) -> Any:
        return functools.partial(_call_with_numpy, name)


def _bfloat16_bits_to_float32(bits: Any) -> Any:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


def _dot_bfloat16(a: Any, b: Any, c: Any) -> Any:
    return tl.dot(_bfloat16_bits_to_float32(a), _bfloat16_bits_to_float32(b), c, input_precision="ieee")


# These replace the globals of the same names in a kernel's module.
INTERPRETER_GLOBALS: dict[str, Any] = {"libdevice": _InterpretedLibdevice(), DOT_BFLOAT16: _dot_bfloat16}
