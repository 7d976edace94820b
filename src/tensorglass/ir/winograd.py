"""The operators and the transform matrices for Winograd's convolution, in two dimensions and in one.

F(4x4, 3x3) cuts the output into patches of 4 by 4 pixels. For each pair of channels a patch takes 36 multiplications,
one for each point of the 6 by 6 transformed input, where direct convolution takes 144. F(4, r) cuts a line into patches
of 4 outputs, each of which takes r + 3 multiplications in place of 4 r. `patch_algorithm` has a form for a stride of 2.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorglass.ir.convolution import Window
from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import Size, ceil_divide, product, typical
from tensorglass.ir.types import TensorType

# Along one axis: the size of the kernel, of an output patch and of a transformed patch.
FILTER_SIZE = 3
OUTPUT_PATCH = 4
INPUT_PATCH = 6
# By the kernel's size, the interpolation points beside infinity. Among multiples of 1/8 they amplify rounding errors
# least. For a size of 3 that is a third of the error with the usual 1 and 2.
FINITE_POINTS = {
    3: (0, 0.625, -0.625, 1.5, -1.5),
    4: (0.25, -0.25, 0.875, -0.875, 1.75, -1.75),
    5: (0, 0.5, -0.5, 1, -1, 2, -2),
}
# The patches that a `WinogradMatMul` multiplies at once, between which it shares the transform of a filter.
TILE_PATCHES = 4
# A spare cache line after each patch keeps the patches of such a tile from falling into the same cache sets.
SPARE_ELEMENTS = 16

Matrix = list[list[float]]


@functools.cache
def transforms(filter_size: int = FILTER_SIZE) -> tuple[Matrix, Matrix, Matrix]:
    """Compute Winograd's transform matrices for the input, the weights and the output.

    Along one axis, the convolution of `x` with `w` is `output @ ((weights @ w) * (input @ x))`.
    """
    points = FINITE_POINTS[filter_size]
    inputs: list[list[Any]] = []
    weights: list[list[Any]] = []
    for n, point in enumerate(points):
        others = points[:n] + points[n + 1 :]
        inputs.append([*np.poly(others)[::-1], 0])
        denominator = np.prod(np.subtract(point, others))
        weights.append([point**k / denominator for k in range(filter_size)])
    outputs: list[list[Any]] = [[point**k for point in points] for k in range(OUTPUT_PATCH)]
    # The point at infinity adds a last row to the first two matrices, and a last column to the third.
    inputs.append(list(np.poly(points)[::-1]))
    weights.append([0] * (filter_size - 1) + [1])
    for k, row in enumerate(outputs):
        row.append(1 if k == OUTPUT_PATCH - 1 else 0)
    return _as_floats(inputs), _as_floats(weights), _as_floats(outputs)


def _as_floats(rows: list[list[Any]]) -> Matrix:
    return [[float(value) for value in row] for row in rows]


class PatchAlgorithm(NamedTuple):
    """Winograd's three matrices for one axis of a 3 by 3 convolution of that `stride`, as `transforms` has them."""

    input: Matrix
    weights: Matrix
    output: Matrix
    stride: int

    @property
    def points(self) -> int:
        return len(self.input)

    @property
    def outputs(self) -> int:
        return len(self.output)

    def patches_of(self, pixels: Shape) -> Shape:
        """Compute the shape of the grid of patches that covers an output of `pixels`: (batch, height, width)."""
        return (pixels[0], *(ceil_divide(extent, self.outputs) for extent in pixels[1:]))


def patch_algorithm(stride: int) -> PatchAlgorithm:
    """Give F(4, 3) for a stride of 1, or a patch of two outputs for a stride of 2.

    In the latter, the outer taps read only the even inputs, which is F(2, 2). The middle one multiplies the odd inputs
    directly. That makes five multiplications in place of six.
    """
    if stride == 1:
        return PatchAlgorithm(*transforms(), stride)
    inputs = [[1, 0, -1, 0, 0], [0, 0, 1, 0, 0], [0, 0, -1, 0, 1], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]]
    weights = [[1, 0, 0], [1, 0, 1], [0, 0, 1], [0, 1, 0], [0, 1, 0]]
    outputs = [[1, 1, 0, 1, 0], [0, 1, 1, 0, 1]]
    return PatchAlgorithm(_as_floats(inputs), _as_floats(weights), _as_floats(outputs), stride)


