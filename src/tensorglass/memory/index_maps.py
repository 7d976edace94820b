"""Reads and writes the tensor that an index map finds in a buffer, with NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.indexing import axes_of, flatten
from tensorglass.ir.operators import ViewOp
from tensorglass.ir.sizes import Symbol, Variable, evaluate, interpret, stride_along
from tensorglass.ir.types import TensorType


def element_offsets(buffer: TensorType, view: ViewOp, sizes: dict[Symbol, int]) -> NDArray[np.int64]:
    """For each element of the tensor that `view` finds, its place in the buffer."""
    shape = [evaluate(extent, sizes) for extent in view.shape]
    grids = zip(axes_of(view.shape), np.indices(shape, sparse=True), strict=True)
    values: dict[Variable, Any] = dict([*sizes.items(), *grids])
    functions: dict[str, Any] = {"div": lambda x, y: x // np.maximum(y, 1), "max": np.maximum, "min": np.minimum}
    return np.broadcast_to(interpret(flatten(view.index, buffer.shape), values.__getitem__, functions), shape)


def _elements(memory: NDArray[np.uint8], buffer: TensorType, sizes: dict[Symbol, int]) -> NDArray[Any]:
    return memory[: evaluate(buffer.nbytes, sizes)].view(buffer.dtype.numpy)


def read_view(memory: NDArray[np.uint8], buffer: TensorType, view: ViewOp, sizes: dict[Symbol, int]) -> NDArray[Any]:
    """A copy of the tensor that `view` finds in a buffer at the start of `memory`, in the model's own axis order."""
    elements, shape = _elements(memory, buffer, sizes), [evaluate(extent, sizes) for extent in view.shape]
    offset, axes = flatten(view.index, buffer.shape), axes_of(view.shape)
    strides = [stride for axis in axes if (stride := stride_along(offset, axis)) is not None]
    if len(strides) < len(axes) or 0 in shape:
        return np.array(elements[element_offsets(buffer, view, sizes)], order="C")
    start, steps = evaluate(offset, {**sizes, **dict.fromkeys(axes, 0)}), [evaluate(x, sizes) for x in strides]
    size = elements.itemsize  # NumPy checks that these strides stay within the buffer.
    return np.ndarray(shape, elements.dtype, elements.view(np.uint8), start * size, [x * size for x in steps]).copy()


def write_view(
    memory: NDArray[np.uint8], buffer: TensorType, view: ViewOp, sizes: dict[Symbol, int], value: NDArray[Any]
) -> None:
    _elements(memory, buffer, sizes)[element_offsets(buffer, view, sizes)] = value
