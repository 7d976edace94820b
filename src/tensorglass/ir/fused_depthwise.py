"""A matmul fused with the depthwise convolution that reads it, as in an inverted residual block."""

from dataclasses import dataclass, field

from tensorglass.ir.convolution import Window
from tensorglass.ir.operators import Full, Operator
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Size, ceil_divide, typical
from tensorglass.ir.types import DType, TensorType

# Many networks halve their images down to rows of 7 pixels. With tiles of 7, all their layers share the microkernels.
COMMON_TILE = 7


def tile_pixels(row: Size, most: int) -> int:
    """Choose how many pixels make a register tile, which is part of one `row` of the image."""
    if not isinstance(row, int):
        return most
    if most >= COMMON_TILE and row % COMMON_TILE == 0:
        return COMMON_TILE
    return typical(ceil_divide(row, ceil_divide(row, most)))


@dataclass(frozen=True)
class PostOp:
    """One step of `PostOps`: a scalar constant, or a pointwise operator on the values of these numbers."""

    op: Elementwise | Full
    operands: tuple[int, ...] = ()


@dataclass(frozen=True)
class PostOps:
    """An epilogue that is the same at every pixel, such as batch norm and an activation.

    Value 0 is the element itself. The next values are the element's channel of each of the `parameters`, and then come
    the results of the `steps`. The last step gives the result, and with no steps that is the element.
    """

    parameters: int
    steps: tuple[PostOp, ...]

    @property
    def cost(self) -> int:
        return sum(step.op.cost for step in self.steps if isinstance(step.op, Elementwise))


@dataclass(frozen=True)
class PackedFusedDepthwise(Operator):
    """Computes `last(depthwise(first(x @ w)))` in float32, for `x[image, y, x, K]`, with the channels last.

    The operands are `x`, the panels of `w` and of the depthwise filters, which are equally wide, and then the
    parameters of `first` and of `last`. Each parameter has an element for each of the `columns`.
    """

    windows: tuple[Window, Window]
    columns: int
    first: PostOps = field(repr=False)
    last: PostOps = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels, filters, *parameters = operands
        rows, columns = self.windows
        self.require(x.rank == 4 and panels.shape[1] == x.shape[-1], "panels", operands)
        self.require(filters.shape == (panels.shape[0], rows.taps * columns.taps, panels.shape[2]), "filters", operands)
        by_channel = [TensorType((self.columns,), DType.F32)] * (self.first.parameters + self.last.parameters)
        self.require(parameters == by_channel, "the parameters of its epilogues", operands)
        return TensorType((x.shape[0], rows.count, columns.count, self.columns), DType.F32)