def patch_pitch(channels: int) -> int:
    """Count the elements that each patch takes in the operand of a `WinogradMatMul`."""
    return INPUT_PATCH**2 * channels + SPARE_ELEMENTS


@dataclass(frozen=True)
class WinogradInput(Operator):
    """Winograd's input transform, from `x[batch, height, width, channel]` to `[point, patch, channel]`.

    `pixels` is the batch, height and width of the convolution's output. `before` is the zero padding above and to the
    left of `x`, and whatever is read past its other edges is zero too. If `by_patch`, the result is
    `[patch, patch_pitch]` instead, with each patch's points in turn and then zeros.
    """

    pixels: Shape
    before: tuple[Size, Size]
    stride: int
    by_patch: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        algorithm = patch_algorithm(self.stride)
        patches = product(algorithm.patches_of(self.pixels))
        if self.by_patch:
            return TensorType((patches, patch_pitch(typical(x.shape[-1]))), x.dtype)
        return TensorType((algorithm.points**2, patches, x.shape[-1]), x.dtype)


@dataclass(frozen=True)
class WinogradMatMul(Operator):
    """The weight transform and the matmuls of F(4x4, 3x3), whose result is `[patch, point * columns]`.

    The operands are a `WinogradInput` by patch, and the filters as an `[in * 3 * 3, columns]` matrix in panels that are
    one vector wide.
    """

    columns: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels = operands
        self.require(x.shape[1] == patch_pitch(typical(panels.shape[1]) // FILTER_SIZE**2), "panels", operands)
        return TensorType((x.shape[0], INPUT_PATCH**2 * self.columns), x.dtype)


@dataclass(frozen=True)
class WinogradOutput(Operator):
    """Winograd's output transform, from the matmuls' results `[patch, point * channel]` to `[*pixels, channel]`."""

    pixels: Shape
    stride: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType((*self.pixels, x.shape[-1] // patch_algorithm(self.stride).points ** 2), x.dtype)


@dataclass(frozen=True)
class WinogradConvolution(Operator):
    """A 3 by 3 convolution by `patch_algorithm`, from `x[batch, height, width, in]` to `[*pixels, columns]`.

    `before` is as for `WinogradInput`. The second operand is the transformed weights, a `[point * in, columns]` matrix
    that is stored as for `PackedMatMul`.
    """

    pixels: Shape
    before: tuple[Size, Size]
    stride: int
    columns: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels = operands
        self.require(panels.shape[1] == patch_algorithm(self.stride).points ** 2 * x.shape[-1], "panels", operands)
        return TensorType((*self.pixels, self.columns), x.dtype)


def filter_chunks(window: Window) -> tuple[int, int]:
    """Cut a 1-D filter into chunks that Winograd's transform can take, and return their number and their size.

    A long filter has chunks as long as a patch. Chunk n of one patch then reads the same inputs as chunk 0 of the patch
    n further on, so they are transformed once.
    """
    taps = typical(window.taps)
    return (1, taps) if taps in FINITE_POINTS else (typical(ceil_divide(taps, OUTPUT_PATCH)), OUTPUT_PATCH)


@dataclass(frozen=True)
class WinogradLine(Operator):
    """A 1-D convolution of stride 1 by Winograd's method, from `x[batch, length, in]` to `[batch, count, columns]`.

    The second operand is the transformed weights, a `[point * chunk * in, columns]` matrix that is stored as for
    `PackedMatMul`.
    """

    window: Window
    columns: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, panels = operands
        chunks, size = filter_chunks(self.window)
        self.require(panels.shape[1] == (OUTPUT_PATCH + size - 1) * chunks * x.shape[-1], "panels", operands)
        return TensorType((x.shape[0], self.window.count, self.columns), x.dtype)
