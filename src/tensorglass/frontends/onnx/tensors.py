"""Translates ONNX's element types, and reads its tensors from a model or from external data files."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from tensorglass.errors import FileError
from tensorglass.frontends.onnx.sub_byte import split_bytes
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.types import DType
from tensorglass.system.files import FileKind, recognise

DTYPES: dict[int, DType] = {
    TensorProto.BOOL: DType.BOOL,
    TensorProto.UINT8: DType.U8,
    TensorProto.UINT16: DType.U16,
    TensorProto.UINT32: DType.U32,
    TensorProto.UINT64: DType.U64,
    TensorProto.INT8: DType.I8,
    TensorProto.INT16: DType.I16,
    TensorProto.INT32: DType.I32,
    TensorProto.INT64: DType.I64,
    TensorProto.FLOAT16: DType.F16,
    TensorProto.BFLOAT16: DType.BF16,
    TensorProto.FLOAT: DType.F32,
    TensorProto.DOUBLE: DType.F64,
}
# An older release of the onnx package lacks some of these.
_SUB_BYTE = {"UINT4": DType.U4, "INT4": DType.I4, "UINT2": DType.U2, "INT2": DType.I2}
DTYPES |= {getattr(TensorProto, name): ours for name, ours in _SUB_BYTE.items() if hasattr(TensorProto, name)}
ELEMENT_TYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def our_dtype(element_type: int) -> DType:
    """Translate one of ONNX's element type numbers. Raises `Unsupported` for a type with no kernels."""
    if element_type not in DTYPES:
        known = element_type in TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(element_type).lower() if known else f"type {element_type}"
        raise Unsupported(f"there are no kernels for {name}")
    return DTYPES[element_type]


def read_tensor(tensor: TensorProto, model: Path | None) -> NDArray[Any]:
    """Read the elements of `tensor`. External data is looked for beside the path `model`."""
    element_type = our_dtype(tensor.data_type)
    dtype = element_type.numpy
    shape = tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise FileError(f"The tensor '{tensor.name}' is damaged: its shape is {list(shape)}.")
    if tensor.data_location == TensorProto.EXTERNAL:
        stored = _read_external(tensor, model, (math.prod(shape) * element_type.bits + 7) // 8)
        if element_type.is_sub_byte:
            stored = split_bytes(stored, element_type.bits, math.prod(shape))
        return stored.view(dtype).reshape(shape)
    try:
        return np.asarray(numpy_helper.to_array(tensor)).view(dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise FileError(f"The tensor '{tensor.name}' is damaged: {error}.") from None


def _read_external(tensor: TensorProto, model: Path | None, size: int) -> NDArray[np.uint8]:
    """Read the `size` bytes of a tensor that is stored in a file of its own."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = str(entries.get("location", ""))
    offset = str(entries.get("offset", "0"))
    subject = f"The tensor '{tensor.name}' is stored in '{location}'"
    if model is None:
        raise FileError(f"{subject}, and a model that is given in memory has no folder. Give the model's path.")
    if not offset.isdecimal() or entries.get("length", str(size)) != str(size) or "\0" in location:
        raise FileError(f"{subject}, but its place there is damaged: it takes {size:,} bytes, and {entries} is given.")
    path = _external_path(model, location, subject)
    try:
        with path.open("rb") as file:
            kind = recognise(file.read(32))
            length = os.fstat(file.fileno()).st_size
            if kind is FileKind.LFS_POINTER:
                raise FileError(f"{subject}, which is {kind}.")
            end = int(offset) + size
            if length < end:
                raise FileError(f"{subject}, which is truncated: it has {length:,} bytes, and needs at least {end:,}.")
            file.seek(int(offset))
            return np.fromfile(file, np.uint8, size)
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"{subject}, which can't be read: {error.strerror}.") from None


def _external_path(model: Path, location: str, subject: str) -> Path:
    """Resolve the path of an external data file, which must be in the model's folder. Errors start with `subject`."""
    folder = model.absolute().parent.resolve()
    named = Path(os.path.normpath(folder / location))
    path = Path(os.path.realpath(named))
    links_inside = path.is_relative_to(folder) or _is_beside_in_the_hub_cache(model, named, path)
    if not named.is_relative_to(folder) or not links_inside:
        raise FileError(f"{subject}, which is outside the model's folder, or links out of it. Copy it in.")
    if not path.is_file():
        raise FileError(f"{subject}, and there is no such file in '{folder}'.")
    return path


def _is_beside_in_the_hub_cache(model: Path, named: Path, path: Path) -> bool:
    """Tell whether `named`, which resolves to `path`, is stored with `model` as Hugging Face's cache does it.

    There a repository's files are all links into its one folder of blobs. A blob is a file, or a further link into the
    store that all the repositories share, which is `blobs/<first two digits>/<hash>` beside them.
    """
    if path.parent == model.resolve().parent:
        return True
    blobs = _linked_folder(model)
    if blobs is None or blobs.name != "blobs" or _linked_folder(named) != blobs:
        return False
    store = (blobs.parent.parent / "blobs").resolve()
    is_shared_blob = path.parent == store / path.name[:2] and re.fullmatch("[0-9a-f]{64}", path.name) is not None
    return path.parent == blobs or is_shared_blob


def _linked_folder(link: Path) -> Path | None:
    """Find the folder that the first step of a symbolic link leads into, or None if `link` is not one."""
    return Path(os.path.realpath((link.parent / link.readlink()).parent)) if os.path.islink(link) else None
