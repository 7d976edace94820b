"""Reads what a DLPack producer says of its memory. Unlike NumPy's reader, it takes any device and the narrow floats."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import ViewError

_MEMORY_TYPES = {1: "cpu", 3: "pinned", 11: "pinned"}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMES = {6: "bool", 7: "float8_e3m4", 8: "float8_e4m3", 9: "float8_e4m3b11fnuz", 10: "float8_e4m3fn"}
_NAMES |= {11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz", 14: "float8_e8m0fnu"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", c_void_p)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Exported:
    """The memory lasts as long as `capsule`. Strides count elements, and are None for row-major."""

    capsule: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    memory_type: str
    read_only: bool


def export(producer: Any) -> Exported:
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 1), copy=False)
        except TypeError:  # It predates DLPack 1.0.
            capsule = producer.__dlpack__()
        name = _capsule_name(capsule)
    except (BufferError, RuntimeError, ValueError, TypeError) as error:
        raise ViewError(f"This {type(producer).__name__} won't share its memory through DLPack: {error}") from error
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned" and (versioned := _Versioned.from_address(address)).major == 1:
        x, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    elif name == b"dltensor":
        x, read_only = _Tensor.from_address(address), False
    else:
        raise ViewError(
            f"This {type(producer).__name__} gives a used capsule, or a version of DLPack other than 0 or 1."
        )
    if x.lanes != 1 or x.bits % 8 or x.code not in _KINDS | _NAMES:
        raise ViewError(f"There is no dtype for DLPack's code {x.code} with {x.lanes} lanes of {x.bits} bits.")
    shape, strides = tuple(x.shape[: x.ndim]), tuple(x.strides[: x.ndim]) if x.strides else None
    dtype, memory_type = _NAMES.get(x.code) or f"{_KINDS[x.code]}{x.bits}", _MEMORY_TYPES.get(x.device_type, "gpu")
    return Exported(capsule, (x.data or 0) + x.byte_offset, shape, strides, dtype, memory_type, read_only)
