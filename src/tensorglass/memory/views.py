"""Views of memory that PyTorch, NumPy, a DLPack producer or a buffer owns. Nothing here copies."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import ViewError
from tensorglass.memory import dlpack
from tensorglass.system.imports import is_imported

Shape = tuple[int, ...]


def view(tensor: Any) -> View:
    """A view of a PyTorch tensor, a NumPy array, any DLPack producer or any buffer, which it keeps alive."""
    if isinstance(tensor, View):
        return tensor
    if is_torch_tensor(tensor):
        return _TorchView(tensor)
    if not isinstance(tensor, np.ndarray) and hasattr(tensor, "__dlpack__"):
        x = dlpack.export(tensor)
        dtype = element_type(x.dtype)
        strides = None if x.strides is None else tuple(stride * dtype.itemsize for stride in x.strides)
        return View(tensor, x.capsule, x.address, x.shape, strides, dtype, x.memory_type, x.read_only)
    array = _as_array(tensor)
    return View(
        tensor,
        array,
        array.ctypes.data,
        array.shape,
        array.strides,
        element_type(array.dtype),
        "cpu",
        not array.flags.writeable,
    )


def is_torch_tensor(x: Any) -> bool:
    """Whether `x` is one of PyTorch's tensors. Asking never loads PyTorch."""
    if not is_imported("torch"):
        return False
    import torch

    return isinstance(x, torch.Tensor)


def _as_array(x: Any) -> NDArray[Any]:
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if isinstance(x, np.generic | int | float | complex):
        scalar = np.array(x)
        scalar.flags.writeable = False  # A write could never reach the number itself.
        return scalar
    try:
        return np.asarray(memoryview(x))
    except (TypeError, ValueError, BufferError):
        raise ViewError(f"A {type(x).__name__} has no memory to view. Give a tensor, an array or a buffer.") from None


def element_type(given: Any) -> np.dtype[Any]:
    """NumPy's dtype for one of its own, for one of PyTorch's, or for a name."""
    if isinstance(given, str) or type(given).__module__ == "torch":
        given = str(given).removeprefix("torch.")
        if given.startswith(("bfloat", "float8")):
            import ml_dtypes  # noqa: F401  It teaches NumPy these names, and its import is not free.
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except (TypeError, ValueError):
        raise ViewError(f"There is no dtype {given!r}.") from None
    if dtype.hasobject or not dtype.itemsize:
        raise ViewError(f"Elements of type {dtype} are not plain bytes, and can't be viewed.")
    return dtype


def _row_major(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(max(extent, 1) for extent in shape[n + 1 :]) for n in range(len(shape)))


