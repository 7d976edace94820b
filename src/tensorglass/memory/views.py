"""Zero-copy views of memory that is owned by PyTorch, NumPy, a DLPack producer or a Python buffer."""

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
    """Return a zero-copy view of a PyTorch tensor, a NumPy array, a DLPack producer or a buffer, and keep it alive."""
    if isinstance(tensor, View):
        return tensor
    if is_torch_tensor(tensor):
        return _TorchView(tensor)
    if not isinstance(tensor, np.ndarray) and hasattr(tensor, "__dlpack__"):
        return _dlpack_view(tensor)
    array = _as_array(tensor)
    return View(
        owner=tensor,
        keep=array,
        address=array.ctypes.data,
        shape=array.shape,
        strides=array.strides,
        dtype=element_type(array.dtype),
        memory_type="cpu",
        read_only=not array.flags.writeable,
    )


def _dlpack_view(producer: Any) -> View:
    exported = dlpack.export(producer)
    dtype = element_type(exported.dtype)
    strides = None if exported.strides is None else tuple(stride * dtype.itemsize for stride in exported.strides)
    return View(
        owner=producer,
        keep=exported.capsule,
        address=exported.address,
        shape=exported.shape,
        strides=strides,
        dtype=dtype,
        memory_type=exported.memory_type,
        read_only=exported.read_only,
    )


def is_torch_tensor(x: Any) -> bool:
    """Whether `x` is one of PyTorch's tensors. Asking never loads PyTorch."""
    if not is_imported("torch"):
        return False
    import torch

    return isinstance(x, torch.Tensor)


def _as_array(x: Any) -> NDArray[Any]:
    """Wrap an array or a buffer as a plain NumPy array without a copy. A number becomes a read-only scalar array."""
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
    """Convert a NumPy dtype, a PyTorch dtype or a dtype's name to a NumPy dtype, or raise `ViewError`."""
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
    """Return the byte strides of a contiguous row-major tensor."""
    return tuple(itemsize * math.prod(max(extent, 1) for extent in shape[n + 1 :]) for n in range(len(shape)))


