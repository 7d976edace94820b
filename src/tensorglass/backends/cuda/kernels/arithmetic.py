"""Emits Triton's arithmetic on blocks: pointwise math with PyTorch's semantics, reductions, and `tl.dot`."""

import math
from typing import Any

from tensorglass.backends.cuda.kernels.helpers import COMBINE_FUNCTIONS, DOT_BFLOAT16
from tensorglass.backends.cuda.kernels.writer import BOOL, F32, I32, I64, TritonValue, TritonWriter
from tensorglass.ir.operators import ReductionKind
from tensorglass.ir.types import DType

# Every other function of C's math library has the same name in libdevice.
_RENAMED_FUNCTIONS = {"fabs": "tl.abs", "sqrt": "libdevice.sqrt_rn"}
_BFLOAT16_NAN = 0x7FC0


class TritonMath:
    """The implementation of `Math` that turns a pointwise operator's formula into Triton statements.

    An integer division by zero is reported as a fault of term number `check`, but only in the lanes of `mask`.
    """

    def __init__(self, w: TritonWriter, check: int = 0, mask: TritonValue | None = None) -> None:
        self.w = w
        self.check = check
        self.mask = mask

    def where(self, condition: TritonValue, then: Any, otherwise: Any) -> TritonValue:
        return self.w.where(condition, then, otherwise)

    def equal(self, x: Any, y: Any) -> TritonValue:
        return self.w.equal(x, y)

    def reinterpret(self, x: TritonValue, dtype: DType) -> TritonValue:
        return self.w.reinterpret(x, dtype)

    def convert(self, x: TritonValue, dtype: DType) -> TritonValue:
        """Convert `x` to `dtype` as PyTorch does. 16-bit floats go by way of float32."""
        w = self.w
        if x.dtype is dtype:
            return x
        x = self._from_bfloat16(x) if x.dtype is DType.BF16 else w.cast(x, x.dtype.arithmetic)
        if dtype is BOOL:
            return ~w.equal(x, 0)
        if x.dtype.is_float and dtype.is_integer:  # Through a wide type, so that a narrow one wraps around.
            if dtype is DType.U64:  # Its upper half has the bits of the negative int64.
                x = w.where(x >= 2.0**63, x - 2.0**64, x)
            wide_type = I32 if dtype.is_signed and dtype.size <= 4 else I64
            return w.cast(w.cast(x, wide_type), dtype)
        x = w.cast(w.bool_as_byte(x), dtype.arithmetic)
        return self._to_bfloat16(x) if dtype is DType.BF16 else w.cast(x, dtype)

    def _from_bfloat16(self, x: TritonValue) -> TritonValue:
        return self.w.reinterpret(self.w.cast(x, I32) << 16, F32)

    def _to_bfloat16(self, x: TritonValue) -> TritonValue:
        """Round float32 to the nearest bfloat16, with ties to even."""
        w = self.w
        bits = w.reinterpret(x, I32)
        is_number = w.equal(x, x)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return w.cast(w.where(is_number, rounded, _BFLOAT16_NAN), DType.BF16)

    def quotient(self, x: TritonValue, y: TritonValue) -> TritonValue:
        """Divide integers, rounding towards zero, and report a fault where the divisor is zero."""
        w = self.w
        is_zero = w.equal(y, 0)
        failed = is_zero if self.mask is None else is_zero & self.mask
        w.fail_if(failed, self.check, y, -1)
        if not x.dtype.is_signed:
            return x // w.where(is_zero, 1, y)
        is_minus_one = w.equal(y, -1)  # The lowest integer divided by -1 is undefined.
        negated = -x
        safe_divisor = w.where(is_zero | is_minus_one, 1, y)
        return w.where(is_minus_one, negated, x // safe_divisor)

    def normal_cdf(self, x: TritonValue) -> TritonValue:
        return self.function("erfc", x * -math.sqrt(0.5)) * 0.5

    def one_plus_exp(self, x: TritonValue) -> TritonValue:
        return 1 + self.function("exp", x)

    def function(self, name: str, *operands: TritonValue) -> TritonValue:
        """Call the GPU's version of the function that C's math library calls `name`."""
        values = self.w.promote(*operands)
        callee = _RENAMED_FUNCTIONS.get(name, f"libdevice.{name}")
        arguments = ", ".join(map(str, values))
        return self.w.let(f"{callee}({arguments})", values[0].dtype)


def reduce(w: TritonWriter, x: TritonValue, combine: ReductionKind, dimension: int) -> TritonValue:
    """Reduce the block `x` along `dimension`, which is kept with length 1. A NaN in the input gives a NaN."""
    wide = x if x.dtype.size >= 4 else w.cast(x, I32)
    if combine == "prod":
        multiply = w.use_helper(COMBINE_FUNCTIONS[combine])
        result = w.let(f"tl.reduce({wide}, {dimension}, {multiply}, True)", wide.dtype)
    else:
        result = w.let(f"tl.{combine}({wide}, {dimension}, keep_dims=True)", wide.dtype)
    if combine in ("max", "min") and x.dtype.is_float:  # `tl.max` and `tl.min` ignore NaNs.
        only_nans = w.where(w.equal(x, x), 0, x)
        nan_or_zero = reduce(w, only_nans, "sum", dimension)
        result = w.where(w.equal(nan_or_zero, nan_or_zero), result, nan_or_zero)
    return TritonMath(w).convert(result, x.dtype)


def dot(w: TritonWriter, accumulator: TritonValue, a: TritonValue, b: TritonValue) -> TritonValue:
    """Emit `accumulator + a @ b` for blocks, with a float32 result. Float32 operands are never rounded to TF32."""
    if a.dtype is DType.BF16:
        return w.let(f"{w.use_helper(DOT_BFLOAT16)}({a}, {b}, {accumulator})", F32)
    return w.let(f'tl.dot({a}, {b}, {accumulator}, input_precision="ieee")', F32)
