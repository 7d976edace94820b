"""Convolution kernels, which share the epilogue of a matmul."""

from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.convolution import Window
from tensorglass.ir.fused_depthwise import PackedFusedDepthwise
from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Axis, Size
from tensorglass.schedule.kernels.access import Access
from tensorglass.schedule.kernels.matmuls import (
    MatMulKernel,
)
from tensorglass.schedule.terms import Guards


@dataclass(frozen=True)
class ConvolutionKernel(MatMulKernel):
    """A convolution as an implicit GEMM, which sums along the filter's `taps` as well as along `k`.

    The batches are the groups, and `column` and `k` are one group's output and input channels. The offset of `a` is
    written in the pixels and the taps, not in the row. `b` is packed.
    """

    kind: ClassVar[str] = "convolution"
    # The output's image axis and then its spatial axes. The rows are these, flattened.
    pixels: tuple[Axis, ...]
    # The position within the filter, along each spatial axis.
    taps: tuple[Axis, ...]
    # These fail where a tap lands on padding, and there `a` counts as zero.
    guards: Guards


@dataclass(frozen=True)
class DepthwiseKernel(ConvolutionKernel):
    """A depthwise convolution. It sums along the taps alone, and each column reads `a` where `k` equals the column."""

    kind: ClassVar[str] = "depthwise"
    # The stride and the dilation along the last spatial axis, which tell where neighbouring windows overlap.
    steps: tuple[Size, Size] = field(default=(1, 1), kw_only=True)


@dataclass(frozen=True)
class FusedDepthwiseKernel:
    """A matmul and the depthwise convolution of its result, as `op` defines them. The output is dense."""

    kind: ClassVar[str] = "fuseddepthwise"
    op: PackedFusedDepthwise
    # The input's image, y and x axes, along each of which it has a constant stride that is not negative.
    pixel: tuple[Axis, ...]
    k: Axis
    column: Axis
    x: Access
    # The starts of the matmul's panels and of the filters'.
    weights: Access
    filters: Access
    panel_width: int
    # Those of both epilogues. Each has a stride of 1 or 0 along `column`.
    parameters: tuple[Access, ...]


@dataclass(frozen=True)
class PlanarConvolutionKernel(MatMulKernel):
    """A channels-first convolution. Its rows and columns are the result's last two spatial axes.

    `batch` runs over the result's other axes, and `k` over a group's input channels and their taps. The offset of `a`
    is written in `x_axes`. That of `b`, which is not packed, is written in `w_axes`.
    """

    kind: ClassVar[str] = "planarconvolution"
    x_axes: tuple[Axis, ...]  # The input's image, channel and spatial axes.
    w_axes: tuple[Axis, ...]  # The group, the taps, and a group's input and output channels.
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class IntegerConvolutionKernel(ConvolutionKernel):
    """A convolution or a matmul of 8-bit integers, as `PackedIntegerConvolution` defines it."""

    kind: ClassVar[str] = "integermatmul"
    # The zero point of `a`, which is also what its padding counts as.
    zero: Access
    # The start of the panels' sums.
    per_column: Access


@dataclass(frozen=True)
class IntegerDepthwiseKernel(IntegerConvolutionKernel, DepthwiseKernel):
    """A depthwise convolution of 8-bit integers. `per_column` is the start of the weights' zero points."""

    kind: ClassVar[str] = "integerdepthwise"


@dataclass(frozen=True)
class PanelSumsKernel:
    """A kernel that computes the `PanelSums` of the dense panels in buffer 1."""

    kind: ClassVar[str] = "panelsums"
    shape: Shape  # [panel, K / 4, panel width]


@dataclass(frozen=True)
class WinogradInputKernel:
    """The input transform of a Winograd convolution, from channels-last images `x` to `[point, patch, channel]`."""

    kind: ClassVar[str] = "winogradinput"
    # The input's image, y and x axes.
    pixel: tuple[Axis, ...]
    channel: Axis
    x: Access
    # The convolution's output batch, height and width.
    results: Shape
    # The zero padding above the input and to its left.
    before: tuple[Size, Size]
    stride: int
    # Whether the result has the other layout of `WinogradInput`.
    by_patch: bool


@dataclass(frozen=True)
class WinogradMatMulKernel:
    """A kernel that computes a `WinogradMatMul`. `x` and `filters` are the starts of its dense operands."""

    kind: ClassVar[str] = "winogradmatmul"
    patches: Size
    k: int
    columns: int
    x: Access
    filters: Access


@dataclass(frozen=True)
class WinogradOutputKernel(MatMulKernel):
    """The output transform of a Winograd convolution, followed by a matmul's epilogue.

    It makes its accumulators from `a`, the result of the matmuls in the Winograd domain. `b` is the same buffer.
    """

    kind: ClassVar[str] = "winogradoutput"
    # The convolution's output batch, height and width. The rows are these, flattened.
    results: Shape
    stride: int


@dataclass(frozen=True)
class WinogradConvolutionKernel(MatMulKernel):
    """A 3 by 3 convolution by Winograd's method: both transforms, the matmuls between them and the epilogue.

    `k` runs over the input channels. The offset of `a` is written in `pixel`, not in the row. `b` is packed.
    """

    kind: ClassVar[str] = "winogradconvolution"
    # These are as for `WinogradInputKernel`.
    pixel: tuple[Axis, ...]
    results: Shape
    before: tuple[Size, Size]
    stride: int


@dataclass(frozen=True)
class WinogradLineKernel(MatMulKernel):
    """A 1-D convolution by Winograd's method: both transforms, the matmuls between them and the epilogue.

    `k` runs over the input channels. The offset of `a` is written in `pixel`, not in the row. `b` is packed.
    """

    kind: ClassVar[str] = "winogradline"
    # The input's sequence and its position in that.
    pixel: tuple[Axis, ...]
    window: Window
