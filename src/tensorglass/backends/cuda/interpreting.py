"""Stand-ins for what Triton's interpreter lacks or gets wrong: NVIDIA's math library, and products of bfloat16."""

import functools
import math
from typing import Any

import numpy as np
import triton.language as tl

_NUMPY_NAMES = {"pow": "power", "sqrt_rn": "sqrt", "atan2": "arctan2"}
_NUMPY_NAMES |= {f"a{name}{end}": f"arc{name}{end}" for name in ("sin", "cos", "tan") for end in ("", "h")}


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _apply(name: str, *operands: Any) -> Any:
    scalar = {"erf": math.erf, "erfc": math.erfc, "lgamma": _log_gamma}.get(name)
    function = np.vectorize(scalar, otypes=[float]) if scalar else getattr(np, _NUMPY_NAMES.get(name, name))
    shaped = functools.reduce(
        lambda x, y: x + y, operands, operands[0]
    )  # A new tensor, of the result's shape and type.
    shaped.handle.data = function(*(x.handle.data for x in operands)).astype(shaped.handle.data.dtype)
    return shaped


class _Library:
    def __getattr__(self, name: str) -> Any:
        return functools.partial(_apply, name)


def _dot_bfloat16(a: Any, b: Any, c: Any) -> Any:
    a, b = ((x.to(tl.int32) << 16).to(tl.float32, bitcast=True) for x in (a, b))
    return tl.dot(a, b, c, input_precision="ieee")


STAND_INS: dict[str, Any] = {"libdevice": _Library(), "_dot_bfloat16": _dot_bfloat16}