class View:
    """The address, shape, strides and dtype of a tensor whose memory belongs to `owner`. `tg.view` makes one.

    `strides` count bytes, and `memory_type` is "cpu", "pinned" or "gpu". `keep` is an object that keeps the memory
    alive at its address.
    """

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
        self.owner = owner
        self.dtype = dtype
        self.memory_type = memory_type
        self.read_only = read_only
        self._keep = keep
        self._capacity = math.prod(shape)
        self._geometry = (address, shape, _row_major(shape, dtype.itemsize) if strides is None else strides)

    def _current_geometry(self) -> tuple[int, Shape, Shape]:
        """Return the current address, shape and byte strides."""
        return self._geometry

    @property
    def address(self) -> int:
        """The address of the first element, or 0 if the view is empty."""
        return self._current_geometry()[0] if self.size else 0

    @property
    def shape(self) -> Shape:
        return self._current_geometry()[1]

    @property
    def strides(self) -> Shape:
        return self._current_geometry()[2]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def capacity(self) -> int:
        """The most elements that the view has had, which is how many it can be reshaped to without new memory."""
        self._capacity = max(self._capacity, self.size)
        return self._capacity

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, _row_major(self.shape, self.dtype.itemsize), strict=True)
        return not self.size or all(extent == 1 or stride == dense for extent, stride, dense in steps)

    def reshape(self, *shape: Any) -> View:
        """Change this view's shape in place, and return the view. The number of elements may change.

        A viewed PyTorch tensor is resized too. Only a view of a whole PyTorch tensor may grow past its capacity.
        """
        extents = shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape
        try:
            sizes = tuple(map(operator.index, extents))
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
        """Return a flat view of `count` elements from `start`, or of all the rest. It can't grow past that range."""
        if not isinstance(start, int | np.integer) or not isinstance(count, int | np.integer | None):
            raise ViewError(f"A slice takes a start and a count that are whole numbers, not {start!r} and {count!r}.")
        count = self.size - start if count is None else count
        return self.slot(start * self.dtype.itemsize, count * self.dtype.itemsize, self.dtype)

    def slot(self, offset: int, nbytes: int, dtype: Any = np.uint8) -> View:
        """Return a flat view of `nbytes` bytes from the byte `offset`, reinterpreted as `dtype`."""
        kind = element_type(dtype)
        if not self.is_contiguous:
            raise ViewError(f"A view with strides {list(self.strides)} can't be sliced without a copy.")
        are_integers = all(isinstance(x, int | np.integer) for x in (offset, nbytes))
        if not are_integers or not 0 <= offset <= offset + nbytes <= self.nbytes or nbytes % kind.itemsize:
            raise ViewError(f"{nbytes} bytes of {kind} at {offset} are not whole elements within these {self.nbytes}.")
        return View(
            owner=self.owner,
            keep=self._pin(),
            address=self.address + int(offset),
            shape=(int(nbytes) // kind.itemsize,),
            strides=None,
            dtype=kind,
            memory_type=self.memory_type,
            read_only=self.read_only,
        )

    def numpy(self) -> NDArray[Any]:
        """Return a NumPy array over the same memory, which is read-only if the view is."""
        if self.memory_type == "gpu":
            raise ViewError("This view's memory is on a GPU, where NumPy can't reach it.")
        if not self.size:
            return np.empty(self.shape, self.dtype)
        keep = self._pin()
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
            "data": (self.address, self.read_only),
        }
        memory = SimpleNamespace(__array_interface__=interface, keep=keep)
        return np.asarray(memory).view(self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy().astype(dtype or self.dtype, copy=False)
        return array.copy() if copy else array

    def __dlpack__(self, **options: Any) -> Any:
        if self.read_only:  # DLPack has a flag for that, but PyTorch ignores it.
            raise ViewError("A read-only view is not shared through DLPack, whose consumers may write to it.")
        return self._export(self.numpy(), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def __repr__(self) -> str:
        access = ", read-only" if self.read_only else ""
        return f"<View {self.dtype}{list(self.shape)} at {self.address:#x} in {self.memory_type} memory{access}>"

    def _export(self, producer: Any, options: dict[str, Any]) -> Any:
        """Have an array or a tensor over this view's memory make a DLPack capsule."""
        try:
            return producer.__dlpack__(**options)
        except (BufferError, RuntimeError, ValueError, AssertionError) as error:  # PyTorch asserts on the stream.
            raise ViewError(f"This view of {self.dtype} can't be shared through DLPack: {error}") from None

    def _pin(self) -> Any:
        """Return an object that, while it lives, keeps the memory at its present address."""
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
    """Whether all of a PyTorch tensor's elements lie within its storage.

    They may not, since a storage can be resized under a tensor, as offloading does.
    """
    last = x.storage_offset() + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    storage = x.untyped_storage()
    return not x.numel() or bool(storage.data_ptr() and (last + 1) * x.itemsize <= storage.nbytes())


class _TorchView(View):
    """A view of a PyTorch tensor, which rereads the address and shape on each use, since the tensor may be resized."""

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
        memory_type = "gpu"
        if x.is_cpu:
            memory_type = "pinned" if x.is_pinned() else "cpu"
        super().__init__(
            owner=x,
            keep=None,
            address=0,
            shape=tuple(x.shape),
            strides=None,
            dtype=element_type(x.dtype),
            memory_type=memory_type,
            read_only=False,
        )
        storage = x.untyped_storage()
        is_only_user = torch._C._storage_Use_Count(storage._cdata) <= 2  # The tensor, and `storage`.
        self._is_whole = x.is_contiguous() and (is_only_user or storage.nbytes() in (0, x.nbytes))

    def __dlpack__(self, **options: Any) -> Any:
        return self._export(self.owner.detach(), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = self.owner.__dlpack_device__()
        return device

    def _current_geometry(self) -> tuple[int, Shape, Shape]:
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
        storage = self.owner.untyped_storage()
        wanted = math.prod(shape)
        if wanted > self.capacity and not self._is_whole:
            raise self._too_large(shape, "it is part of a larger tensor")
        if wanted * self.dtype.itemsize > storage.nbytes() and not storage.resizable():
            raise self._too_large(shape, "PyTorch can't resize its storage, which something else shares")
        try:
            self.owner.resize_(shape)
        except RuntimeError as error:
            raise ViewError(str(error)) from error
        self._capacity = max(self._capacity, wanted)
