"""The interface to a library's tensors, and NumPy's adapter. The runtime reads and writes them where they lie."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from tensorglass.errors import InputError
from tensorglass.ir.types import DType
from tensorglass.memory.views import view as view_of


class NeedsGradients(Exception):
    """Autograd is on and an argument requires grad."""


class TensorAdapter(Protocol):
    """How the runtime checks, reads and allocates one library's tensors."""

    # What the library raises when it can't allocate a tensor.
    allocation_errors: tuple[type[Exception], ...]

    def key(self, x: Any) -> Hashable:
        """Give what a call's plan is looked up by: the dtype and shape, or None if kernels can't read `x` in place."""

    def address(self, x: Any) -> int:
        """Give the address of the first element."""

    def validate(self, x: Any, name: str, dtype: DType, written: bool) -> None:
        """Raise `InputError` unless `x` converts to `dtype` without loss. If it is `written`, it must not need to."""

    def conform(self, x: Any, dtype: DType) -> Any:
        """Give `x` itself or a copy, row-major and of type `dtype`, so that kernels can read it."""

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        """Give a function that makes an unset tensor for one output."""

    def may_overlap(self, x: Any, y: Any) -> bool:
        """Whether two tensors may share memory."""

    def fills_storage(self, x: Any) -> bool:
        """Whether `x` is row-major, and its storage holds nothing else."""

    def write_back(self, x: Any, updated: Any) -> None:
        """Pass on to `x` what kernels have written to `updated`, which is what `conform` gave for it."""


def wrong_dtype(name: str, dtype: DType | str, given: object, cast: str) -> InputError:
    return InputError(f"Input '{name}' should be {dtype}, but is {given}. Convert it with {cast}.")


def check_foreign(x: Any, name: str, dtype: str) -> None:
    """Check the type of a tensor that only fallbacks can use, such as a complex one."""
    if not hasattr(x, "dtype"):
        raise InputError(f"Input '{name}' should be a tensor, but is a {type(x).__name__}.")
    if (given := str(x.dtype).rpartition(".")[2]) != dtype:
        raise wrong_dtype(name, dtype, given, "a cast")


def check_integers_fit(name: str, dtype: DType, given: object, ends: tuple[int, int]) -> None:
    """Raise `InputError` unless `dtype` holds `ends`, the least and the greatest of an input's values."""
    for end in ends:
        if not dtype.limits[0] <= end <= dtype.limits[1]:
            raise InputError(f"Input '{name}' should be {dtype}, but is {given} and holds {end}, which {dtype} can't.")


class NumpyTensors:
    """The `TensorAdapter` for NumPy's arrays."""

    # The second is for a size that overflows.
    allocation_errors: tuple[type[Exception], ...] = (MemoryError, ValueError)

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
        kind = dtype.numpy
        steps = tuple(stride * dtype.size for stride in strides)
        return lambda: np.ndarray(shape, kind, strides=steps)

    def may_overlap(self, x: Any, y: Any) -> bool:
        return bool(np.may_share_memory(x, y))

    def fills_storage(self, x: Any) -> bool:
        return bool(x.flags.c_contiguous)

    def write_back(self, x: Any, updated: Any) -> None:
        if updated is not x:
            x[...] = view_of(updated).numpy()


NUMPY: TensorAdapter = NumpyTensors()
