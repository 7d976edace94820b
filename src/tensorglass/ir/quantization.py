"""The operators of affine quantization, in which an integer `q` stands for the number `(q - zero) * scale`."""

from dataclasses import dataclass

from tensorglass.ir.convolution import PackedConvolution, Window
from tensorglass.ir.operators import Operator, PackedMatMul
from tensorglass.ir.pointwise import Elementwise, Math, Number
from tensorglass.ir.types import DType, TensorType

F32 = DType.F32
I32 = DType.I32
BYTES = (DType.U8, DType.I8)

# Adding 1.5 * 2**23 to a small float32 rounds it to the nearest even integer, which the sum's lowest bits then hold.
ROUNDING_BIAS = 12582912.0
# The CPU's integer microkernel takes this many elements of K in a step, so packed weights are padded to a multiple.
K_STEP = 16
# The numbers that follow a panel's column sums in `PanelSums`.
PANEL_BOUNDS = 2


@dataclass(frozen=True)
class Quantize(Elementwise):
    """`saturate(round(x / scale) + zero)`, in the zero point's type of at most 16 bits. NaN gives the lowest value."""

    @property
    def cost(self) -> int:
        return 8

    def infer(self, *operands: TensorType) -> TensorType:
        x, scale, zero = operands
        self.require(x == scale == TensorType(zero.shape, F32), "float32 operands of one shape", operands)
        self.require(zero.dtype.is_integer and zero.dtype.size <= 2, "a narrow integer zero point", operands)
        return zero

    def scalar(self, m: Math, *operands: Number) -> Number:
        x, scale, zero = operands
        biased = m.reinterpret(self.clamped_steps(m, x, scale, zero) + ROUNDING_BIAS, I32)
        return m.convert(biased + m.convert(zero, I32), zero.dtype)

    @staticmethod
    def clamped_steps(m: Math, x: Number, scale: Number, zero: Number) -> Number:
        """Compute `x / scale`, clamped to the range that the zero point leaves, and not yet rounded."""
        low, high = (float(limit) - m.convert(zero, F32) for limit in zero.dtype.limits)
        steps = x / scale
        steps = m.where(steps > low, steps, low)
        return m.where(steps < high, steps, high)


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """`(q - zero) * scale` in float32, over the operands `(q, scale, zero)`."""

    @property
    def cost(self) -> int:
        return 3

    def infer(self, *operands: TensorType) -> TensorType:
        q, scale, zero = operands
        self.require(q == zero and q.dtype.is_integer and q.dtype.size <= 4, "integers of one type", operands)
        self.require(scale == TensorType(q.shape, F32), "a float32 scale for each", operands)
        return scale

    def scalar(self, m: Math, *operands: Number) -> Number:
        q, scale, zero = operands
        return m.convert(m.convert(q, I32) - m.convert(zero, I32), F32) * scale


@dataclass(frozen=True)
class Unpack(Elementwise):
    """Extracts an integer of `bits` bits from a byte that holds several, as an int8 if `signed` and else a uint8.

    The operands are the byte and the int64 number of the field, which counts from the lowest bits.
    """

    bits: int
    signed: bool

    def infer(self, *operands: TensorType) -> TensorType:
        packed, field = operands
        self.require(packed.dtype is DType.U8 and self.bits in (2, 4), "bytes of 2-bit or 4-bit fields", operands)
        self.require(field == TensorType(packed.shape, DType.I64), "a field number for each", operands)
        return TensorType(packed.shape, DType.I8 if self.signed else DType.U8)

    def scalar(self, m: Math, *operands: Number) -> Number:
        packed, field = (m.convert(x, I32) for x in operands)
        value = (packed >> (field * self.bits)) & ((1 << self.bits) - 1)
        if not self.signed:
            return m.convert(value, DType.U8)
        sign = 1 << self.bits - 1
        return m.convert((value ^ sign) - sign, DType.I8)


