"""Arrays in `.npy`, `.npz` and `.safetensors` files."""

import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from tensorglass.errors import FileError, InputError
from tensorglass.ir.types import DType
from tensorglass.system.files import FileKind, atomic_write, recognise

SUFFIXES = (".npy", ".npz", ".safetensors")
Arrays = dict[str, NDArray[Any]]

_SAFETENSORS_TYPES = {x.name: x.label for x in DType} | {"U16": "uint16", "U32": "uint32", "U64": "uint64"}


def read_arrays(path: str) -> Arrays:
    """Read a file's arrays, going by its contents and not its suffix. The one array of a `.npy` has the empty name."""
    try:
        with open(path, "rb") as file:
            data = file.read(32)
            kind = recognise(data) or "of an unknown kind"
            if kind not in (FileKind.NUMPY, FileKind.ZIP, FileKind.SAFETENSORS):
                raise FileError(f"'{path}' should be a .npy, .npz or .safetensors file, but it is {kind}.")
            data += file.read()
    except FileError:
        raise
    except OSError as error:
        raise FileError(f"Can't read '{path}': {error.strerror}.") from None
    try:
        if kind is FileKind.SAFETENSORS:
            return {name: _from_safetensors(name, tensor) for name, tensor in safetensors.deserialize(data)}
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except Exception as error:  # Three readers, one of which parses Python, fail in many ways.
        if "pickle" in str(error):
            raise FileError(f"'{path}' holds Python objects, which are never loaded. Save arrays of numbers.") from None
        raise FileError(f"'{path}' is truncated or damaged: {error}.") from None
    if not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise FileError(f"'{path}' is a zip archive, but not of NumPy arrays. PyTorch's own files can't be read.")
    # NumPy's format has no name for bfloat16, and stores it as two opaque bytes.
    return {name: x.view(DType.BF16.numpy) if x.dtype == "V2" else x for name, x in arrays.items()}


def _from_safetensors(name: str, tensor: Mapping[str, Any]) -> NDArray[Any]:
    if tensor["dtype"] not in _SAFETENSORS_TYPES:
        raise InputError(f"Input '{name}' is {tensor['dtype']}, which no engine takes.")
    dtype = DType.BF16.numpy if tensor["dtype"] == "BF16" else np.dtype(_SAFETENSORS_TYPES[tensor["dtype"]])
    return np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])


def gather_inputs(given: Sequence[str], names: Sequence[str]) -> list[NDArray[Any]]:
    """Read an array for each of `names` from the files `given`, each of which may follow `NAME=`.

    Arrays that have no name fill the remaining inputs in order.
    """
    named: Arrays = {}
    unnamed = []
    for text in given:
        name, equals, path = text.partition("=")
        if not equals or os.path.exists(text):  # A file's own name may have an equals sign.
            name = ""
            path = text
        arrays = read_arrays(path)
        if name and len(arrays) != 1:
            raise InputError(f"'{path}' holds {len(arrays)} arrays, so it can't be the input '{name}'.")
        for number, (key, array) in enumerate(arrays.items()):
            key = name or key
            if key not in names and not name and (key in ("", f"arr_{number}") or len(arrays) == len(names) == 1):
                unnamed.append(array)
            elif key in named:
                raise InputError(f"The input '{key}' is given twice.")
            else:
                named[key] = array
    free = [name for name in names if name not in named]
    problems = [f"there is no input '{name}'" for name in named if name not in names]
    problems += [f"'{name}' is missing" for name in free[len(unnamed) :]]
    if len(unnamed) > len(free):
        problems.append(f"there are {len(named) + len(unnamed)} arrays")
    if problems:
        raise InputError(f"The inputs are {', '.join(names) or 'none'}, but {' and '.join(problems)}.")
    named.update(zip(free, unnamed, strict=True))
    return [named[name] for name in names]


def check_destination(path: str, count: int) -> None:
    """Refuse, before anything runs, an output file whose format is unknown or cannot hold `count` arrays."""
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise FileError(f"The output '{path}' should end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}.")
    if suffix == ".npy" and count != 1:
        raise FileError(f"A .npy file holds one array, and there are {count} outputs. Use .npz or .safetensors.")


def write_arrays(path: str, arrays: Arrays) -> None:
    """Write arrays in the format that the path's suffix names. The file is replaced whole, or not at all."""
    suffix = Path(path).suffix.lower()
    if suffix == ".safetensors" and "__metadata__" in arrays:
        raise FileError("Safetensors reserves the name of the output '__metadata__'. Use .npz.")
    try:
        with atomic_write(path) as file:
            if suffix == ".safetensors":
                file.write(safetensors.numpy.save({name: np.array(x, order="C") for name, x in arrays.items()}))
            elif suffix == ".npy":
                np.save(file, next(iter(arrays.values())))
            else:
                with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take an output named "file" as its own.
                    for name, x in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, x)
    except OSError as error:
        raise FileError(f"Can't write '{path}': {error.strerror or error}.") from None
