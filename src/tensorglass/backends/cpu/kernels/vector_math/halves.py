"""Conversions between float32 and the 16-bit floats."""

from tensorglass.backends.cpu.builder import Builder, Value
from tensorglass.backends.cpu.builder.dots import widen_float16
from tensorglass.ir.types import DType

F32 = DType.F32
I32 = DType.I32


def widen(b: Builder, x: Value) -> Value:
    """Convert a float16 or a bfloat16 to float32."""
    if x.dtype is DType.F16:
        return widen_float16(b, x)
    return b.reinterpret(b.convert(b.reinterpret(x, DType.I16), I32) << 16, F32)


def narrow(b: Builder, x: Value, dtype: DType) -> Value:
    """Round a float32 to the nearest 16-bit float, ties to even."""
    bits = b.reinterpret(x, I32)
    if dtype is DType.BF16:
        is_number = b.equal(x, x)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        result = b.where(is_number, rounded, 0x7FC0)
    else:
        magnitude = b.intrinsic("fabs", x)
        normal = ((bits & 0x7FFFFFFF) - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
        subnormal = b.reinterpret(magnitude + 0.5, I32) - 0x3F000000  # Beside 0.5, one ulp is float16's least value.
        rounded = b.where(magnitude < 2.0**-14, subnormal, b.where(magnitude < 65520, normal, 0x7C00))
        unsigned = b.where(b.equal(x, x), rounded, 0x7E00)
        result = unsigned | ((bits >> 16) & 0x8000)
    return b.reinterpret(b.convert(result, DType.I16), dtype)
