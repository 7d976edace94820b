"""Memory for guard mode, in which guard pages catch out-of-bounds accesses and NaN exposes uninitialized reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorglass.errors import OptionError
from tensorglass.memory.planner import aligned
from tensorglass.system.pages import PAGE, Pages

# Repeated, this is a NaN in float16, bfloat16, float32 and float64.
NAN_PATTERN = 0x7FF1


def check_guard(guard: object) -> bool:
    """Validate the `guard` option, and return whether it turns guard mode on."""
    if guard not in (None, "overflow", "underflow"):
        raise OptionError(f"guard should be 'overflow', 'underflow' or None, not {guard!r}.")
    return guard is not None


class GuardedMemory:
    """A block of memory with an inaccessible guard page on each side of every buffer. The buffers start out as NaN.

    `buffers` are (size, alignment, dtype). If `guard` is "overflow" each buffer ends at a guard page, and otherwise
    it starts right after one.
    """

    def __init__(self, buffers: Sequence[tuple[int, int, np.dtype[Any]]], guard: str | None) -> None:
        self._buffers = buffers
        guard_size = max([PAGE, *(alignment for _, alignment, _ in buffers)])
        self.offsets: list[int] = []
        guard_offsets = [0]
        for size, alignment, _ in buffers:
            slot_start = guard_offsets[-1] + guard_size
            slot_end = slot_start + aligned(size, guard_size)
            self.offsets.append(slot_end - aligned(size, alignment) if guard == "overflow" else slot_start)
            guard_offsets.append(slot_end)
        pages = Pages(guard_offsets[-1] + 2 * guard_size, may_be_huge=False)
        start = -pages.address % guard_size
        self.bytes = pages.bytes[start:]
        self.address = pages.address + start
        for offset in guard_offsets:
            pages.protect(start + offset, guard_size)
        for number in range(len(buffers)):
            self.poison(number)

    def poison(self, number: int) -> None:
        """Fill the buffer of that number with NaN."""
        size, _, dtype = self._buffers[number]
        memory = self.bytes[self.offsets[number] :][:size]
        if dtype.name.startswith("float8"):  # The pattern's low byte is a number in these.
            memory.view(dtype)[:] = np.nan
        else:
            memory[0::2] = NAN_PATTERN & 0xFF
            memory[1::2] = NAN_PATTERN >> 8

    def nearest(self, address: int, among: Sequence[int]) -> tuple[int, int]:
        """Find the buffer in `among` that is closest to `address`. Return its number and the address's offset in it."""

        def distance(number: int) -> int:
            offset = address - self.address - self.offsets[number]
            return max(-offset, offset - self._buffers[number][0] + 1)

        number = min(among, key=distance)
        return number, address - self.address - self.offsets[number]