@dataclass(frozen=True)
class LookUp(Elementwise):
    """Replaces each uint8 code with the float32 at that position of `book`, which is short enough to be selects."""

    book: tuple[float, ...]

    @property
    def cost(self) -> int:
        return 2 * len(self.book)

    def infer(self, *operands: TensorType) -> TensorType:
        (codes,) = operands
        self.require(codes.dtype is DType.U8, "uint8 codes", operands)
        return TensorType(codes.shape, F32)

    def scalar(self, m: Math, *operands: Number) -> Number:
        code = m.convert(operands[0], F32)
        result = code
        for position, number in enumerate(self.book):
            result = m.where(m.equal(code, position), number, result)
        return result


@dataclass(frozen=True)
class IntegerConvolution(Operator):
    """The exact int32 convolution of `x - x_zero` with `w - w_zero`, where `x` and `w` have 8 bits.

    The operands are `(x, w, x_zero, w_zero)`. The first two are laid out as for `Convolution`, `x_zero` is a scalar,
    and `w_zero` has one value for each output channel. Padding counts as `x_zero`. With no windows this is a matmul,
    and its groups are then a batch.
    """

    windows: tuple[Window, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        x, w, x_zero, w_zero = operands
        channels = w.shape[0] * w.shape[-1]
        self.require(x.dtype in BYTES and w.dtype in BYTES, "8-bit integers", operands)
        self.require(x.rank == len(self.windows) + 2, "a window for each spatial axis", operands)
        self.require(w.shape[1:-2] == tuple(window.taps for window in self.windows), "a weight for each tap", operands)
        self.require(x.shape[-1] == w.shape[0] * w.shape[-2], "a weight for each channel", operands)
        self.require(x_zero == TensorType((), x.dtype), "one zero point for its input", operands)
        self.require(w_zero == TensorType((channels,), w.dtype), "a zero point for each output channel", operands)
        return TensorType((x.shape[0], *(window.count for window in self.windows), channels), I32)


@dataclass(frozen=True)
class PackedIntegerConvolution(PackedConvolution):
    """An `IntegerConvolution` whose weights have been packed into panels, as for `PackedConvolution`.

    The operands are `(x, panels, x_zero, sums)`, where `sums` are the `PanelSums`. The weights have no zero point,
    except that unsigned ones count from 128. If `depthwise`, the operands are `(x, panels, x_zero, w_zero)`.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels, x_zero, *_ = operands
        self.require(x.dtype in BYTES and panels.dtype in BYTES, "8-bit integers", operands)
        self.require(x_zero == TensorType((), x.dtype), "one zero point for its input", operands)
        return TensorType(self.result_shape(x, self.groups * self.columns), I32)


@dataclass(frozen=True)
class PackedBlockMatMul(PackedMatMul):
    """A float32 matmul of int16 activations by weights of `bits` bits, with a scale for each `block` along K.

    The operands are `(a, panels, scales)`, and then the zero points unless all equal `zero`. The panels hold the
    weights' own bytes as `[panel, K * bits / 8, width]`, and the others are `[panel, K / block, width]`.
    """

    bits: int
    signed: bool
    block: int
    zero: int

    def infer(self, *operands: TensorType) -> TensorType:
        a, panels, *parameters = operands
        count, rows, width = panels.shape
        k = rows * 8 // self.bits
        self.require(a.dtype is DType.I16 and a.shape[-1] == k and panels.dtype in BYTES, "int16 by bytes", operands)
        self.require({x.shape for x in parameters} == {(count, k // self.block, width)}, "whole blocks", operands)
        return TensorType((*a.shape[:-1], self.columns), F32)


@dataclass(frozen=True)
class PanelSums(Operator):
    """Summarizes 8-bit panels `[panel, K / 4, width, 4]` as int32 `[panel, width + 2]`. Unsigned ones count from 128.

    A panel's row has the sum of each column. Then come two bounds on the magnitude of any sum among the weights that
    share a 16-bit sum in the CPU's microkernels: the same half of every word in a step of K, and one such half alone.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        (panels,) = operands
        self.require(panels.dtype in BYTES and panels.shape[3:] == (4,), "panels of bytes", operands)
        return TensorType((panels.shape[0], panels.shape[2] + PANEL_BOUNDS), I32)
