"""Allocates memory with `mmap`, so that it returns to the system when the last reference to it goes."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import OutOfMemory
from tensorglass.system.platform import libc

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20


class Pages:
    """A zeroed, page-aligned block. Large blocks lie on huge pages, which spare the TLB when weights stream by."""

    def __init__(self, size: int, may_be_huge: bool = True) -> None:
        huge = may_be_huge and size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")
        alignment_padding = HUGE_PAGE if huge else 0
        try:
            # Private, so that a forked child computes in a copy of its own.
            mapping = mmap.mmap(-1, max(size, 1) + alignment_padding, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise OutOfMemory(f"The system refused {size:,} bytes: {error}.") from None
        whole = np.frombuffer(mapping, np.uint8)
        start = -whole.ctypes.data % HUGE_PAGE if huge else 0
        if huge:
            with contextlib.suppress(OSError):  # The kernel may be built without them.
                mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
        self.bytes: NDArray[np.uint8] = whole[start : start + size]
        self.address: int = whole.ctypes.data + start
        self.size = size
        self._mapping = mapping
        self._start = start

    def move_to(self, other: "Pages") -> None:
        """Copy the contents to the start of a larger block. Each part is freed at once, so the two never add up."""
        for offset in range(0, self.size, HUGE_PAGE):
            part = self.bytes[offset : offset + HUGE_PAGE]
            other.bytes[offset : offset + len(part)] = part
            self._mapping.madvise(mmap.MADV_DONTNEED, self._start + offset, len(part))

    def discard(self, start: int, size: int) -> None:
        """Give the whole pages within a range back to the system. What they held is lost."""
        first = -(-start // PAGE) * PAGE
        end = (start + size) // PAGE * PAGE
        if first < end:
            self._mapping.madvise(mmap.MADV_DONTNEED, self._start + first, end - first)

    def truncate(self, size: int) -> None:
        """Keep only the first `size` bytes, and give the pages after them back to the system."""
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with contextlib.suppress(OSError):  # Or else the system could fill the last huge page up again.
                self._mapping.madvise(mmap.MADV_NOHUGEPAGE, self._start + size - size % HUGE_PAGE)
        self.discard(size, self.size - size)
        self.bytes = self.bytes[:size]
        self.size = size

    def protect(self, start: int, size: int) -> None:
        """Make whole pages fault when they are touched."""
        if libc().mprotect(ctypes.c_void_p(self.address + start), ctypes.c_size_t(size), 0):
            raise OutOfMemory("The system refused another guard page. On Linux, raise vm.max_map_count.")


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages under a block that another allocator has mapped. A system that has none ignores that."""
    first = -(-address // HUGE_PAGE) * HUGE_PAGE
    end = (address + size) // HUGE_PAGE * HUGE_PAGE
    if first < end and hasattr(mmap, "MADV_HUGEPAGE"):
        libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_HUGEPAGE)


@contextlib.contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    """Turn a plain `MemoryError` in the block into an `OutOfMemory` that says what the memory was needed to do."""
    try:
        yield
    except OutOfMemory:
        raise
    except MemoryError as error:
        raise OutOfMemory(f"There is not enough memory to {purpose}.") from error


def return_free_heap() -> None:
    """Return the C heap's free memory to the system, if the C library can.

    glibc otherwise keeps what is freed in the middle of its heap, and compiling frees a great deal.
    """
    if hasattr(libc(), "malloc_trim"):
        libc().malloc_trim(0)


def bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    """Return a byte array over the memory at `address`, without a copy. The caller must keep that memory alive."""
    memory: Any = (ctypes.c_uint8 * size).from_address(address) if size else bytearray()
    return np.frombuffer(memory, np.uint8)