class View:
    """Made by `tg.view`. `strides` count bytes, and `memory_type` is "cpu", "pinned" or "gpu"."""

    def __init__(
        self,
        owner: Any,
        keep: Any,
        address: int,
        shape: Shape,
        strides: Shape | None,
        dtype: np.dtype[Any],
        memory_type: str,
        read_only: bool,
    ) -> None:
        self.owner, self.dtype, self.memory_type, self.read_only = owner, dtype, memory_type, read_only
        self._keep, self._capacity = keep, math.prod(shape)
        self._geometry = (address, shape, _row_major(shape, dtype.itemsize) if strides is None else strides)

    def _now(self) -> tuple[int, Shape, Shape]:
        return self._geometry

    @property
    def address(self) -> int:
        """Of the first element, or 0 if there is none."""
        return self._now()[0] if self.size else 0

    @property
    def shape(self) -> Shape:
        return self._now()[1]

    @property
    def strides(self) -> Shape:
        return self._now()[2]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def capacity(self) -> int:
        """The most elements that the view has had."""
        self._capacity = max(self._capacity, self.size)
        return self._capacity

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, _row_major(self.shape, self.dtype.itemsize), strict=True)
        return not self.size or all(extent == 1 or stride == dense for extent, stride, dense in steps)

    def reshape(self, *shape: Any) -> View:
        """Change this view's shape, and with it a PyTorch tensor's own. Only that may grow past its capacity."""
        try:
            sizes = tuple(
                map(operator.index, shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape)
            )
        except TypeError:
            raise ViewError(f"A shape should be whole numbers, not {shape!r}.") from None
        if min(sizes, default=0) < 0:
            raise ViewError(f"A shape can't have a negative size, as {list(sizes)} does.")
        if not self.is_contiguous:
            if math.prod(sizes):
                raise ViewError(f"A view with strides {list(self.strides)} can't be reshaped without a copy.")
            self._resize(sizes)
            self._capacity = 0  # The gaps between its elements were never its own.
        else:
            self._resize(sizes)
        return self

    def release(self) -> None:
        """Empty the view. If it was contiguous its capacity stays, so it can be reshaped again."""
        self.reshape(0)

    def slice(self, start: int, count: int | None = None) -> View:
        """A flat view of `count` elements, or of all the rest. It can never grow into its neighbours."""
        if not isinstance(start, int | np.integer) or not isinstance(count, int | np.integer | None):
            raise ViewError(f"A slice takes a start and a count that are whole numbers, not {start!r} and {count!r}.")
        count = self.size - start if count is None else count
        return self.slot(start * self.dtype.itemsize, count * self.dtype.itemsize, self.dtype)

    def slot(self, offset: int, nbytes: int, dtype: Any = np.uint8) -> View:
        """As `slice`, but in bytes, and of any type."""
        kind = element_type(dtype)
        if not self.is_contiguous:
            raise ViewError(f"A view with strides {list(self.strides)} can't be sliced without a copy.")
        whole = all(isinstance(x, int | np.integer) for x in (offset, nbytes))
        if not whole or not 0 <= offset <= offset + nbytes <= self.nbytes or nbytes % kind.itemsize:
            raise ViewError(f"{nbytes} bytes of {kind} at {offset} are not whole elements within these {self.nbytes}.")
        shape = (int(nbytes) // kind.itemsize,)
        return View(
            self.owner, self._pin(), self.address + int(offset), shape, None, kind, self.memory_type, self.read_only
        )

    def numpy(self) -> NDArray[Any]:
        """The same memory as an array, which is read-only if the view is."""
        if self.memory_type == "gpu":
            raise ViewError("This view's memory is on a GPU, where NumPy can't reach it.")
        if not self.size:
            return np.empty(self.shape, self.dtype)
        keep = self._pin()
        interface = {"version": 3, "shape": self.shape, "strides": self.strides, "typestr": f"|V{self.dtype.itemsize}"}
        memory = SimpleNamespace(__array_interface__=interface | {"data": (self.address, self.read_only)}, keep=keep)
        return np.asarray(memory).view(self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy().astype(dtype or self.dtype, copy=False)
        return array.copy() if copy else array

    def __dlpack__(self, **options: Any) -> Any:
        if self.read_only:  # DLPack has a flag for that, but PyTorch ignores it.
            raise ViewError("A read-only view is not shared through DLPack, whose consumers may write to it.")
        try:
            return self.numpy().__dlpack__(**options)
        except BufferError as error:
            raise ViewError(f"This view of {self.dtype} can't be shared through DLPack: {error}") from None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __repr__(self) -> str:
        access = ", read-only" * self.read_only
        return f"<View {self.dtype}{list(self.shape)} at {self.address:#x} in {self.memory_type} memory{access}>"

    def _pin(self) -> Any:
        """An object that keeps the memory at its present address."""
        return self._keep

    def _resize(self, shape: Shape) -> None:
        if math.prod(shape) > self.capacity:
            raise self._too_large(shape, "only a view of a whole PyTorch tensor can grow")
        self._geometry = (self._geometry[0], shape, _row_major(shape, self.dtype.itemsize))

    def _too_large(self, shape: Shape, reason: str) -> ViewError:
        return ViewError(
            f"The shape {list(shape)} is past this view's capacity of {self.capacity} elements, and {reason}."
        )


def _lies_in_storage(x: Any) -> bool:
    """A storage can be resized under a tensor, as offloading does."""
    last = x.storage_offset() + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    storage = x.untyped_storage()
    return not x.numel() or bool(storage.data_ptr() and (last + 1) * x.itemsize <= storage.nbytes())


class _TorchView(View):
    """It follows the tensor, which its owner too may resize."""

    def __init__(self, x: Any) -> None:
        import torch

        try:
            readable = _lies_in_storage(x)
        except RuntimeError:
            readable = False
        if not readable or x.is_nested or x.is_conj() or x.is_neg() or x.is_meta:
            raise ViewError(
                "This tensor's elements are not in plain memory: it is sparse, nested, lazy or has no data."
            )
        memory_type = "gpu" if not x.is_cpu else "pinned" if x.is_pinned() else "cpu"
        dtype = element_type(x.dtype)
        super().__init__(x, None, 0, tuple(x.shape), None, dtype, memory_type, read_only=False)
        storage = x.untyped_storage()
        is_only_user = torch._C._storage_Use_Count(storage._cdata) <= 2  # The tensor, and `storage`.
        self._is_whole = x.is_contiguous() and (is_only_user or storage.nbytes() in (0, x.nbytes))

    def __dlpack__(self, **options: Any) -> Any:
        return self.owner.detach().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self.owner.__dlpack_device__()
        return device

    def _now(self) -> tuple[int, Shape, Shape]:
        x = self.owner
        if not _lies_in_storage(x):
            raise ViewError("This tensor's storage has been freed or shrunk.")
        return x.data_ptr(), tuple(x.shape), tuple(stride * x.itemsize for stride in x.stride())

    def _pin(self) -> Any:
        import torch

        storage = self.owner.untyped_storage()
        if self.memory_type == "gpu":
            return storage
        # PyTorch refuses to move a storage once NumPy has seen it.
        return self.owner.new_empty(0, dtype=torch.uint8).set_(storage).numpy()

    def _resize(self, shape: Shape) -> None:
        storage, wanted = self.owner.untyped_storage(), math.prod(shape)
        if wanted > self.capacity and not self._is_whole:
            raise self._too_large(shape, "it is part of a larger tensor")
        if wanted * self.dtype.itemsize > storage.nbytes() and not storage.resizable():
            raise self._too_large(shape, "PyTorch can't resize its storage, which something else shares")
        try:
            self.owner.resize_(shape)
        except RuntimeError as error:
            raise ViewError(str(error)) from error
        self._capacity = max(self._capacity, wanted)
