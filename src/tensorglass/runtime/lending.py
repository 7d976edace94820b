"""Checks the memory that a caller lends to a call: an arena, and tensors for the outputs."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InputError, ViewError
from tensorglass.ir.indexing import may_self_overlap
from tensorglass.ir.types import DType
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.memory.views import View, view
from tensorglass.runtime.layout import REQUIRED_ALIGNMENT
from tensorglass.system.locks import Lock

AddressRange = tuple[int, int]


@dataclass(frozen=True)
class CallerMemory:
    """What `Engine.run` was given. Either part may be None."""

    arena: Any
    # By name, in the order of the program's outputs.
    outputs: dict[str, Any] | None


@dataclass(frozen=True)
class OutputSpec:
    """The shape, strides and type with which kernels write one output. `strides` count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    def is_laid_out_as(self, x: View) -> bool:
        """Whether kernels can write straight into `x`, which has the right shape."""
        steps = zip(self.shape, self.strides, x.strides, strict=True)
        return (
            x.dtype.isnative
            and x.address % self.dtype.size == 0
            and all(n == 1 or ours * self.dtype.size == theirs for n, ours, theirs in steps)
        )


def check_output(name: str, x: View, shape: Sequence[int]) -> None:
    """Raise `InputError` unless the caller's tensor has this shape, and a place of its own for each element."""
    if x.shape != tuple(shape):
        raise InputError(f"'{name}' should have shape {list(shape)}, but has {list(x.shape)}.")
    if x.size and may_self_overlap((stride, n) for stride, n in zip(x.strides, x.shape, strict=True) if n > 1):
        raise InputError(f"'{name}' has elements that share memory, as an expanded tensor does. Clone it.")


def place_arena(arena: Any, needed: int, may_grow: bool = False) -> AddressRange:
    """Choose the addresses of the caller's memory to use. They start on a cache line if there is room for that.

    If the call `may_grow` its arena, they reach to the memory's end.
    """
    if isinstance(arena, int):
        raise InputError(f"The arena should be memory, such as torch.empty({arena}, dtype=torch.uint8), not its size.")
    try:
        memory = view(arena)
    except ViewError as error:
        raise InputError(f"The arena should be a block of memory. {error}") from None
    if memory.memory_type == "gpu" or memory.read_only or not memory.is_contiguous:
        problem = "on a GPU" if memory.memory_type == "gpu" else "read-only" if memory.read_only else "not contiguous"
        raise InputError(f"The arena should be writable, contiguous and on the CPU, but it is {problem}.")
    for alignment in (ALIGNMENT, REQUIRED_ALIGNMENT):
        skipped = -memory.address % alignment if needed or (may_grow and memory.nbytes) else 0
        if skipped + needed <= memory.nbytes:
            return memory.address + skipped, memory.address + (memory.nbytes if may_grow else skipped + needed)
    unaligned = f", and {skipped} more to start at a multiple of {REQUIRED_ALIGNMENT}" if skipped else ""
    raise InputError(f"These shapes need an arena of {needed:,} bytes{unaligned}, but this one has {memory.nbytes:,}.")


def outline(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> NDArray[Any]:
    """Make an array that only says where elements lie, so that NumPy can test it for overlap. It is never read."""
    return View(None, None, address, tuple(shape), tuple(strides), np.dtype(f"V{itemsize}"), "cpu", True).numpy()


def outline_of(x: Any) -> NDArray[Any]:
    """Make the `outline` of a tensor."""
    # A lazily negated tensor has no view, but lies where its negation does.
    memory = view(x._neg_view() if getattr(x, "is_neg", bool)() else x)
    return outline(memory.address, memory.shape, memory.strides, memory.dtype.itemsize)


def _overlap(a: AddressRange, b: AddressRange) -> bool:
    """Whether two ranges of addresses overlap."""
    return max(a[0], b[0]) < min(a[1], b[1])


def check_apart(written: dict[str, NDArray[Any]], read: dict[str, NDArray[Any]]) -> None:
    """Raise `InputError` if anything that a call writes overlaps anything else that it writes or reads."""
    others = list(read.items())
    for name, x in written.items():
        for other, y in others:
            # Past this effort, interleaved tensors are taken to overlap.
            if np.may_share_memory(x, y, max_work=10_000):  # type: ignore[arg-type]
                raise InputError(f"The call would overwrite {other}, since {name} shares memory with it.")
        others.append((name, x))


_taking = Lock()
_in_use: list[AddressRange] = []


@contextlib.contextmanager
def holding(arena: AddressRange) -> Iterator[None]:
    """Reserve a range of addresses for one call. Engines may share an arena in turn, but never at once."""
    with _taking.held:
        if any(_overlap(arena, other) for other in _in_use):
            raise InputError("Another call is using this arena. Calls that run at once each need their own.")
        _in_use.append(arena)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A forked child has forgotten it.
            _in_use.remove(arena)


os.register_at_fork(after_in_child=_in_use.clear)
