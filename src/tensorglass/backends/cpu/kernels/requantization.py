"""Shorter code for the two uses of `Quantize` that take most of an integer kernel's epilogue, with the same results."""

from tensorglass.backends.cpu.builder import Value
from tensorglass.backends.cpu.builder.bytes import can_pack_bytes, pack_bytes
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.quantization import BYTES, ROUNDING_BIAS, Dequantize, Quantize
from tensorglass.schedule.terms import Apply, Body


def quantize(m: CpuMath, x: Value, scale: Value, zero: Value) -> Value:
    """Emit `Quantize`, with saturating packs if `x` is several registers of which they can make one."""
    if zero.dtype in BYTES and zero.lanes == 1 and can_pack_bytes(m.b, x):
        return pack_bytes(m.b, x / scale, zero)
    result: Value = Quantize().scalar(m, x, scale, zero)
    return result


def round_trip_operands(body: Body, term: Apply) -> tuple[int, ...] | None:
    """If `term` dequantizes what the body quantized with that zero point, list the operands of `round_trip`."""
    if not isinstance(term.op, Dequantize):
        return None
    quantized, new_scale, zero = term.operands
    source = body[quantized]
    if isinstance(source, Apply) and isinstance(source.op, Quantize) and source.operands[2] == zero:
        return (*source.operands, new_scale)
    return None


def round_trip(m: CpuMath, x: Value, scale: Value, zero: Value, new_scale: Value) -> Value:
    """Quantize and then dequantize without leaving float32, as a convolution's result is before a residual sum."""
    steps: Value = Quantize.clamped_steps(m, x, scale, zero)
    return (steps + ROUNDING_BIAS - ROUNDING_BIAS) * new_scale
