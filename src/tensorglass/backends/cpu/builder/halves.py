"""Conversions between float32 and the 16-bit floats: in one instruction where the machine has one, or bit by bit."""

from tensorglass.backends.cpu.builder.llvm_values import HALF, llvm_type, vector_type
from tensorglass.backends.cpu.builder.values import Arithmetic, Value
from tensorglass.ir.types import DType

F16 = DType.F16
F32 = DType.F32
I16 = DType.I16
I32 = DType.I32


def _converts_float16(b: Arithmetic) -> bool:
    return "f16c" in b.target.features or b.target.architecture == "aarch64"


def widen(b: Arithmetic, x: Value) -> Value:
    """Convert a float16 or a bfloat16 to float32."""
    if x.dtype is F16 and _converts_float16(b):
        halves = b.ir.bitcast(x.raw, vector_type(HALF, x.lanes))
        return Value(b, b.ir.cast("fpext", halves, llvm_type(F32, x.lanes)), F32, x.lanes)
    bits = b.convert(b.reinterpret(x, I16), I32)
    if x.dtype is DType.BF16:
        return b.reinterpret(bits << 16, F32)
    moved = (bits & 0x7FFF) << 13
    is_inf_or_nan = moved >= 0x7C00 << 13
    inf_or_nan = b.reinterpret(moved | 0x7F800000, F32)
    # Multiplying corrects the exponent's bias and normalizes subnormals at once.
    finite = b.reinterpret(moved, F32) * 2.0**112
    magnitude = b.where(is_inf_or_nan, inf_or_nan, finite)
    return b.intrinsic("copysign", magnitude, b.reinterpret(bits, F32))


def narrow(b: Arithmetic, x: Value, dtype: DType) -> Value:
    """Round a float32 to the nearest 16-bit float, ties to even."""
    if dtype is F16 and _converts_float16(b):
        # Without the fence LLVM would do the operation that made `x` in float16, which these machines must emulate.
        rounded_raw = b.ir.cast("fptrunc", b.intrinsic("arithmetic.fence", x).raw, vector_type(HALF, x.lanes))
        return Value(b, b.ir.bitcast(rounded_raw, llvm_type(F16, x.lanes)), F16, x.lanes)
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
    return b.reinterpret(b.convert(result, I16), dtype)
