"""Reads and writes tensors that are views (`ViewOp` index maps) of raw buffers, with NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.indexing import axes_of, flatten
from tensorglass.ir.operators import ViewOp
from tensorglass.ir.sizes import Symbol, Variable, evaluate, interpret, stride_along
from tensorglass.ir.types import TensorType


def element_offsets(buffer: TensorType, view: ViewOp, sizes: dict[Symbol, int]) -> NDArray[np.int64]:
    """Return an array of the view's shape that holds each element's offset in the buffer, at the given `sizes`."""
    shape = [evaluate(extent, sizes) for extent in view.shape]
    grids = zip(axes_of(view.shape), np.indices(shape, sparse=True), strict=True)
    values: dict[Variable, Any] = dict([*sizes.items(), *grids])
    functions: dict[str, Any] = {"div": lambda x, y: x // np.maximum(y, 1), "max": np.maximum, "min": np.minimum}
    return np.broadcast_to(interpret(flatten(view.index, buffer.shape), values.__getitem__, functions), shape)


def _elements(memory: NDArray[np.uint8], buffer: TensorType, sizes: dict[Symbol, int]) -> NDArray[Any]:
    return memory[: evaluate(buffer.nbytes, sizes)].view(buffer.dtype.numpy)


def read_view(memory: NDArray[np.uint8], buffer: TensorType, view: ViewOp, sizes: dict[Symbol, int]) -> NDArray[Any]:
    """Copy out `view` of the buffer at the start of `memory`, as a contiguous array in the model's own axis order."""
    elements = _elements(memory, buffer, sizes)
    shape = [evaluate(extent, sizes) for extent in view.shape]
    offset = flatten(view.index, buffer.shape)
    axes = axes_of(view.shape)
    strides = [stride_along(offset, axis) for axis in axes]
    constant_strides = [stride for stride in strides if stride is not None]
    if len(constant_strides) < len(axes) or 0 in shape:
        return np.array(elements[element_offsets(buffer, view, sizes)], order="C")
    start_byte = evaluate(offset, {**sizes, **dict.fromkeys(axes, 0)}) * elements.itemsize
    byte_strides = [evaluate(stride, sizes) * elements.itemsize for stride in constant_strides]
    # NumPy checks that these strides stay within the buffer.
    return np.ndarray(shape, elements.dtype, elements.view(np.uint8), start_byte, byte_strides).copy()


def write_view(
    memory: NDArray[np.uint8], buffer: TensorType, view: ViewOp, sizes: dict[Symbol, int], value: NDArray[Any]
) -> None:
    """Write `value` to the elements that `view` selects in the buffer at the start of `memory`."""
    _elements(memory, buffer, sizes)[element_offsets(buffer, view, sizes)] = value
