"""Winograd's convolution: a 4 by 4 patch of results takes 36 products for each pair of channels, and not 144."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Operator
from tensorglass.ir.sizes import Size, ceil_divide, product
from tensorglass.ir.types import TensorType

TAPS, RESULTS, POINTS = 3, 4, 6
# Where the polynomials are evaluated, beside infinity. These give a third of the error of the usual 1 and 2.
_PLACES = (0, 0.625, -0.625, 1.5, -1.5)

Matrix = list[list[float]]


@functools.cache
def transforms() -> tuple[Matrix, Matrix, Matrix]:
    """For the input, the weights and the output: along one axis, `y = output @ (weights @ w * (input @ x))`."""
    others = [_PLACES[:n] + _PLACES[n + 1 :] for n in range(len(_PLACES))]
    inputs = [[*np.poly(rest)[::-1], 0] for rest in others] + [list(np.poly(_PLACES)[::-1])]
    weights = [
        [x**k / np.prod(np.subtract(x, rest)) for k in range(TAPS)] for x, rest in zip(_PLACES, others, strict=True)
    ]
    outputs = [[*(x**k for x in _PLACES), k == RESULTS - 1] for k in range(RESULTS)]
    matrices: tuple[Any, ...] = inputs, [*weights, [0, 0, 1]], outputs
    first, second, third = ([[*map(float, row)] for row in matrix] for matrix in matrices)
    return first, second, third


def patches_of(pixels: Shape) -> Shape:
    """`pixels` is the result's batch, height and width."""
    return (pixels[0], *(ceil_divide(extent, RESULTS) for extent in pixels[1:]))


@dataclass(frozen=True)
class WinogradInput(Operator):
    """`x[batch, height, width, channel]`, with zeros `before` it and after it, as `[point, patch, channel]`."""

    pixels: Shape
    before: tuple[Size, Size]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType((POINTS**2, product(patches_of(self.pixels)), x.shape[-1]), x.dtype)


@dataclass(frozen=True)
class WinogradOutput(Operator):
    """From the products, `[patch, point * channel]`, to `[*pixels, channel]`."""

    pixels: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType((*self.pixels, x.shape[-1] // POINTS**2), x.dtype)
