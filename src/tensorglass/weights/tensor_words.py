"""Finds the words of a PyTorch tensor's C++ objects that change when its metadata or its elements do."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tensorglass.system.watched_words import WORD, WordList, read_word

# The offsets of the Python object's pointer to its `TensorImpl`, and of the fields of that. `tensor_words` checks them.
_IMPL = 2 * WORD
_STORAGE = 2 * WORD
_AUTOGRAD_META = 3 * WORD
_VERSION_COUNTER = 5 * WORD
# The later fields start at one of these offsets, depending on PyTorch's release, and are counted from there.
_SHAPE_STARTS = (7 * WORD, 8 * WORD)
_RANK = 0
_SIZES = WORD
_STRIDES = 6 * WORD
_STORAGE_OFFSET = 11 * WORD
_DTYPE_AND_DEVICE = 13 * WORD
_DISPATCH_KEYS = 14 * WORD
# The offsets of the elements' address in a `StorageImpl`, and of the count in a version counter.
_DATA = 2 * WORD
_VERSION = 2 * WORD
# The sizes and strides of a tensor with more axes lie elsewhere.
_MAX_INLINE_RANK = 5
# The fields of `AutogradMeta` that are looked for lie within this many bytes.
_AUTOGRAD_META_BYTES = 22 * WORD


@dataclass(frozen=True)
class TensorWords:
    """Adds a tensor's words to a list. It has the offsets that depend on PyTorch's release and its C++ library."""

    shape_start: int
    # These two are in `AutogradMeta`.
    requires_grad: int
    grad_fn: int

    def watch_elements(self, x: Tensor, words: WordList) -> None:
        """Watch where a dense tensor's elements start, and its version if it has one."""
        impl = words.add(id(x) + _IMPL)
        words.add(words.add(impl + _STORAGE) + _DATA)
        words.add(impl + self.shape_start + _STORAGE_OFFSET)
        if counter := words.add(impl + _VERSION_COUNTER):
            words.add(counter + _VERSION)

    def watch_metadata(self, x: Tensor, words: WordList) -> bool:
        """Watch a tensor's dtype, device, sizes, strides, dispatch keys and `requires_grad`. Tells whether it could."""
        is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested
        if not is_dense or x.dim() > _MAX_INLINE_RANK:
            return False
        impl = words.add(id(x) + _IMPL)
        shape = impl + self.shape_start
        words.extend(shape + field for field in (_RANK, _DTYPE_AND_DEVICE, _DISPATCH_KEYS))
        words.extend(shape + field + axis * WORD for field in (_SIZES, _STRIDES) for axis in range(x.dim()))
        self._watch_requires_grad(impl, words)
        if (base := x._base) is not None:  # A view requires grad if its base does.
            # No word leads to the base. A weak pointer keeps its `TensorImpl` readable, and nothing that it holds.
            words.owners.append(torch._C._WeakTensorRef(base))  # type: ignore[attr-defined]
            self._watch_requires_grad(base._cdata, words)
        return True

    def _watch_requires_grad(self, impl: int, words: WordList) -> None:
        if meta := words.add(impl + _AUTOGRAD_META):
            words.extend([meta + self.requires_grad, meta + self.grad_fn])


@functools.cache
def tensor_words() -> TensorWords | None:
    """Check the offsets against real tensors. Gives None if this build of PyTorch lays them out in another way."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.enable_grad():
        if (shape_start := next(filter(_is_laid_out_with, _SHAPE_STARTS), None)) is None:
            return None
        x = torch.zeros(1, dtype=torch.float32, device="cpu", requires_grad=True)
        meta = read_word(x._cdata + _AUTOGRAD_META)
        if not meta:
            return None
        requires_grad = _first_changed(meta, lambda: x.requires_grad_(False))
        grad_fn = _first_changed(meta, lambda: x.add_(torch.zeros_like(x, requires_grad=True)))
    return None if requires_grad is None or grad_fn is None else TensorWords(shape_start, requires_grad, grad_fn)


def _is_laid_out_with(shape_start: int) -> bool:
    """Whether a tensor has each field where this module expects it."""
    x = torch.zeros(100, dtype=torch.float32, device="cpu").as_strided((3, 7), (11, 2), 13).data
    impl = x._cdata
    shape = impl + shape_start
    storage = x.untyped_storage()
    fields = {
        id(x) + _IMPL: impl,
        impl + _STORAGE: storage._cdata,
        impl + _AUTOGRAD_META: 0,
        shape + _RANK: 2,
        shape + _SIZES + WORD: 7,
        shape + _STRIDES: 11,
        shape + _STORAGE_OFFSET: 13,
        shape + _DISPATCH_KEYS: torch._C._dispatch_keys(x).raw_repr(),
        storage._cdata + _DATA: storage.data_ptr(),
    }
    if any(read_word(address) != value for address, value in fields.items()):
        return False
    # The fields on both sides of this one are in place, so it is safe to follow.
    counter = read_word(impl + _VERSION_COUNTER)
    detached = x.detach()
    if not counter or counter != read_word(detached._cdata + _VERSION_COUNTER):
        return False
    version = read_word(counter + _VERSION)
    dtype = read_word(shape + _DTYPE_AND_DEVICE)
    x.zero_()
    x.data = x.view(torch.int32)
    return read_word(counter + _VERSION) != version and read_word(shape + _DTYPE_AND_DEVICE) != dtype


def _first_changed(address: int, change: Callable[[], object]) -> int | None:
    """Give the offset of the first word of an `AutogradMeta` that `change` writes to."""
    offsets = range(0, _AUTOGRAD_META_BYTES, WORD)
    before = [read_word(address + offset) for offset in offsets]
    change()
    return next(
        (offset for offset, old in zip(offsets, before, strict=True) if read_word(address + offset) != old), None
    )
