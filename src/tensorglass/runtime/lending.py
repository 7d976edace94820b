"""Memory that the caller lends to a call: an arena, and tensors for the outputs."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InputError, ViewError
from tensorglass.ir.indexing import may_repeat
from tensorglass.ir.types import DType
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.memory.views import View, view
from tensorglass.runtime.layout import REQUIRED_ALIGNMENT
from tensorglass.system.locks import Lock

Span = tuple[int, int]


@dataclass(frozen=True)
class CallerMemory:
    arena: Any
    # By name, in the order of the program's outputs.
    outputs: dict[str, Any] | None


@dataclass(frozen=True)
class OutputSpec:
    """`strides` count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    def is_laid_out_as(self, x: View) -> bool:
        steps = zip(self.shape, self.strides, x.strides, strict=True)
        return (
            x.dtype.isnative
            and x.address % self.dtype.size == 0
            and all(n == 1 or ours * self.dtype.size == theirs for n, ours, theirs in steps)
        )


def check_output(name: str, x: View, shape: Sequence[int]) -> None:
    if x.shape != tuple(shape):
        raise InputError(f"'{name}' should have shape {list(shape)}, but has {list(x.shape)}.")
    if x.size and may_repeat((stride, n) for stride, n in zip(x.strides, x.shape, strict=True) if n > 1):
        raise InputError(f"'{name}' has elements that share memory, as an expanded tensor does. Clone it.")


def place_arena(arena: Any, needed: int) -> Span:
    """The part of the caller's memory to use. It starts on a cache line if there is room for that."""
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
        if (skipped := -memory.address % alignment * bool(needed)) + needed <= memory.nbytes:
            return memory.address + skipped, memory.address + skipped + needed
    unaligned = f", and {skipped} more to start at a multiple of {REQUIRED_ALIGNMENT}" * bool(skipped)
    raise InputError(f"These shapes need an arena of {needed:,} bytes{unaligned}, but this one has {memory.nbytes:,}.")


def outline(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> NDArray[Any]:
    """An array that says where elements lie, for NumPy to compare with others. It is never read."""
    return View(None, None, address, tuple(shape), tuple(strides), np.dtype(f"V{itemsize}"), "cpu", True).numpy()


def outline_of(x: Any) -> NDArray[Any]:
    # A lazily negated tensor has no view, but lies where its negation does.
    memory = view(x._neg_view() if getattr(x, "is_neg", bool)() else x)
    return outline(memory.address, memory.shape, memory.strides, memory.dtype.itemsize)


def _meet(a: Span, b: Span) -> bool:
    return max(a[0], b[0]) < min(a[1], b[1])


def check_apart(written: dict[str, NDArray[Any]], read: dict[str, NDArray[Any]]) -> None:
    others = list(read.items())
    for name, x in written.items():
        for other, y in others:
            # Past this effort, interleaved tensors are taken to overlap.
            if np.may_share_memory(x, y, max_work=10_000):  # type: ignore[arg-type]
                raise InputError(f"The call would overwrite {other}, since {name} shares memory with it.")
        others.append((name, x))


_taking = Lock()
_in_use: list[Span] = []


@contextlib.contextmanager
def holding(arena: Span) -> Iterator[None]:
    """Engines may share an arena in turn, but never at once."""
    with _taking.held:
        if any(_meet(arena, other) for other in _in_use):
            raise InputError("Another call is using this arena. Calls that run at once each need their own.")
        _in_use.append(arena)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # A forked child has forgotten it.
            _in_use.remove(arena)


os.register_at_fork(after_in_child=_in_use.clear)
