"""The operators and the transform matrices for Winograd's F(4x4, 3x3) convolution.

The output is cut into patches of 4 by 4 pixels. For each pair of channels a patch takes 36 multiplications, one for
each point of the 6 by 6 transformed input, where direct convolution takes 144.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import Size, ceil_divide, product
from tensorglass.ir.types import TensorType

# Along one axis: the size of the kernel, of an output patch and of a transformed patch.
FILTER_SIZE = 3
OUTPUT_PATCH = 4
INPUT_PATCH = 6
# The interpolation points, beside infinity. These give a third of the error of the usual 1 and 2.
_FINITE_POINTS = (0, 0.625, -0.625, 1.5, -1.5)

Matrix = list[list[float]]


@functools.cache
def transforms() -> tuple[Matrix, Matrix, Matrix]:
    """Compute Winograd's transform matrices for the input, the weights and the output.

    Along one axis, the convolution of `x` with `w` is `output @ ((weights @ w) * (input @ x))`.
    """
    inputs: list[list[Any]] = []
    weights: list[list[Any]] = []
    for n, point in enumerate(_FINITE_POINTS):
        others = _FINITE_POINTS[:n] + _FINITE_POINTS[n + 1 :]
        inputs.append([*np.poly(others)[::-1], 0])
        denominator = np.prod(np.subtract(point, others))
        weights.append([point**k / denominator for k in range(FILTER_SIZE)])
    outputs: list[list[Any]] = [[point**k for point in _FINITE_POINTS] for k in range(OUTPUT_PATCH)]
    # The point at infinity adds a last row to the first two matrices, and a last column to the third.
    inputs.append(list(np.poly(_FINITE_POINTS)[::-1]))
    weights.append([0, 0, 1])
    for k, row in enumerate(outputs):
        row.append(1 if k == OUTPUT_PATCH - 1 else 0)
    return _as_floats(inputs), _as_floats(weights), _as_floats(outputs)


def _as_floats(rows: list[list[Any]]) -> Matrix:
    return [[float(value) for value in row] for row in rows]


def patches_of(pixels: Shape) -> Shape:
    """Compute the shape of the grid of 4 by 4 patches that covers an output of `pixels`: (batch, height, width)."""
    return (pixels[0], *(ceil_divide(extent, OUTPUT_PATCH) for extent in pixels[1:]))


@dataclass(frozen=True)
class WinogradInput(Operator):
    """Winograd's input transform, from `x[batch, height, width, channel]` to `[point, patch, channel]`.

    `pixels` is the batch, height and width of the convolution's output. `before` is the zero padding above and to the
    left of `x`, and whatever is read past its other edges is zero too.
    """

    pixels: Shape
    before: tuple[Size, Size]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType((INPUT_PATCH**2, product(patches_of(self.pixels)), x.shape[-1]), x.dtype)


@dataclass(frozen=True)
class WinogradOutput(Operator):
    """Winograd's output transform, from the matmuls' results `[patch, point * channel]` to `[*pixels, channel]`."""

    pixels: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType((*self.pixels, x.shape[-1] // INPUT_PATCH**2), x.dtype)
