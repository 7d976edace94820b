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
from tensorglass.system.files import FileKind, atomic_write, checked_path, recognise
from tensorglass.system.npy import PickledArray, read_npy, write_npy
from tensorglass.system.pages import needing_memory

SUFFIXES = (".npy", ".npz", ".safetensors")
Arrays = dict[str, NDArray[Any]]

_SAFETENSORS_TYPES = {x.name: x.label for x in DType}


def read_arrays(path: str) -> Arrays:
    """Read a file's arrays, going by its contents and not its suffix. The one array of a `.npy` has the empty name."""
    with needing_memory(f"read '{path}'"):
        kind, data = _read_file(path)
        try:
            arrays = _parse(kind, data)
        except PickledArray:
            raise FileError(f"'{path}' holds Python objects, which are never loaded. Save arrays of numbers.") from None
        except (MemoryError, InputError):
            raise
        except Exception as error:  # Three readers fail in many ways.
            raise FileError(f"'{path}' is truncated or damaged: {error}.") from None
    if arrays is None:
        raise FileError(f"'{path}' is a zip archive, but not of NumPy arrays. PyTorch's own files can't be read.")
    # NumPy's format has no name for bfloat16, and stores it as two opaque bytes.
    return {name: x.view(DType.BF16.numpy) if x.dtype == "V2" else x for name, x in arrays.items()}


def _read_file(path: str) -> tuple[FileKind, bytes]:
    """Read a whole file, if it starts as a file of arrays does."""
    try:
        with open(checked_path(path), "rb") as file:
            start = file.read(32)
            kind = recognise(start)
            if kind in (FileKind.NUMPY, FileKind.ZIP, FileKind.SAFETENSORS):
                return kind, start + file.read()
    except OSError as error:
        raise FileError(f"Can't read '{path}': {error.strerror}.") from None
    raise FileError(f"'{path}' should be a .npy, .npz or .safetensors file, but it is {kind or 'of an unknown kind'}.")


def _parse(kind: FileKind, data: bytes) -> Arrays | None:
    """Parse a file's bytes. Give None for a zip archive that has other members than arrays."""
    if kind is FileKind.SAFETENSORS:
        return {name: _from_safetensors(name, tensor) for name, tensor in safetensors.deserialize(data)}
    if kind is FileKind.NUMPY:
        return {"": read_npy(io.BytesIO(data), len(data))}
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member:
                if recognise(member.read(32)) is not FileKind.NUMPY:
                    return None
                member.seek(0)
                arrays[entry.filename.removesuffix(".npy")] = read_npy(member, entry.file_size)
    return arrays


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


def made_up_array(shape: Sequence[int], dtype: np.dtype[Any], seed: int) -> NDArray[Any]:
    """Make up an input: random floats, or else ones, since a one is a valid token and masks nothing."""
    is_float = dtype.kind not in "biuc"
    return np.array(np.random.default_rng(seed).standard_normal(shape) if is_float else np.ones(shape), dtype)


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
                write_npy(file, next(iter(arrays.values())))
            else:
                with zipfile.ZipFile(file, "w") as archive:  # `np.savez` would take an output named "file" as its own.
                    for name, x in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            write_npy(member, x)
    except OSError as error:
        raise FileError(f"Can't write '{path}': {error.strerror or error}.") from None
