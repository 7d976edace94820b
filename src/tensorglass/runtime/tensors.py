"""The caller's tensors. The runtime reads and writes them where they lie, through their library's adapter."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from tensorglass.errors import InputError
from tensorglass.ir.types import DType
from tensorglass.memory.views import view as view_of


class NeedsGradients(Exception):
    """Autograd is on and an argument requires grad."""


class TensorAdapter(Protocol):
    def key(self, x: Any) -> Hashable:
        """Equal for arguments of one dtype and shape that kernels can read in place, and None for all others."""

    def address(self, x: Any) -> int: ...

    def validate(self, x: Any, name: str, dtype: DType, written: bool) -> None:
        """Raise `InputError` unless `x` has a faithful copy of type `dtype`."""

    def conform(self, x: Any, dtype: DType) -> Any:
        """`x` itself or a copy, such that kernels can read it as `dtype`."""

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]: ...

    def may_overlap(self, x: Any, y: Any) -> bool: ...

    def fills_storage(self, x: Any) -> bool:
        """Whether `x` is row-major, and its storage holds nothing else."""

    def write_back(self, x: Any, updated: Any) -> None:
        """Kernels have written to `updated`, which is what `conform` gave for `x`."""


def wrong_dtype(name: str, dtype: DType | str, given: object, cast: str) -> InputError:
    return InputError(f"Input '{name}' should be {dtype}, but is {given}. Convert it with {cast}.")


def check_foreign(x: Any, name: str, dtype: str) -> None:
    if not hasattr(x, "dtype"):
        raise InputError(f"Input '{name}' should be a tensor, but is a {type(x).__name__}.")
    if (given := str(x.dtype).rpartition(".")[2]) != dtype:
        raise wrong_dtype(name, dtype, given, "a cast")


def check_integers_fit(name: str, dtype: DType, given: object, ends: tuple[int, int]) -> None:
    for end in ends:
        if not dtype.limits[0] <= end <= dtype.limits[1]:
            raise InputError(f"Input '{name}' should be {dtype}, but is {given} and holds {end}, which {dtype} can't.")


class NumpyTensors:
    def key(self, x: Any) -> Hashable:
        return (x.dtype, x.shape) if type(x) is np.ndarray and x.flags.c_contiguous and x.flags.aligned else None

    def address(self, x: Any) -> int:
        address: int = x.__array_interface__["data"][0]
        return address

    def validate(self, x: Any, name: str, dtype: DType, written: bool) -> None:
        if not isinstance(x, np.ndarray | np.generic) or isinstance(x, np.ma.MaskedArray):
            raise InputError(f"Input '{name}' should be a NumPy array, but is a {type(x).__name__}.")
        if written and not x.flags.writeable:
            raise InputError(f"Input '{name}' is read-only, but the call writes to it. Pass a copy.")
        if x.dtype.newbyteorder("=") != dtype.numpy:
            if not (dtype.is_integer and x.dtype.kind in "iu") or written:
                raise wrong_dtype(name, dtype, x.dtype, f".astype('{dtype}')")
            check_integers_fit(name, dtype, x.dtype, (int(np.min(x, initial=0)), int(np.max(x, initial=0))))

    def conform(self, x: Any, dtype: DType) -> Any:
        return np.require(x, dtype.numpy, ["C", "A", "E"])

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        kind, steps = dtype.numpy, tuple(stride * dtype.size for stride in strides)
        return lambda: np.ndarray(shape, kind, strides=steps)

    def may_overlap(self, x: Any, y: Any) -> bool:
        return bool(np.may_share_memory(x, y))

    def fills_storage(self, x: Any) -> bool:
        return bool(x.flags.c_contiguous)

    def write_back(self, x: Any, updated: Any) -> None:
        if updated is not x:
            x[...] = view_of(updated).numpy()


NUMPY: TensorAdapter = NumpyTensors()
