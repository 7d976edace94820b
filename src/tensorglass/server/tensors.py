"""Tensors as the Open Inference Protocol writes them: a type's name, a shape, and JSON numbers or row-major bytes."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorglass.server.refusals import HttpRefusal

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_DATATYPES = {dtype.name: datatype for datatype, dtype in DTYPES.items()}
# The types of JSON value that fit each kind of element. Any other kind is a float.
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "u": {int}, "i": {int}}


def datatype_of(dtype_name: str | None) -> str:
    """Give the protocol's name for a NumPy type. As in Triton, one that has none is "INVALID"."""
    return _DATATYPES.get(dtype_name or "", "INVALID")


def from_bytes(name: str, datatype: str, shape: list[int], data: memoryview) -> NDArray[Any]:
    """Copy an input out of a request's binary part, where it may not be aligned."""
    dtype = _dtype(name, datatype)
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise HttpRefusal(400, f"Input '{name}' is {datatype}{shape}, which takes {needed} bytes, not {len(data)}.")
    # A boolean's byte must be 0 or 1.
    elements = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype).copy()
    return _reshaped(name, elements, shape)


def from_json(name: str, datatype: str, shape: list[int], data: list[Any]) -> NDArray[Any]:
    """Make an input from a flat or a nested list. A value that the type can't hold is refused, and not rounded."""
    dtype = _dtype(name, datatype)
    while data and all(type(x) is list for x in data):
        data = [x for row in data for x in row]
    if len(data) != math.prod(shape):
        raise HttpRefusal(400, f"Input '{name}' has the shape {shape}, and {len(data)} values.")
    unfit = HttpRefusal(400, f"Input '{name}' has a value that is no {datatype}.")
    if not set(map(type, data)) <= _JSON_TYPES.get(dtype.kind, {int, float}):
        raise unfit
    if data and dtype.kind in "iu" and not np.iinfo(dtype).min <= min(data) <= max(data) <= np.iinfo(dtype).max:
        raise unfit
    try:
        with np.errstate(over="raise"):
            elements = np.array(data, dtype if dtype.kind in _JSON_TYPES else np.float64).astype(dtype)
    except ArithmeticError:
        raise unfit from None
    return _reshaped(name, elements, shape)


def _dtype(name: str, datatype: str) -> np.dtype[Any]:
    if datatype not in DTYPES:
        raise HttpRefusal(400, f"Input '{name}' is {datatype!r}, and the types are {', '.join(DTYPES)}.")
    return DTYPES[datatype]


def _reshaped(name: str, elements: NDArray[Any], shape: list[int]) -> NDArray[Any]:
    try:
        return elements.reshape(shape)
    except ValueError as error:  # It is empty, and its other dimensions overflow.
        raise HttpRefusal(400, f"Input '{name}' can't have the shape {shape}: {error}.") from None
