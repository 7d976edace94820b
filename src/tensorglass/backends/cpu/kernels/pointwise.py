"""Lowers the primitives that pointwise formulas are written in to vector instructions."""

from typing import Any

from tensorglass.backends.cpu.builder import Builder, Mask, Value
from tensorglass.backends.cpu.builder.halves import narrow, widen
from tensorglass.backends.cpu.kernels import vector_math
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.ir.types import DType

_LLVM_INTRINSICS = {"sqrt", "fabs", "copysign", "floor", "ceil", "trunc", "rint"}


class UncheckedMath:
    """The implementation of the IR's `Math` protocol that emits CPU vector code, for operators that can't fail."""

    def __init__(self, b: Builder) -> None:
        self.b = b

    def where(self, condition: Any, then: Any, otherwise: Any) -> Value:
        return self.b.where(condition, then, otherwise)

    def equal(self, x: Any, y: Any) -> Value:
        return self.b.equal(x, y)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return self.b.reinterpret(x, dtype)

    def convert(self, x: Value, dtype: DType) -> Value:
        """Convert `x` to `dtype`, going through float32 if either type is a 16-bit float."""
        if x.dtype is DType.F16:
            # Without the fence LLVM would round or compare the float16 itself, which it emulates lane by lane.
            x = self.b.intrinsic("arithmetic.fence", widen(self.b, x))
        elif x.dtype is DType.BF16:
            x = widen(self.b, x)
        converted = self.b.convert(x, dtype.arithmetic)
        return narrow(self.b, converted, dtype) if dtype.is_half else converted

    def quotient(self, x: Value, y: Value) -> Value:
        return vector_math.truncated_quotient(self.b, x, y)

    def normal_cdf(self, x: Value) -> Value:
        return vector_math.normal_cdf(self.b, x)

    def one_plus_exp(self, x: Value) -> Value:
        return vector_math.one_plus_exp(self.b, x)

    def function(self, name: str, *operands: Value) -> Value:
        """Emit the C math function `name`, as an LLVM intrinsic or as our own vector code."""
        if name in _LLVM_INTRINSICS:
            return self.b.intrinsic(name, *operands)
        return vector_math.FUNCTIONS[name](self.b, *self.b.unify(*operands))


class CpuMath(UncheckedMath):
    """The `Math` of a kernel's body.

    A division by zero in an active lane of `mask` is reported as a failure of the check numbered `check`.
    """

    def __init__(self, frame: KernelFrame, check: int = 0, mask: Mask = None) -> None:
        super().__init__(frame.b)
        self.frame = frame
        self.check = check
        self.mask = mask

    def quotient(self, x: Value, y: Value) -> Value:
        """Divide integers, rounding towards zero, after checking that the divisor is not zero."""
        self.frame.fail_if(in_active_lanes(self.b.equal(y, 0), self.mask), self.check, y, -1)
        return super().quotient(x, y)


def in_active_lanes(condition: Value, mask: Mask) -> Value:
    """Turn a vector `condition` off in the lanes that `mask` has off. A scalar condition is returned as it is."""
    if condition.lanes > 1 and mask is not None:
        return condition & mask
    return condition
