"""Formulas, reductions and products of blocks, in Triton."""

import math
from typing import Any

from tensorglass.backends.cuda.kernels.writer import BOOL, F32, I32, I64, Value, Writer
from tensorglass.ir.operators import Combine
from tensorglass.ir.types import DType

# For `tl.reduce` and `tl.associative_scan`, by name.
COMBINERS = {
    "sum": "x + y",
    "prod": "x * y",
    "max": "tl.where((x < y) | (y != y), y, x)",
    "min": "tl.where((x > y) | (y != y), y, x)",
}


class TritonMath:
    """The `Math` of pointwise formulas, for the term numbered `check`, in the lanes of `mask`."""

    def __init__(self, w: Writer, check: int = 0, mask: Value | None = None) -> None:
        self.w, self.check, self.mask = w, check, mask

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        return self.w.where(condition, then, otherwise)

    def equal(self, x: Any, y: Any) -> Value:
        return self.w.equal(x, y)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return self.w.reinterpret(x, dtype)

    def convert(self, x: Value, dtype: DType) -> Value:
        w = self.w
        if x.dtype is dtype:
            return x
        x = w.reinterpret(w.cast(x, I32) << 16, F32) if x.dtype is DType.BF16 else w.cast(x, x.dtype.arithmetic)
        if dtype is BOOL:
            return ~w.equal(x, 0)
        if x.dtype.is_float and dtype.is_integer:  # Through a wide type, so that a narrow one wraps around.
            return w.cast(w.cast(x, I64 if dtype in (I64, DType.U8) else I32), dtype)
        x = w.cast(w.cast(x, DType.U8) if x.dtype is BOOL else x, dtype.arithmetic)
        if dtype is DType.BF16:
            bits = w.reinterpret(x, I32)
            return w.cast(w.where(w.equal(x, x), (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0), dtype)
        return w.cast(x, dtype)

    def quotient(self, x: Value, y: Value) -> Value:
        w, zero = self.w, self.w.equal(y, 0)
        w.fail_if(zero if self.mask is None else zero & self.mask, self.check, y, -1)
        if not x.dtype.is_signed:
            return x // w.where(zero, 1, y)
        negates = w.equal(y, -1)  # The lowest integer divided by -1 is undefined.
        return w.where(negates, -x, x // w.where(zero | negates, 1, y))

    def normal_cdf(self, x: Value) -> Value:
        return self.function("erfc", x * -math.sqrt(0.5)) * 0.5

    def function(self, name: str, *operands: Value) -> Value:
        values = self.w.unify(*operands)
        called = {"fabs": "tl.abs", "sqrt": "libdevice.sqrt_rn"}.get(name, f"libdevice.{name}")
        return self.w.let(f"{called}({', '.join(map(str, values))})", values[0].dtype)


def reduce(w: Writer, x: Value, combine: Combine, dimension: int) -> Value:
    """The dimension stays, with one element. A NaN wins."""
    wide = x if x.dtype.size >= 4 else w.cast(x, I32)
    if combine == "prod":
        return TritonMath(w).convert(w.let(f"tl.reduce({wide}, {dimension}, _prod, True)", wide.dtype), x.dtype)
    result = w.let(f"tl.{combine}({wide}, {dimension}, keep_dims=True)", wide.dtype)
    if combine != "sum" and x.dtype.is_float:
        nans = reduce(w, w.where(w.equal(x, x), 0, x), "sum", dimension)
        result = w.where(w.equal(nans, nans), result, nans)
    return TritonMath(w).convert(result, x.dtype)


def add_product(w: Writer, total: Value, a: Value, b: Value) -> Value:
    """Never in TF32."""
    if a.dtype is DType.BF16:
        return w.let(f"_dot_bfloat16({a}, {b}, {total})", F32)
    return w.let(f'tl.dot({a}, {b}, {total}, input_precision="ieee")', F32)
