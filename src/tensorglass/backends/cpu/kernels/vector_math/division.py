"""Integer division. No ISA has it for vectors, so it is done in a float type that holds the dividend exactly."""

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.kernels.vector_math.floats import FORMATS, patch_rare
from tensorglass.ir.types import DType


def truncated_quotient(b: Builder, x: Value, y: Value) -> Value:
    """Divide integers, rounding towards zero. The result wraps around, and is arbitrary for a zero divisor."""
    if y.is_constant or x.lanes == y.lanes == 1:  # LLVM turns a division by a constant into a multiplication.
        return _lane_by_lane(b, x, y)
    x, y = b.unify(x, y)
    # A quotient that is no integer is at least 1 / y away from one, which is more than its rounding error.
    exact_type = DType.F32 if x.dtype.size <= 2 else DType.F64
    quotient = b.convert(x, exact_type) / b.convert(y, exact_type)
    if x.dtype.size < 8:
        # The one quotient that is out of range, the lowest int32 by -1, is converted to the lowest int32.
        return b.convert(b.convert(quotient, DType.I64 if x.dtype is DType.U32 else DType.I32), x.dtype)
    limit = 1 << FORMATS[exact_type].fraction_bits
    is_huge = (x >= limit) | (x <= -limit) if x.dtype.is_signed else x >= limit
    usual = b.convert(b.convert(quotient, DType.I64), x.dtype)
    (result,) = patch_rare(b, is_huge, [usual], lambda: [_lane_by_lane(b, x, y)])
    return result


def _lane_by_lane(b: Builder, x: Value, y: Value) -> Value:
    is_zero = b.equal(y, 0)
    if not x.dtype.is_signed:
        return x // b.where(is_zero, 1, y)
    is_minus_one = b.equal(y, -1)  # Dividing the lowest integer by -1 would trap.
    negated = -x
    safe_divisor = b.where(is_zero | is_minus_one, 1, y)
    return b.where(is_minus_one, negated, b.binary("quotient", x, safe_divisor))
