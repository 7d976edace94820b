"""The convolution operators, whose layout is channels-last, and the sliding window that they share with pooling."""

from dataclasses import dataclass, field

from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import MatMulPrecision, Operator
from tensorglass.ir.sizes import Size, at_least, product
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution's or a pooling's sliding window along one spatial axis.

    `count` is the output's size, `taps` is the kernel's size, and `before` is the padding at the start. The padding at
    the end follows from the rest.
    """

    count: Size
    taps: Size
    stride: Size = 1
    dilation: Size = 1
    before: Size = 0

    def position(self, result: Size, tap: Size) -> Size:
        """Compute the input position that kernel element `tap` reads for output position `result`."""
        return result * self.stride + tap * self.dilation - self.before

    @property
    def end(self) -> Size:
        """One past the last input position that is read."""
        return self.position(self.count - 1, self.taps - 1) + 1

    @property
    def span(self) -> Size:
        """How many input positions one window covers."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def halo(self) -> Size:
        """How many whole strides the last tap lies beyond the first."""
        return (self.span - 1) // self.stride

    def stays_within(self, extent: Size) -> bool:
        """Tell whether every read provably falls inside an input of size `extent`, so that no padding is needed."""
        return at_least(0, self.before) and at_least(extent, self.end)


@dataclass(frozen=True)
class Convolution(Operator):
    """A grouped float32 or float64 convolution over any number of spatial axes, with the channels last and no bias.

    The operands are `x[batch, *space, group * in]` and `w[group, *taps, in, out]`, where `taps` is the kernel's shape.
    The result is `[batch, *counts, group * out]`. `windows` has the geometry of each spatial axis. Padding is zero.
    """

    windows: tuple[Window, ...]
    precision: MatMulPrecision = field(default="float32", kw_only=True)  # As for `MatMul`.
    # Whether only direct convolution is allowed, which rules out Winograd's method.
    direct: bool = field(default=False, kw_only=True)

    def result_shape(self, x: TensorType, channels: Size) -> Shape:
        return (x.shape[0], *(window.count for window in self.windows), channels)

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        self.require(x.dtype is w.dtype and x.dtype in (DType.F32, DType.F64), "float32 or float64", operands)
        self.require(x.rank == len(self.windows) + 2, "a slide for each axis of space", operands)
        self.require(w.shape[1:-2] == tuple(window.taps for window in self.windows), "a weight for each tap", operands)
        self.require(x.shape[-1] == w.shape[0] * w.shape[-2], "a weight for each channel", operands)
        return TensorType(self.result_shape(x, w.shape[0] * w.shape[-1]), x.dtype)


@dataclass(frozen=True)
class PackedConvolution(Convolution):
    """A `Convolution` whose weights have been packed into the panels that the CPU's microkernel reads.

    Each group's weights are a `[taps * in, columns]` matrix, stored as for `PackedMatMul`, where `columns` is the
    group's output channels. If `depthwise`, there is one matrix with a row for each tap, and each of its columns
    multiplies only the input channel of the same number.
    """

    groups: Size
    columns: Size
    depthwise: bool

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels = operands
        channels_per_tap = 1 if self.depthwise else x.shape[-1] // self.groups
        rows = product(window.taps for window in self.windows) * channels_per_tap
        self.require(panels.rank >= 3 and panels.shape[1] * product(panels.shape[3:]) == rows, "panels", operands)
        return TensorType(self.result_shape(x, self.groups * self.columns), panels.accumulator_type)


@dataclass(frozen=True)
class PlanarConvolution(Operator):
    """A `Convolution` with the channels first, so that each channel is a plane and a vector holds neighbouring pixels.

    The operands are `x[batch, group * in, *space]` and `w[group, *taps, in, out]`, and the result is
    `[batch, group * out, *counts]`. The shape of `w`, and each window's stride and dilation, are constants.
    """

    windows: tuple[Window, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        batch, channels, *space = x.shape
        channels_last = Convolution(self.windows).infer(TensorType((batch, *space, channels), x.dtype), w)
        return TensorType((batch, channels_last.shape[-1], *channels_last.shape[1:-1]), x.dtype)
