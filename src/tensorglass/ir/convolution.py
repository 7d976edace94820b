"""Convolution, with the channels last."""

from dataclasses import dataclass, field

from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import MatMulPrecision, Operator
from tensorglass.ir.sizes import Size, at_least, product
from tensorglass.ir.types import DType, TensorType


@dataclass(frozen=True)
class Window:
    """How a window of `taps` moves along one axis, to give `count` results. The first starts `before` the input."""

    count: Size
    taps: Size
    stride: Size = 1
    dilation: Size = 1
    before: Size = 0

    def position(self, result: Size, tap: Size) -> Size:
        return result * self.stride + tap * self.dilation - self.before

    @property
    def end(self) -> Size:
        """One past the last position that is read."""
        return self.position(self.count - 1, self.taps - 1) + 1

    def stays_within(self, extent: Size) -> bool:
        return at_least(0, self.before) and at_least(extent, self.end)


@dataclass(frozen=True)
class Convolution(Operator):
    """`x[batch, *space, group * in]` by `w[group, *taps, in, out]` gives `[batch, *counts, group * out]`.

    Beyond its edges, `x` is zero.
    """

    windows: tuple[Window, ...]
    precision: MatMulPrecision = field(default="float32", kw_only=True)  # As for `MatMul`.
    # Whether each result must be summed from its own window, which rules out Winograd's method.
    direct: bool = field(default=False, kw_only=True)

    def result_shape(self, x: TensorType, channels: Size) -> Shape:
        return (x.shape[0], *(slide.count for slide in self.windows), channels)

    def infer(self, *operands: TensorType) -> TensorType:
        x, w = operands
        self.require(x.dtype is w.dtype is DType.F32, "float32", operands)
        self.require(x.rank == len(self.windows) + 2, "a slide for each axis of space", operands)
        self.require(w.shape[1:-2] == tuple(slide.taps for slide in self.windows), "a weight for each tap", operands)
        self.require(x.shape[-1] == w.shape[0] * w.shape[-2], "a weight for each channel", operands)
        return TensorType(self.result_shape(x, w.shape[0] * w.shape[-1]), x.dtype)


@dataclass(frozen=True)
class PackedConvolution(Convolution):
    """Each group's weights are a `[taps * in, columns]` matrix, stored in panels as for `PackedMatMul`.

    If `depthwise`, there is one matrix with a row for each tap, and each of its columns meets only its own channel.
    """

    groups: Size
    columns: Size
    depthwise: bool

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels = operands
        depth = 1 if self.depthwise else x.shape[-1] // self.groups
        rows = product(slide.taps for slide in self.windows) * depth
        self.require(panels.rank >= 3 and panels.shape[1] * product(panels.shape[3:]) == rows, "panels", operands)
        return TensorType(self.result_shape(x, self.groups * self.columns), panels.accumulator_type)
