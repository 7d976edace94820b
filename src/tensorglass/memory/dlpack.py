"""Reads a tensor's address and layout from a DLPack capsule. Unlike NumPy, it takes any device and narrow floats."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import ViewError

# By `DLDeviceType`. Any other device is a GPU.
_MEMORY_TYPES = {1: "cpu", 3: "pinned", 11: "pinned"}
# By `DLDataTypeCode`: the dtypes whose names end in their number of bits, and those that have only one size.
_DTYPE_PREFIXES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DTYPE_NAMES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_READ_ONLY_FLAG = 1


class _DLTensor(ctypes.Structure):
    """DLPack's `DLTensor`, with the fields of its device and its dtype inlined."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    """What a capsule points to from DLPack 1.0 on: a version and flags, and then the tensor."""

    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Exported:
    """The address and layout of a tensor that was exported through DLPack.

    The memory lasts as long as `capsule`. Strides count elements, and are None for row-major.
    """

    capsule: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    memory_type: str
    read_only: bool


def export(producer: Any) -> Exported:
    """Ask `producer` for a DLPack capsule, without a copy, and decode it. Raise `ViewError` if that fails."""
    try:
        try:
            capsule = producer.__dlpack__(max_version=(1, 1), copy=False)
        except TypeError:  # It predates DLPack 1.0.
            capsule = producer.__dlpack__()
        name = _capsule_name(capsule)
    except (BufferError, RuntimeError, ValueError, TypeError) as error:
        raise ViewError(f"This {type(producer).__name__} won't share its memory through DLPack: {error}") from error
    address = _capsule_pointer(capsule, name)
    versioned = _DLManagedTensorVersioned.from_address(address) if name == b"dltensor_versioned" else None
    if versioned is not None and versioned.major == 1:
        tensor = versioned.tensor
        read_only = bool(versioned.flags & _READ_ONLY_FLAG)
    elif name == b"dltensor":
        tensor = _DLTensor.from_address(address)
        read_only = False
    else:
        raise ViewError(
            f"This {type(producer).__name__} gives a used capsule, or a version of DLPack other than 0 or 1."
        )
    dtype = _dtype_name(tensor)
    return Exported(
        capsule=capsule,
        address=(tensor.data or 0) + tensor.byte_offset,
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dtype=dtype,
        memory_type=_MEMORY_TYPES.get(tensor.device_type, "gpu"),
        read_only=read_only,
    )


def _dtype_name(x: _DLTensor) -> str:
    if x.lanes != 1 or x.bits % 8 or x.code not in _DTYPE_PREFIXES | _DTYPE_NAMES:
        raise ViewError(f"There is no dtype for DLPack's code {x.code} with {x.lanes} lanes of {x.bits} bits.")
    return _DTYPE_NAMES.get(x.code) or f"{_DTYPE_PREFIXES[x.code]}{x.bits}"
