"""Grid sampling: the operator, and the formula for the pixels that a sample reads and for their weights."""

from dataclasses import dataclass, field
from typing import Literal

from tensorglass.ir.operators import Operator
from tensorglass.ir.pointwise import FLOATS, Elementwise, Math, Number
from tensorglass.ir.types import TensorType

SamplingMode = Literal["nearest", "linear", "cubic"]
SamplingPadding = Literal["zeros", "border", "reflection"]
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
# The slope of Keys' cubic filter at a distance of 1.
_CUBIC_SLOPE = -0.75


@dataclass(frozen=True)
class GridSample(Operator):
    """Interpolates `x[image, channel, *space]` at the points `grid[image, *samples, axis]`.

    A point's coordinates list the innermost axis first, and go from -1 to 1: between the outer pixels' centres if
    `align_corners`, and otherwise between their edges. `padding` moves the point into the image, or each of its taps
    if `pads_taps`. A pixel outside the image, which is not empty, is zero.
    The result is `[image, channel, *samples]`, or `[image, *samples, channel]` if `channels_last`, which only the
    choice of layouts sets.
    """

    mode: SamplingMode
    padding: SamplingPadding
    align_corners: bool
    pads_taps: bool
    channels_last: bool = field(default=False, kw_only=True)

    @property
    def taps(self) -> int:
        """How many pixels a sample reads along each axis."""
        return _TAPS[self.mode]

    def infer(self, *operands: TensorType) -> TensorType:
        x, grid = operands
        self.require({x.dtype, grid.dtype} <= FLOATS, "float32 or float64", operands)
        images, channels, *space = x.shape
        samples = grid.shape[1:-1]
        self.require(grid.shape == (images, *samples, len(space)), "points for each image", operands)
        shape = (images, *samples, channels) if self.channels_last else (images, channels, *samples)
        return TensorType(shape, x.dtype)

    def source(self, m: Math, coordinate: Number, length: Number) -> Number:
        """Convert a coordinate to pixels, along an axis of `length` of them. The rounding is that of the frameworks."""
        shifted = coordinate + 1
        source = shifted * ((length - 1) * 0.5) if self.align_corners else shifted * (length * 0.5) - 0.5
        return source if self.pads_taps else self._padded(m, source, length)

    def position(self, m: Math, source: Number, length: Number, tap: int) -> Number:
        """Compute, as a float, the pixel that one tap of the sample at `source` reads."""
        if self.mode == "nearest":
            position = m.function("rint", source)
        else:
            position = m.function("floor", source) + self._offset(tap)
        return self._padded(m, position, length) if self.pads_taps else position

    def weight(self, m: Math, source: Number, tap: int) -> Number:
        """Compute the weight of one tap of a linear or cubic sample at `source`."""
        fraction = source - m.function("floor", source)
        offset = self._offset(tap)
        distance = fraction - offset if offset <= 0 else offset - fraction
        if self.mode == "linear":
            return fraction if offset else 1 - fraction
        if offset in (0, 1):
            return (distance * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE

    def _offset(self, tap: int) -> int:
        return tap + 1 - self.taps // 2

    def _padded(self, m: Math, position: Number, length: Number) -> Number:
        """Reflect or clamp `position` into the image, where NaN goes to the first pixel. Zero padding leaves it."""
        if self.padding == "zeros":
            return position
        last = length - 1
        if self.padding == "reflection":
            low = 0 if self.align_corners else -0.5
            period = (last if self.align_corners else length) * 2
            distance = m.function("fabs", position - low)
            rest = distance - m.function("floor", distance / period) * period
            position = m.where(rest > period - rest, period - rest, rest) + low
        position = m.where(position > 0, position, 0)
        return m.where(position > last, last, position)


@dataclass(frozen=True)
class SampleTap(Elementwise):
    """The position or the weight of one tap of `sampling`, from a coordinate and the length of its axis."""

    sampling: GridSample
    tap: int
    part: Literal["position", "weight"]

    def infer(self, *operands: TensorType) -> TensorType:
        coordinate, length = operands
        self.require(coordinate == length and length.dtype in FLOATS, "floats of one type", operands)
        return coordinate

    def scalar(self, m: Math, *operands: Number) -> Number:
        coordinate, length = operands
        source = self.sampling.source(m, coordinate, length)
        if self.part == "position":
            return self.sampling.position(m, source, length, self.tap)
        return self.sampling.weight(m, source, self.tap)
